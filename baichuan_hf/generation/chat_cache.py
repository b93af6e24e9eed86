"""The keys and values that one chat turn leaves for the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from os.path import commonprefix
from typing import NamedTuple

import torch

from ..internals import peft_api, torch_api
from ..kernels.dispatch import is_eager
from ..model.chat import Reply
from ..model.modeling import BaichuanForCausalLM
from .cache import BaichuanCache
from .snapshot import adapter_layers, is_self_contained


class Turn(NamedTuple):
    weights: list[object]
    ids: list[int]
    cache: BaichuanCache


class ChatCache:
    """`model.chat_cache`: the last turn's keys and values. The next reuses the start they share."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []  # none or one: `pop` gives it to a single thread

    def __len__(self) -> int:
        """The number of tokens kept."""
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def nbytes(self) -> int:
        """The memory that `clear` would release."""
        layers = [layer for turn in self.turns for layer in turn.cache.layers]
        return sum(buffer.nbytes for layer in layers for buffer in layer.buffers)

    def clear(self) -> None:
        """Releases the memory. The next turn reads its whole prompt."""
        self.turns.clear()

    def __reduce__(self) -> tuple:
        """A copy of the model starts with nothing kept."""
        return ChatCache, ()

    @contextmanager
    def lend(self, reply: Reply) -> Iterator[BaichuanCache | None]:
        """Yields a cache that holds a start of the prompt, or None if this reply cannot use one."""
        if not can_keep(reply):
            yield None
            return
        weights, stable = fingerprint(reply.model), reply.model.config.stable_length
        cache = self.take(weights, reply.prompt[:-1] if len(reply.prompt) <= stable else [])
        cache = BaichuanCache(config=reply.model.config) if cache is None else cache
        try:
            yield cache
        finally:
            # After an error, some layers may have more tokens than others.
            lengths = {layer.get_seq_length() for layer in cache.layers}
            if len(lengths) == 1 and max(lengths) <= stable:
                ids = (reply.prompt + reply.tokens)[: max(lengths)]
                self.turns[:] = [Turn(weights, ids, cache)]

    def take(self, weights: list[object], prompt: list[int]) -> BaichuanCache | None:
        try:
            turn = self.turns.pop()
        except IndexError:
            return None
        shared = len(commonprefix([turn.ids, prompt]))  # type: ignore[type-var]
        if not shared or turn.weights != weights:
            return None
        if surplus := turn.cache.get_seq_length() - shared:
            turn.cache.crop(-surplus)
        return turn.cache


def can_keep(reply: Reply) -> bool:
    """Hooks can change what a cache holds in ways that the weights do not show."""
    settings = reply.settings
    return (
        is_eager()
        and settings.use_cache is not False
        and settings.cache_implementation is None
        and settings.get_generation_mode() in ("greedy_search", "sample")
        and (settings.num_return_sequences or 1) == 1
        and not (settings.prefill_chunk_size or reply.model.training)
        and is_self_contained(reply.model)
    )


def fingerprint(model: BaichuanForCausalLM) -> list[object]:
    """Changes when the weights do. Edits through `.data` leave no mark, so it samples each row."""
    weights = list(model.model.parameters())
    marks = [
        model.config.to_dict(),
        torch_api.versions(weights),
        *map(peft_api.adapter_state, adapter_layers(model)),
    ]
    for weight in weights:
        flat = weight.detach().flatten()
        sample = flat if weight.ndim == 1 else flat[:: weight[0].numel() + 1]
        marks.append((weight.data_ptr(), sample.sum(dtype=torch.float32).item()))
    return marks
