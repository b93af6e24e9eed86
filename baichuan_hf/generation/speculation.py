"""Guesses at the next tokens, from the text so far and from what followed rejected guesses.

A guess never changes the output: it only lets one pass over the weights serve several tokens.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from time import perf_counter

from torch import Tensor
from transformers import GenerationConfig

from .sampler import TokenSampler, best

MAX_DRAFT_TOKENS = 7
CONTEXTS = (8, 4, 3, 2, 1)  # how many tokens a guess may go by, longest first
ASSUMED_COST = 0.12  # of one more token in a pass, as a share of a pass, until it is measured

Source = tuple[int, bool]  # the context's length, and whether the guess followed a rejected one


def draft_limit(settings: GenerationConfig) -> int:
    limit = getattr(settings, "max_draft_tokens", MAX_DRAFT_TOKENS)
    if type(limit) is not int or limit < 0:
        raise ValueError(f"max_draft_tokens must be a whole number from 0 up, not {limit!r}.")
    return limit


class Drafter:
    """Guesses for one sequence, and learns which kinds of guesses pay."""

    def __init__(self, prompt: list[int]) -> None:
        self.text: list[int] = []
        self.followers: dict[tuple[int, ...], tuple[int, bool]] = {}
        self.hit_counts: dict[Source, list[float]] = {
            (length, is_recycled): [2 * min(0.8, 0.15 + 0.12 * length), 2]
            for length in CONTEXTS
            for is_recycled in (False, True)
        }
        self.seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))
        for token in prompt:
            self.learn(self.text, token)
            self.text.append(token)

    def learn(self, text: list[int], follower: int, is_recycled: bool = False) -> None:
        for length in CONTEXTS:
            context = tuple(text[-length:])
            if len(context) == length and not (is_recycled and context in self.followers):
                self.followers[context] = (follower, is_recycled)

    def guesses(self) -> Iterator[tuple[int, Source]]:
        text = self.text[-CONTEXTS[0] :]
        while True:
            known = (n for n in CONTEXTS if n <= len(text) and tuple(text[-n:]) in self.followers)
            if (length := next(known, None)) is None:
                return
            token, is_recycled = self.followers[tuple(text[-length:])]
            yield token, (length, is_recycled)
            text.append(token)

    def observe(self, token: int) -> None:
        """Takes the real next token. Each one scores a guess, whether or not that was tried."""
        if guess := next(self.guesses(), None):
            hits, tries = self.hit_counts[guess[1]]
            self.hit_counts[guess[1]] = [0.95 * hits + (guess[0] == token), 0.95 * tries + 1]
        self.learn(self.text, token)
        self.text.append(token)

    def recycle(self, text: list[int], rejected: list[int], predictions: list[int]) -> None:
        """Remembers what the model would have said after each of the `rejected` guesses."""
        for token, prediction in zip(rejected, predictions, strict=True):
            text = [*text[-CONTEXTS[0] :], token]
            self.learn(text, prediction, is_recycled=True)

    def cost(self, guesses: int) -> float:
        """The time of a pass with that many guesses, relative to a pass with none."""
        if len(self.seconds[0]) < 2 or len(self.seconds[guesses]) < 2:
            return 1 + ASSUMED_COST * guesses
        ratio = statistics.median_low(self.seconds[guesses]) / statistics.median(self.seconds[0])
        return max(ratio, 1 + 0.02 * guesses)

    def draft(self, limit: int) -> list[int]:
        """The run of guesses that promises the most tokens a second: none, if none pays."""
        tokens: list[int] = []
        chance, expected, best_rate, best_length = 1.0, 1.0, 1.0, 0
        for _, (token, source) in zip(range(limit), self.guesses(), strict=False):
            hits, tries = self.hit_counts[source]
            chance *= hits / tries
            expected += chance
            tokens.append(token)
            if (rate := expected / self.cost(len(tokens))) > best_rate:
                best_rate, best_length = rate, len(tokens)
        self.drafted, self.drafted_at = tokens[:best_length], perf_counter()
        return self.drafted

    def verified(
        self, logits: Tensor, sampler: TokenSampler, is_current: Callable[[], bool]
    ) -> Iterator[Tensor]:
        """Takes the logits of the last token and the draft. Yields each row that is of use.

        The caller gives each to `sampler`, so every token is chosen as if there were no draft.
        Where it equals the guess, the next row is the right one, if the model `is_current` still.
        """
        self.seconds[len(self.drafted)].append(perf_counter() - self.drafted_at)
        for index, guess in enumerate([*self.drafted, None]):
            yield logits[index : index + 1]
            self.observe(token := int(sampler.ids[0, -1]))
            if token != guess or sampler.is_over or not is_current():
                break
        if rejected := self.drafted[index:]:
            self.recycle(self.text[-9:-1], rejected, best(logits[index + 1 :]).tolist())
