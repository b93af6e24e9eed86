"""One answer in a chat: its generation, its text as it grows, and the cache left for the next."""

import copy
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from .cache import BaichuanCache
from .compat import CACHE_NAME
from .fast_path import is_untouched
from .jit import is_enabled
from .prompts import Message, Prompter

DEFAULT_BUDGET = 2048


class GrowingText:
    """Decodes a token at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.text = tokenizer, ""
        self.shown: list[int] = []  # the tokens just before: they decide on a leading space
        self.held: list[int] = []

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True)

    def add(self, token: int) -> str:
        """Returns the new text, if there is any."""
        self.held.append(token)
        before, after = self.decode(self.shown), self.decode(self.shown + self.held)
        if after.endswith("\ufffd") or after == before:
            return ""
        new = after[len(before) :] if after.startswith(before) else self.decode(self.held)
        self.text, self.shown, self.held = self.text + new, self.held, []
        return new


class Turn(NamedTuple):
    weights: list[Any]
    ids: list[int]
    cache: BaichuanCache


_last_turns: "weakref.WeakKeyDictionary[Any, Turn]" = weakref.WeakKeyDictionary()


def fingerprint(model: Any) -> list[Any]:
    """Changes when the weights do. Edits through `.data` leave no mark, so it samples each row."""
    marks: list[Any] = [model.config.to_dict(), torch.is_autocast_enabled(model.device.type)]
    for weight in model.model.parameters():
        sample = weight if weight.ndim == 1 else weight.view(-1)[:: weight[0].numel() + 1]
        version = 0 if weight.is_inference() else weight._version
        marks.append((weight.data_ptr(), version, sample.detach().float().sum().item()))
    return marks


def answer_budget(config: GenerationConfig, context: int) -> int:
    return config.max_new_tokens or min(DEFAULT_BUDGET, context // 2)


class Watcher(StoppingCriteria):
    """Reports each token, and stops the generation once `abandoned` is set."""

    def __init__(self, report: Callable[[int], Any] | None) -> None:
        self.report, self.abandoned, self.is_first = report, threading.Event(), True

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        return torch.full((len(input_ids),), self.abandoned.is_set(), device=input_ids.device)

    def put(self, tokens: Tensor) -> None:
        for token in () if self.is_first else tokens.flatten().tolist():  # first comes the prompt
            self.report(token)  # type: ignore[misc]
        self.is_first = False

    def end(self) -> None:
        pass


class Reply:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        messages: Sequence[Message],
        generation_config: GenerationConfig | None = None,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.config = copy.deepcopy(generation_config or GenerationConfig())
        defaults = model.generation_config.to_dict()
        self.config.update(**defaults, defaults_only=True, allow_custom_entries=True)
        context = model.config.max_position_embeddings
        self.prompt, budget = Prompter(tokenizer, self.config).fitted(
            messages, context, answer_budget(self.config, context)
        )
        if (
            generation_config
            and generation_config.max_length
            and not generation_config.max_new_tokens
        ):
            budget = max(1, min(budget, generation_config.max_length - len(self.prompt)))
        self.config.update(max_new_tokens=budget, max_length=None, return_dict_in_generate=False)
        self.tokens: list[int] = []

    def whole(self) -> str:
        self.generate(Watcher(None))
        text = GrowingText(self.tokenizer)
        return "".join(map(text.add, self.tokens))

    def stream(self) -> Generator[str, None, None]:
        events: queue.SimpleQueue[int | BaseException | None] = queue.SimpleQueue()
        watcher, text = Watcher(events.put), GrowingText(self.tokenizer)

        def work() -> None:
            try:
                self.generate(watcher)
                events.put(None)
            except BaseException as error:
                events.put(error)

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        try:
            while (event := events.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                if text.add(event):
                    yield text.text
        finally:
            watcher.abandoned.set()
            if worker is not threading.current_thread():  # the collector may close us from there
                worker.join()

    def generate(self, watcher: Watcher) -> None:
        weights = fingerprint(self.model) if self.may_keep_cache() else None
        cache = None if weights is None else self.earlier_cache(weights)
        ids = torch.tensor([self.prompt], device=self.model.device)
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            generation_config=self.config,
            stopping_criteria=StoppingCriteriaList([watcher]),
            streamer=watcher if watcher.report else None,
            tokenizer=self.tokenizer,
            **{CACHE_NAME: cache},
        )[0].tolist()
        self.tokens = output[len(self.prompt) :]
        if weights is not None and cache is not None:
            _last_turns[self.model] = Turn(weights, output[: cache.get_seq_length()], cache)

    def may_keep_cache(self) -> bool:
        """Adapters and hooks can change what a cache holds in ways that the weights do not show."""
        config = self.config
        return (
            is_enabled()
            and config.use_cache is not False
            and config.cache_implementation is None
            and config.get_generation_mode() in ("greedy_search", "sample")
            and (config.num_return_sequences or 1) == 1
            and not (config.prefill_chunk_size or self.model.training)
            and all(map(is_untouched, self.model.modules()))
            and all(
                type(w) is torch.nn.Parameter and w.is_contiguous() for w in self.model.parameters()
            )
        )

    def earlier_cache(self, weights: list[Any]) -> BaichuanCache:
        """The last turn's cache, cut to the tokens that this prompt starts with, or a new one."""
        turn = _last_turns.pop(self.model, None)  # taken out, so that no other thread gets it
        if turn is not None and turn.weights == weights:
            pairs = zip(turn.ids, self.prompt[:-1], strict=False)
            shared = next((i for i, (a, b) in enumerate(pairs) if a != b), None)
            shared = min(len(turn.ids), len(self.prompt) - 1) if shared is None else shared
            if shared:
                turn.cache.crop(shared - len(turn.ids))
                return turn.cache
        return BaichuanCache(config=self.model.config)
