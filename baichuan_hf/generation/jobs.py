"""What the scheduler runs: a completion with its text, or a sequence whose logits are wanted."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from ..internals.transformers_api import StopBeforeLoop
from ..model.chat import Detokenizer, end_ids, with_defaults
from ..model.modeling import BaichuanForCausalLM
from .sampler import TokenSampler
from .speculation import draft_limit


class Job:
    """A sequence whose logits are wanted from the token `first_output` on."""

    def __init__(self, tokens: Sequence[int], first_output: int, most_tokens: int) -> None:
        self.tokens, self.first_output, self.most_tokens = list(tokens), first_output, most_tokens
        self.computed = 0  # the prompt's tokens that were not found in the cache
        self.is_over = False

    def take(self, logits: Tensor, stop: int) -> None:
        """Gets the logits of the tokens just before `stop`. They are valid during this call."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        raise error


class Scoring(Job):
    """Calls `use(logits, stop)` with each run of logits."""

    def __init__(
        self, tokens: Sequence[int], first: int, use: Callable[[Tensor, int], None]
    ) -> None:
        super().__init__(tokens, first, len(tokens))
        self.use = use

    def take(self, logits: Tensor, stop: int) -> None:
        self.use(logits, stop)
        self.is_over = stop == len(self.tokens)


class TokenScore(NamedTuple):
    """A token's log-probability under the model itself, and those of the likeliest tokens."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Update(NamedTuple):
    """What a completion has added since its last update."""

    text: str
    scores: list[TokenScore]
    reason: str | None
    """Only in the last one: "stop", "length" or "error"."""


@dataclasses.dataclass
class Wishes:
    """What a request may ask for, beyond the fields of a `GenerationConfig`."""

    processors: list[Callable[[Tensor, Tensor], Tensor]] = dataclasses.field(default_factory=list)
    stops: Sequence[str] = ()
    """Strings that end the text, and are left out of it."""
    seed: int | None = None
    top_logprobs: int | None = None
    scores_prompt: bool = False
    continues_text: bool = False
    """Whether the answer continues the prompt's text, and so keeps a leading space."""


def one_sequence(model: BaichuanForCausalLM, settings: GenerationConfig) -> GenerationConfig:
    """The settings over the model's own, without those that choose another loop or cache."""
    settings = with_defaults(settings, model)
    if settings.get_generation_mode() not in ("greedy_search", "sample", "assisted_generation"):
        raise ValueError(
            f"The generation config asks for {settings.get_generation_mode().value}, which cannot"
            " share passes with other requests. Use greedy search or sampling."
        )
    # These change only how fast the answer comes, or how many there are.
    settings.prompt_lookup_num_tokens = settings.cache_implementation = settings.max_length = None
    settings.num_return_sequences, settings.return_dict_in_generate = 1, False
    return settings


class Completion(Job):
    """Calls `report` as text comes. `settings` are from `one_sequence`, with `max_new_tokens`."""

    def __init__(
        self,
        model: BaichuanForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        prompt: list[int],
        settings: GenerationConfig,
        wishes: Wishes,
        report: Callable[[Update], None],
    ) -> None:
        first = 0 if wishes.scores_prompt else len(prompt) - 1
        super().__init__(prompt, first, len(prompt) + settings.max_new_tokens)
        if settings.max_new_tokens:
            ids, extra = torch.tensor([prompt], device=model.device), wishes.processors
            options = {"attention_mask": torch.ones_like(ids), "tokenizer": tokenizer}
            call = model.generate(
                ids, settings, LogitsProcessorList(extra), streamer=StopBeforeLoop(), **options
            )
            self.sampler = TokenSampler(call, wishes.seed)
        self.prompt_length, self.wishes, self.report = len(prompt), wishes, report
        self.end_ids, self.most_guesses = end_ids(settings), draft_limit(settings)
        self.detokenizer = Detokenizer(tokenizer, prompt[-4:] if wishes.continues_text else ())
        self.text = ""  # what has not been reported yet
        self.error: Exception | None = None
        self.scores: list[TokenScore] = []

    @property
    def made(self) -> int:
        return len(self.tokens) - self.prompt_length

    def take(self, logits: Tensor, stop: int) -> None:
        start = stop - len(logits)
        if known := self.tokens[start + 1 : stop + 1]:
            self.score(logits[: len(known)], known)
        if stop < len(self.tokens):
            return
        if len(self.tokens) == self.most_tokens:
            return self.end("length")
        self.tokens.append(token := int(self.sampler.add(logits[-1:])))
        self.score(logits[-1:], [token])
        if token not in self.end_ids:
            self.text += self.detokenizer.add(token)
        if found := [self.text.index(stop) for stop in self.wishes.stops if stop in self.text]:
            self.text = self.text[: min(found)]
            self.end("stop")
        elif self.sampler.is_over:
            is_cut = len(self.tokens) == self.most_tokens and token not in self.end_ids
            self.end("length" if is_cut else "stop")
        else:
            self.report_settled_text()

    def score(self, logits: Tensor, tokens: list[int]) -> None:
        if self.wishes.top_logprobs is not None:
            logprobs = logits.float().log_softmax(-1)
            values, ids = (x.tolist() for x in logprobs.topk(self.wishes.top_logprobs))
            own = logprobs[range(len(tokens)), tokens].tolist()
            for row, token in enumerate(tokens):
                top = list(zip(ids[row], values[row], strict=True))
                self.scores.append(TokenScore(token, own[row], top))

    def report_settled_text(self) -> None:
        """Holds back what may yet become a stop string."""
        text, stops = self.text, self.wishes.stops
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops))
        if cut := next(starts, len(text)):
            self.report(Update(text[:cut], self.scores, None))
            self.text, self.scores = text[cut:], []

    def end(self, reason: str) -> None:
        self.is_over = True
        self.report(Update(self.text, self.scores, reason))

    def fail(self, error: Exception) -> None:
        self.error = error
        self.end("error")
