"""A key-value cache that grows in place, where the stock one copies itself at every token."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from ..model import cache as plain

GROWTH_STEP = 256


class GrowingLayer(DynamicLayer):
    """`keys` and `values` are the filled start of two larger buffers, until someone sets them."""

    buffers: tuple[Tensor, ...] = ()
    shown: tuple | None = (None, None)
    """The keys and values. None means the buffers' first `length` tokens, which nobody has read."""
    length = wanted_room = 0

    def pair(self) -> tuple:
        if self.shown is None:
            self.shown = tuple(buffer[:, :, : self.length] for buffer in self.buffers)
        return self.shown

    @property
    def keys(self) -> Tensor:
        return self.pair()[0]

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self.shown = (keys, self.values)

    @property
    def values(self) -> Tensor:
        return self.pair()[1]

    @values.setter
    def values(self, values: Tensor) -> None:
        self.shown = (self.keys, values)

    def get_seq_length(self) -> int:
        return self.length if self.shown is None else super().get_seq_length()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        states = (key_states, value_states)
        # Autograd and traced graphs need tensors that never change.
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().update(*states)
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        self.reserve(stop, like=key_states)
        for buffer, new in zip(self.buffers, states, strict=True):
            buffer[:, :, start:stop] = new
        self.set_length(stop)
        return self.keys, self.values

    def set_length(self, length: int) -> None:
        self.length, self.shown = length, None

    def reserve(self, length: int, like: Tensor) -> None:
        """Makes room for `length` tokens, in new buffers shaped after `like` if need be."""
        if self.owns_its_tensors() and length <= self.buffers[0].shape[2]:
            return
        if not self.is_initialized:
            self.lazy_initialization(like, like)
        filled = self.get_seq_length()
        room = max(self.wanted_room, length + (-length % GROWTH_STEP if filled else 0))
        batch, heads, _, head_dim = like.shape
        before = self.pair()
        self.buffers = tuple(like.new_empty(batch, heads, room, head_dim) for _ in range(2))
        if filled:
            for buffer, old in zip(self.buffers, before, strict=True):
                buffer[:, :, :filled] = old
        self.set_length(filled)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beam search reorders at each step. In place, the buffers keep their spare room."""
        if not (self.owns_its_tensors() and len(beam_idx) == len(self.keys)):
            return super().reorder_cache(beam_idx)
        for filled in self.pair():
            filled.copy_(filled[beam_idx.to(filled.device)])

    def owns_its_tensors(self) -> bool:
        """False once someone has put other tensors in."""
        if not (self.buffers and self.is_initialized):
            return False
        if self.buffers[0].is_inference() and not torch.is_inference_mode_enabled():
            return False
        return self.shown is None or all(
            (view.data_ptr(), view.stride(), view.shape[:2])
            == (buffer.data_ptr(), buffer.stride(), buffer.shape[:2])
            for view, buffer in zip(self.shown, self.buffers, strict=True)
        )


class BaichuanCache(plain.BaichuanCache):
    """A `DynamicCache` that grows in place, and whose `cache[layer]` is `(keys, values)`.

    Args:
        ddp_cache_data: Keys and values to start from, a pair for each layer.
        config: The model's config, which gives the number of layers.
    """

    layers: list[GrowingLayer]

    def __init__(
        self, ddp_cache_data: object = None, config: PreTrainedConfig | None = None
    ) -> None:
        super().__init__(ddp_cache_data, config)
        self.layer_class_to_replicate = GrowingLayer
        if ddp_cache_data is None:
            self.layers = [GrowingLayer() for _ in self.layers]

    def expect(self, length: int) -> None:
        """Says how long the cache will get, so that it grows to that length in one step."""
        for layer in self.layers:
            layer.wanted_room = length
