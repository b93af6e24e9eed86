"""Decoding steps without Python: the model's own layers are recorded once, then replayed.

This is to the CPU what a CUDA graph is to a GPU. The model stays defined in one place.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import attention
from .cache import GROWTH_STEP, BaichuanCache
from .fast_path import FLOATS, Swap, is_open_to, is_untouched, most_kernel_rows, tape_class
from .ops import append, gated_silu, normalized_linear, rms_norm, rotate

MAX_BATCH = 64
STORED = (*FLOATS, torch.uint8)
VIEWS = {"__getitem__", "split", "transpose", "unflatten", "view"}
QUERIES = {"__get__", "__len__", "data_ptr", "is_inference", "numel", "size", "stride"}


class Recorder(Swap):
    """Notes operations on a tape instead of computing them. Refuses any that has no kernel."""

    def __init__(self, tape: Any) -> None:
        swaps: dict[Callable, Callable] = {
            F.linear: lambda x, weight, bias=None: tape.linear(x, weight),
            normalized_linear: lambda x, weight: tape.linear(x, weight, normalize=True),
            Tensor.add: tape.add,
            Tensor.reshape: Tensor.view,
            rms_norm: tape.rms_norm,
            gated_silu: tape.gated_silu,
            rotate: tape.rotate,
            append: tape.append,
            attention: tape.attention,
        }
        super().__init__(swaps)

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and func in self.swaps:
            raise NotImplementedError(f"{func.__name__} with options")
        if func not in self.swaps and func.__name__ not in VIEWS | QUERIES:
            raise NotImplementedError(func.__name__)
        return self.swaps.get(func, func)(*args, **kwargs or {})


def is_self_contained(model: Any, device: torch.device) -> bool:
    """False if anything (a hook, an adapter, offloading, a subclass) could tell a replay apart."""
    layers = model.config.num_hidden_layers
    return (
        all(
            type(w) is nn.Parameter
            and w.device == device
            and w.is_contiguous()
            and w.dtype in STORED
            for w in model.parameters()
        )
        and all(is_untouched(m) and m._parameters.get("bias") is None for m in model.modules())
        and [layer.self_attn.layer_idx for layer in model.model.layers] == list(range(layers))
        and model.config._attn_implementation == "sdpa"
        and not (model.config.output_attentions or model.config.output_hidden_states)
        and not (model.training and model.model.gradient_checkpointing)
        and not torch.is_autocast_enabled(device.type)
    )


def can_replay(model: Any, batch: int) -> bool:
    weight = next(model.parameters())
    return (
        is_open_to(weight)
        and is_self_contained(model, weight.device)
        and batch <= most_kernel_rows(model.dtype)
    )


class Replay:
    """Feeds tokens to a model whose cache is filled, and returns their float32 logits.

    A step is one token for each of several sequences, or up to `width` tokens of a single one. The
    kernels give a token the same logits, bit for bit, whichever tokens share its step.
    """

    def __init__(
        self, model: Any, cache: BaichuanCache, mask: Tensor | None, positions: Tensor, width: int
    ) -> None:
        """`mask` covers the cache, and `positions` are those of each sequence's next token."""
        self.model, self.cache, self.mask, self.width = model, cache, mask, width
        self.length = cache.get_seq_length()
        self.lag = self.length - positions.view(-1, 1)
        self.room = 0
        self.record()

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits are valid until the next call. `keep` says how many tokens join the cache."""
        count = tokens.shape[1]
        if self.length + self.width > self.room:
            self.record()
        self.hidden[:, :count] = self.model.model.embed_tokens(tokens)
        start = self.length - self.recorded_at
        for buffer, table in self.rotation:
            buffer.copy_(table[:, :, start : start + self.width])
        self.tape.tokens, self.tape.offset = count, self.length
        self.tape.run()
        return self.logits[:, :count]

    def keep(self, count: int) -> None:
        self.length += count

    def finish(self) -> None:
        """Shows the kept tokens in the cache."""
        for layer in self.cache.layers if self.room else ():
            layer.set_length(self.length)

    def record(self) -> None:
        self.finish()
        decoder, batch = self.model.model, len(self.lag)
        for layer in self.cache.layers:
            layer.reserve(self.length + self.width, like=layer.keys)
        room = min(layer.buffers[0].shape[2] for layer in self.cache.layers)
        self.room, self.recorded_at = min(room, self.length + 4 * GROWTH_STEP), self.length

        self.hidden = torch.empty(
            batch, self.width, decoder.config.hidden_size, dtype=torch.float32
        )
        positions = torch.arange(self.length, self.room) - self.lag
        scope = decoder.encode_positions(positions)
        self.rotation = [(x[:, :, : self.width].clone(), x) for x in scope.rotation or ()]
        is_token = torch.ones(batch, self.room, dtype=torch.bool)
        if self.mask is not None:
            is_token[:, : self.mask.shape[1]] = self.mask
        rotation = tuple(buffer for buffer, _ in self.rotation) or None
        scope = scope._replace(is_token=is_token, rotation=rotation)

        self.tape = tape_class()(batch, self.width)
        try:
            with Recorder(self.tape):
                self.logits = self.model.lm_head(decoder.run_layers(self.hidden, scope, self.cache))
        finally:
            self.finish()


class PlainStep:
    """`Replay`'s interface, for the devices and models that it does not cover."""

    width = 1

    def __init__(
        self, model: Any, cache: BaichuanCache, mask: Tensor | None, positions: Tensor
    ) -> None:
        self.model, self.cache, self.mask, self.positions = model, cache, mask, positions

    def __call__(self, tokens: Tensor) -> Tensor:
        self.mask = None if self.mask is None else F.pad(self.mask, (0, 1), value=1)
        inputs = (
            x if x is None else x.to(self.model.device) for x in (tokens, self.mask, self.positions)
        )
        return self.model(*inputs, self.cache, return_dict=True).logits.cpu()

    def keep(self, count: int) -> None:
        self.positions = self.positions + count

    def finish(self) -> None:
        pass


def start_steps(
    model: Any, cache: BaichuanCache, mask: Tensor | None, positions: Tensor, width: int
) -> Replay | PlainStep:
    if can_replay(model, len(positions)):
        with contextlib.suppress(NotImplementedError):
            return Replay(model, cache, mask, positions, width)
    return PlainStep(model, cache, mask, positions)
