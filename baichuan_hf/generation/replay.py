"""Steps without Python: the model's own layers are recorded once as kernel calls, then replayed.

This is to the CPU what a CUDA graph is to a GPU. The model stays defined in one place.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..internals import torch_api
from ..kernels.dispatch import (
    Swap,
    can_use_cpu_kernels,
    fast_quantized_linear,
    is_untouched,
    kernels,
)
from ..model.attention import encode_positions, rotary_angles
from ..model.modeling import BaichuanForCausalLM
from ..model.ops import gated_silu, normalized_linear, overridable, rms_norm, rotate
from .feeds import Buffers, Feed, flat_positions, in_passes, output_rows, spans, token_ids

if TYPE_CHECKING:
    from ..kernels.tape import Tape

LARGEST_TABLE = 1 << 16
VIEWS = {"split", "transpose", "unflatten", "view"}
QUERIES = {"__get__", "__len__", "size"}


class Recorder(Swap):
    """Notes operations on a tape instead of computing them. Refuses any that has no kernel."""

    def __init__(self, tape: "Tape", *passed: Callable) -> None:
        """The `passed` functions note their own operations."""

        def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            return tape.linear(x, weight) if bias is None else refuse("a bias")

        def dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
            return refuse("dropout") if training and p else x

        swaps: dict[Callable, Callable] = {
            F.linear: linear,
            F.dropout: dropout,
            normalized_linear: lambda x, weight: tape.linear(x, weight, normalize=True),
            fast_quantized_linear: tape.quantized_linear,
            Tensor.add: tape.add,
            Tensor.mul: tape.scale,
            Tensor.reshape: Tensor.view,
            Tensor.to: lambda x, dtype: x,  # activations stay in float32
            rms_norm: tape.rms_norm,
            gated_silu: tape.gated_silu,
            rotate: tape.rotate,
            **{function: function for function in passed},
        }
        super().__init__(swaps)

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func not in self.swaps and func.__name__ not in VIEWS | QUERIES:
            refuse(func.__name__)
        return self.swaps.get(func, func)(*args, **kwargs or {})


def refuse(what: str) -> Tensor:
    raise NotImplementedError(f"No kernel computes {what}.")


def float32_output(module: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    """What a replay gives for rows that go through `module`, or else what `forward` gives."""
    is_replayable = can_use_cpu_kernels(x) and all(map(is_untouched, module.modules()))
    if is_replayable and (tapes := kernels()):
        with suppress(NotImplementedError):
            tape, rows = tapes.Tape(len(x)), x.float().contiguous()
            with Recorder(tape):
                out = module(rows)
            tape.run()
            return out
    return module(x.to(dtype)).float()


class Replay:
    """A step for up to `most_rows` rows at a time. It gives float32 logits.

    A token's logits have the same bits whichever tokens share its step.
    """

    def __init__(self, model: BaichuanForCausalLM, cache: Buffers, most_rows: int) -> None:
        from ..kernels.tape import Run, Tape

        self.config, self.embed, self.run_class = model.config, model.model.embed, Run
        self.tape = tape = Tape(most_rows, reuses_memory=True)
        self.hidden, self.rows = tape.new(1, most_rows, model.config.hidden_size), tape.rows
        self.picked = torch.zeros(most_rows, dtype=torch.int64, device="cpu")
        metadata = encode_positions(model.config, self.picked[None])
        self.rotation = [table[0, 0].numpy() for table in metadata.rotation or ()]
        self.is_dynamic = model.config.rope["rope_type"] == "dynamic"
        self.tables: list[np.ndarray] = []

        self.keys = [] if metadata.slopes is None else [keys for keys, _ in cache]
        self.key_versions = torch_api.versions(self.keys)

        @overridable
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache[layer]
            return tape.attention(query, keys, values, metadata.slopes, new=(key, value))

        with Recorder(tape, attend):
            hidden = model.model.run_layers(self.hidden, metadata._replace(attend=attend))
        hidden = tape.pick(hidden, self.picked)
        with Recorder(tape):
            self.logits = model.lm_head(hidden)

    def __call__(self, feeds: Sequence[Feed]) -> Tensor:
        *earlier, last = in_passes(feeds, len(self.picked))
        parts = [self.run(group).clone() for group in earlier]
        return torch.cat([*parts, self.run(last)]) if parts else self.run(last)

    def angles(self, feeds: list[Feed]) -> list[np.ndarray]:
        """The rows' cosines and sines. They come from tables, unless the length changes them."""
        positions = [position for feed in feeds for position in feed.positions]
        if not self.rotation:
            return []
        if self.is_dynamic or not 0 <= min(positions) <= max(positions) < LARGEST_TABLE:
            rotation = flat_positions(self.config, feeds, "cpu").rotation or ()
            return [table[0, 0].numpy() for table in rotation]
        if not self.tables or max(positions) >= len(self.tables[0]):
            covered = torch.arange(max(256, 2 * max(positions)), device="cpu")[None]
            self.tables = [x[0, 0].numpy() for x in rotary_angles(self.config, covered)]
        return [table[positions] for table in self.tables]

    def run(self, feeds: list[Feed]) -> Tensor:
        ids, picked = token_ids(feeds, "cpu"), output_rows(feeds)
        self.rows.value, self.tape.rows.value = ids.shape[1], len(picked)
        self.hidden[:, : ids.shape[1]] = self.embed(ids)
        self.picked.numpy()[: len(picked)] = picked
        for buffer, table in zip(self.rotation, self.angles(feeds), strict=True):
            buffer[: len(table)] = table
        if self.keys and (versions := torch_api.versions(self.keys)) != self.key_versions:
            self.tape.forget_key_norms()  # someone else has written to the cache
            self.key_versions = versions
        self.tape.run([self.run_class(rows.start, len(rows), f.slots) for f, rows in spans(feeds)])
        return self.logits[0, : len(picked)]
