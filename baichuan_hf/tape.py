"""Operations on tensors, written down as kernel calls that can be run, and run again."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .attention import Scope
from .blocks import BLOCK, GROUP, QuantizedMatrix, bits_of
from .kernels_cpu import add, append, attention, gated_silu, linear, rms_norm, rotate
from .kernels_quantized import INPUT_BYTES, quantized_linear, round_inputs, search_headers
from .simd import LANES
from .threads import MAX_ARGUMENTS, compiled, run

TASK_BYTES = 1 << 20
ROWS_PER_SWEEP = 128  # inputs that stay in the processor's cache while the weights stream by


class Live(Enum):
    """Arguments that may change from one run to the next."""

    ROWS = auto()
    TOKENS = auto()
    OFFSET = auto()


class Tape:
    """Each method notes one operation and returns its output, which `run` fills.

    A tape of one sequence can be run again on fewer tokens, and any tape at another cache offset.
    """

    # With wider vectors, or on Arm, the BLAS library is the safer choice for a long prompt.
    suits_many_rows = LANES == 8

    def __init__(self, batch: int = 1, tokens: int = 1, offset: int = 0) -> None:
        self.batch, self.tokens, self.offset = batch, tokens, offset
        self.calls: list[list[int]] = []
        self.tensors: list[Tensor] = []  # keeps the memory that the calls point to
        self.live: dict[Live, list[int]] = {name: [] for name in Live}
        self.shared: dict[str, Tensor] = {}
        self.table: np.ndarray | None = None

    def note(self, kernel: Callable[..., None], tasks: int | Live, *args: Any) -> None:
        kinds = tuple(a.dtype if isinstance(a, Tensor) else a if a is None else int for a in args)
        row = [compiled(kernel, kinds).address]
        for arg in (tasks, *args):
            if isinstance(arg, Tensor):
                self.tensors.append(arg)
                arg = arg.data_ptr()
            elif isinstance(arg, Live):
                self.live[arg].append(len(self.calls) * (MAX_ARGUMENTS + 2) + len(row))
                arg = 0
            row.append(arg or 0)
        self.calls.append(row + [0] * (MAX_ARGUMENTS - len(args)))

    def run(self) -> None:
        if self.table is None:
            self.table = np.array(self.calls, np.int64)
            self.cells = [np.array(cells, np.intp) for cells in self.live.values()]
        values = (self.batch * self.tokens, self.tokens, self.offset)
        for cells, value in zip(self.cells, values, strict=True):
            self.table.put(cells, value)
        run(self.table)

    def linear(self, x: Tensor, weight: Tensor, normalize: bool = False) -> Tensor:
        outputs, width = weight.shape
        out, rows = x.new_empty(*x.shape[:-1], outputs), x.numel() // width
        sweeps: list[tuple[Tensor, Tensor, int | Live]] = [(out, x, Live.ROWS)]
        if rows != self.batch * self.tokens:
            parts = (t.view(rows, -1).split(ROWS_PER_SWEEP) for t in (out, x))
            sweeps = [(a, b, len(a)) for a, b in zip(*parts, strict=True)]
        for target, source, count in sweeps:
            if isinstance(weight, QuantizedMatrix):
                self.quantized_linear(target, source, count, weight.blocks)
            else:
                tasks, span = divide(outputs, weight.nbytes, multiple=12)
                sizes = (count, outputs, width, span, 1 if normalize else None)
                self.note(linear, tasks, target, source, weight, *sizes)
        return out

    def quantized_linear(self, out: Tensor, x: Tensor, rows: int | Live, blocks: Tensor) -> None:
        width, outputs, count = x.shape[-1], out.shape[-1], blocks.shape[1]
        rounded = blocks.new_empty(x.numel() // width, count, INPUT_BYTES[bits_of(blocks)])
        spare, is_4_bit = x.new_zeros(len(rounded), BLOCK), 1 if bits_of(blocks) == 4 else None
        self.note(round_inputs, rows, rounded, x, spare, width, is_4_bit)
        tasks, span = divide(outputs, blocks.nbytes, multiple=4 * GROUP)
        sizes = (rows, outputs, count, span, is_4_bit, blocks.stride(0), rounded.stride(0))
        self.note(quantized_linear, tasks, out, rounded, blocks, *sizes)

    def search_headers(self, headers: Tensor, *tensors: Tensor) -> None:
        self.note(search_headers, len(headers), headers, *tensors, headers.shape[1])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.by_row(rms_norm, x, weight, x.new_tensor(eps))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        if not isinstance(b, Tensor) or (a.shape, a.dtype) != (b.shape, b.dtype):
            raise NotImplementedError("add with broadcasting")
        return self.by_row(add, a, b)

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.by_row(gated_silu, gate, up)

    def by_row(self, kernel: Callable[..., None], x: Tensor, *others: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self.note(kernel, Live.ROWS, out, x, *others, x.shape[-1])
        return out

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, heads, tokens, head_dim = x.shape
        out = x.new_empty(batch, tokens, heads, head_dim)
        self.note(rotate, Live.ROWS, out, x, cos, sin, row_stride(x), heads, head_dim // 2)
        return out.transpose(1, 2)

    def append(self, buffer: Tensor, states: Tensor, offset: int) -> None:
        place = (row_stride(states), Live.TOKENS, Live.OFFSET)
        self.note(append, Live.ROWS, buffer, states, *place, *buffer.shape[1:])

    @staticmethod
    def covers_attention(query: Tensor, key: Tensor, value: Tensor, scope: Scope) -> bool:
        return (
            scope.mask is None
            and scope.examples is None
            and (key.shape, key.stride()) == (value.shape, value.stride())
            and key.stride()[2:] == (key.shape[3], 1)
            and key.shape[::3] == query.shape[::3]
            and query.shape[1] % key.shape[1] == 0
            and int(scope.offset) + query.shape[2] <= key.shape[2]
            and (scope.is_token is None or scope.is_token.shape[0] == len(query))
            and (scope.slopes is None or len(scope.slopes) == query.shape[1])
        )

    def attention(self, query: Tensor, key: Tensor, value: Tensor, scope: Scope) -> Tensor:
        batch, heads, tokens, head_dim = query.shape
        if not self.shared:  # the same for every layer
            is_token = scope.is_token
            if is_token is None:
                is_token = torch.ones(batch, key.shape[2], dtype=torch.bool)
            slopes = query.new_zeros(heads) if scope.slopes is None else scope.slopes.float()
            places = is_token.cumsum(-1, dtype=torch.int32)
            self.shared = {
                "scratch": query.new_empty(batch, heads, tokens, is_token.shape[1]),
                "places": torch.where(is_token, places, ~places).contiguous(),
                "slopes": slopes,
            }
        scratch, places, slopes = self.shared.values()
        out = query.new_empty(batch, tokens, heads, head_dim)
        tensors = (out, scratch, query, key, value, places, slopes)
        sizes = (Live.TOKENS, Live.OFFSET, heads, heads // key.shape[1], head_dim)
        strides = (*query.stride()[:3], *key.stride()[:2], places.stride(0))
        self.note(attention, batch * heads, *tensors, *sizes, *strides)
        return out


def divide(rows: int, size: int, multiple: int) -> tuple[int, int]:
    """Tasks, and rows in each: long runs stream best, yet threads need a few to finish together."""
    span = -(-rows // max(size // TASK_BYTES, 4 * torch.get_num_threads()))
    span += -span % multiple
    return -(-rows // span), span


def row_stride(heads: Tensor) -> int:
    """The distance between tokens in a `[batch, heads, tokens, head_dim]` view of their rows."""
    return heads.stride(2 if heads.shape[2] > 1 else 0)
