"""The GPU path's decoding: one compiled step, sampling included, replayed as a CUDA graph."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    StaticCache,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from .cache import BaichuanCache
from .decoding import Choices

STEPS_PER_WAIT = 8
SMALLEST_ROOM = 1024
COMPILE_OPTIONS: dict[str, Any] = {"mode": "reduce-overhead"}
# These hold no state, and treat a token that is seen twice as seen once.
TRACEABLE = (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


class Slots:
    """Everything that a step reads and writes, at addresses that never change."""

    def __init__(self, model: Any, batch: int, room: int) -> None:
        config, self.key = model.config, (batch, room, model.dtype, model.device)
        self.cache = StaticCache(config, room)
        self.cache.early_initialization(
            batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device
        )
        sizes = ((room,), (room,), (1,), (1,))
        tensors = [
            torch.zeros(batch, *size, dtype=torch.long, device=model.device) for size in sizes
        ]
        self.ids, self.mask, self.token, self.position = tensors
        for tensor in tensors:
            torch._dynamo.mark_static_address(tensor)
        self.step = torch.compile(advance, fullgraph=True, dynamic=False, **COMPILE_OPTIONS)

    def load(
        self, ids: Tensor, mask: Tensor | None, position: Tensor, cache: BaichuanCache
    ) -> None:
        """`cache` holds all of `ids` but the last, whose position is `position`."""
        self.token.copy_(ids[:, -1:])
        self.position.copy_(position)
        self.ids.copy_(self.token)[:, : ids.shape[1]] = ids
        self.mask.fill_(1)
        if mask is not None:
            self.mask[:, : mask.shape[1]] = mask
        self.cache.reset()
        for layer in range(len(cache)):
            self.cache.update(*cache[layer], layer)


def advance(model: Any, slots: Slots, processors: list[Any], do_sample: bool) -> None:
    scores = model(slots.token, slots.mask, slots.position, slots.cache).logits[:, -1].float()
    for processor in processors:
        scores = processor(slots.ids, scores)
    if do_sample:  # the Gumbel trick: a sample with no wait for the host
        scores = scores - torch.empty_like(scores).exponential_().clamp_min(1e-20).log()
    slots.token.copy_(scores.argmax(-1, keepdim=True))
    slots.ids.index_copy_(1, slots.cache.get_seq_length().view(1), slots.token)
    slots.position.add_(1)


_idle: "weakref.WeakKeyDictionary[Any, Slots]" = weakref.WeakKeyDictionary()


def can_trace(choices: Choices) -> bool:
    is_traceable = all(type(processor) in TRACEABLE for processor in choices.processors)
    return is_traceable and choices.scores is None and choices.logits is None


def run_graph(
    model: Any,
    choices: Choices,
    config: Any,
    mask: Tensor | None,
    position: Tensor,
    cache: BaichuanCache,
) -> None:
    """Room comes in powers of two, so that most prompts and lengths share one capture."""
    batch, start = choices.ids.shape
    room = max(SMALLEST_ROOM, 1 << (config.max_length + STEPS_PER_WAIT).bit_length())
    slots = _idle.pop(model, None)  # taken out, so that no other thread gets it
    if slots is None or slots.key != (batch, room, model.dtype, model.device):
        slots = Slots(model, batch, room)
    slots.load(choices.ids, mask, position, cache)
    while not choices.is_over:
        for _ in range(STEPS_PER_WAIT):
            slots.step(model, slots, list(choices.processors), bool(config.do_sample))
        length = choices.ids.shape[1]
        for tokens in slots.ids[:, length : length + STEPS_PER_WAIT].T.to(choices.ids.device):
            if not choices.is_over:
                choices.accept(tokens.clone())
    new = slice(start - 1, choices.ids.shape[1] - 1)
    for index, layer in enumerate(slots.cache.layers):
        cache.update(layer.keys[:, :, new], layer.values[:, :, new], index)
    _idle[model] = slots
