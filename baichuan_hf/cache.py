"""A key-value cache that grows in place, where the stock one copies itself at every token."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from .ops import append

GROWTH_STEP = 256


class GrowingLayer(DynamicLayer):
    """`keys` and `values` are the filled start of two larger buffers."""

    buffers: tuple[Tensor, ...] = ()
    wanted_room = 0

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        states = (key_states, value_states)
        # Autograd and traced graphs need tensors that never change.
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().update(*states)
        if not self.is_initialized:
            self.lazy_initialization(*states)
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        self.reserve(stop, like=key_states)
        for buffer, new in zip(self.buffers, states, strict=True):
            append(buffer, new, start)
        self.set_length(stop)
        return self.keys, self.values

    def set_length(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)

    def reserve(self, length: int, like: Tensor) -> None:
        """Makes room for `length` tokens, in new buffers shaped after `like` if need be."""
        if self.owns_its_tensors() and length <= self.buffers[0].shape[2]:
            return
        filled = self.get_seq_length()
        room = max(self.wanted_room, length + (-length % GROWTH_STEP if filled else 0))
        batch, heads, _, head_dim = like.shape
        self.buffers = tuple(like.new_empty(batch, heads, room, head_dim) for _ in range(2))
        if filled:
            for buffer, old in zip(self.buffers, (self.keys, self.values), strict=True):
                append(buffer, old, 0)
        self.set_length(filled)

    def owns_its_tensors(self) -> bool:
        """False once beam search, or anyone else, has put other tensors in."""
        return bool(self.buffers) and all(
            (view.data_ptr(), view.stride(), view.shape[:2])
            == (buffer.data_ptr(), buffer.stride(), buffer.shape[:2])
            and (torch.is_inference_mode_enabled() or not buffer.is_inference())
            for view, buffer in zip((self.keys, self.values), self.buffers, strict=True)
        )


class BaichuanCache(DynamicCache):
    """`cache[layer]` is `(keys, values)`, each `[batch, key-value heads, tokens, head_dim]`."""

    layers: list[Any]

    def __init__(self, ddp_cache_data: Any = None, config: PreTrainedConfig | None = None) -> None:
        super().__init__(ddp_cache_data, config)
        self.layer_class_to_replicate = GrowingLayer
        if ddp_cache_data is None:
            self.layers = [GrowingLayer() for _ in self.layers]

    def __getitem__(self, layer: int) -> tuple[Tensor, Tensor]:
        return self.layers[layer].keys, self.layers[layer].values

    def expect(self, length: int) -> None:
        """Says how long the cache will get, so that it grows to that length in one step."""
        for layer in self.layers:
            layer.wanted_room = length
