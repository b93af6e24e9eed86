"""The GPU path's decoding: one compiled step over a static cache, replayed as a CUDA graph."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import StaticCache

from ..generation.batch import BatchMemory
from ..generation.decoding import has_only_stock_callbacks
from ..generation.feeds import Feed
from ..generation.steps import Step
from ..internals.torch_api import mark_static
from ..internals.transformers_api import SampleCall
from ..model.head import NormHead
from ..model.modeling import BaichuanForCausalLM
from ..model.ops import row_norms

SMALLEST_ROOM = 1024
COMPILE_OPTIONS: dict = {"mode": "reduce-overhead"}


class Slots:
    """Everything that a step reads and writes, at addresses that never change."""

    def __init__(self, model: BaichuanForCausalLM, batch: int, room: int) -> None:
        config, self.key = model.config, (batch, room, model.dtype, model.device)
        self.cache = StaticCache(config, room)
        self.cache.early_initialization(
            batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device
        )
        self.mask, self.token, self.position = (
            mark_static(torch.zeros(batch, size, dtype=torch.long, device=model.device))
            for size in (room, 1, 1)
        )
        self.norms = mark_static(torch.ones(config.vocab_size, device=model.device))
        self.step = torch.compile(advance, fullgraph=True, dynamic=False, **COMPILE_OPTIONS)

    def load(self, model: BaichuanForCausalLM, memory: BatchMemory) -> None:
        is_token = torch.from_numpy(memory.is_token[:, : memory.length])
        self.mask.fill_(1)[:, : memory.length] = is_token
        self.cache.reset()
        for layer in range(len(memory.cache)):
            self.cache.update(*memory.cache[layer], layer)
        if isinstance(model.lm_head, NormHead):
            self.norms.copy_(row_norms(model.lm_head.weight))


def advance(model: BaichuanForCausalLM, slots: Slots) -> Tensor:
    hidden = model.model(slots.token, slots.mask, slots.position, slots.cache)[0][:, -1]
    if isinstance(model.lm_head, NormHead):
        return (hidden @ model.lm_head.weight.T).float() / slots.norms
    return model.lm_head(hidden).float()


_idle: "weakref.WeakKeyDictionary[BaichuanForCausalLM, Slots]" = weakref.WeakKeyDictionary()


class GraphStep(Step):
    """Reads the prompt with `forward`. The user's cache gets the later tokens in `finish`."""

    memory: BatchMemory
    slots: Slots | None = None

    def __call__(self, feeds: Sequence[Feed]) -> Tensor:
        model, memory = self.model, self.memory
        if memory.length < memory.prompt_length:
            return memory.forward(model, feeds)
        if self.slots is None or memory.stop > self.slots.key[1]:
            self.finish()
            # Room comes in powers of two, so that most prompts and lengths share one capture.
            room = max(SMALLEST_ROOM, 1 << memory.stop.bit_length())
            self.slots = _idle.pop(model, None)  # taken out, so that no other thread gets it
            key = (len(feeds), room, model.dtype, model.device)
            if self.slots is None or self.slots.key != key:
                self.slots = Slots(model, len(feeds), room)
            self.slots.load(model, memory)
            self.first = memory.length
        self.slots.token.copy_(torch.tensor([feed.tokens for feed in feeds]))
        self.slots.position.copy_(torch.tensor([feed.positions for feed in feeds]))
        return self.slots.step(model, self.slots)

    def can_speculate(self) -> bool:
        return False

    def finish(self) -> None:
        if self.slots is not None:
            new = slice(self.first, self.memory.length)
            for index, layer in enumerate(self.slots.cache.layers):
                self.memory.cache.update(layer.keys[:, :, new], layer.values[:, :, new], index)
            _idle[self.model], self.slots = self.slots, None


def can_capture(model: BaichuanForCausalLM, call: SampleCall) -> bool:
    """A user's own processor could look at the cache, which lags behind the graph."""
    is_stock = has_only_stock_callbacks(call._replace(streamer=None))
    return is_stock and model.config.rope["rope_type"] == "default"
