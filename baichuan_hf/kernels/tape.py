"""Operations on tensors, written down as kernel calls that can be run, and run again.

Kernels trust their pointers, so this is where shapes are checked and memory is kept alive.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.quantized import GROUP, Blocks, stored_shape
from . import rows as row_kernels
from .attention import AttentionFormat, append, attention
from .compiler import compiled
from .float_products import FloatFormat, float_product, pack_floats
from .integer_products import (
    BLOCK,
    BLOCKS_PER_TASK,
    RECORD_BYTES,
    STREAMS,
    IntegerFormat,
    integer_product,
    round_inputs,
)
from .processors import HOST, Processor
from .search import search_headers
from .threads import MAX_ARGUMENTS, run, usable_threads
from .vectors import CACHE_LINE

TASK_BYTES = 1 << 20
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
CPU_FLOATS: dict = {"dtype": torch.float32, "device": "cpu"}


class Live:
    """An argument that may change from one run to the next: a number, or an array."""

    def __init__(self, value: int | Tensor, limit: float = math.inf) -> None:
        self.value, self.limit = value, limit


class Run(NamedTuple):
    """Consecutive rows that are the newest tokens of one sequence."""

    first_row: int
    tokens: int
    slots: np.ndarray
    """The slot of each of the sequence's tokens, these included."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise NotImplementedError(f"No kernel takes {what}.")


class Tape:
    """Each method notes one operation and returns its output, which `run` fills.

    Operations cover the first `rows.value` rows of their inputs. With `reuses_memory`, an output's
    memory is used again once nothing refers to it. An input that no kernel takes raises
    `NotImplementedError`.
    """

    def __init__(self, rows: int, processor: Processor = HOST, reuses_memory: bool = False) -> None:
        self.rows, self.processor, self.reuses_memory = Live(rows), processor, reuses_memory
        self.calls: list[list[int]] = []
        self.table = np.empty(0, np.int64)
        self.cells: dict[Live, list[int]] = defaultdict(list)
        self.memory: list[object] = []  # keeps alive all that the calls point to
        self.spare: dict[int, list[np.ndarray]] = defaultdict(list)
        self.layout: Layout | None = None
        self.key_norms: list[Tensor] = []
        self.own: set[int] = set()

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if not self.reuses_memory:
            self.memory.append(out := torch.empty(shape, dtype=dtype, device="cpu"))
            return out
        size = math.prod(shape) * dtype.itemsize
        if not (spare := self.spare[size]):
            room = np.empty(size + CACHE_LINE, np.uint8)  # NumPy asks for huge pages
            spare.append(room[-room.ctypes.data % CACHE_LINE :][:size])
            self.memory.append(room)
            self.own.add(spare[0].ctypes.data)
        lent = (owner := spare.pop()).view()
        weakref.finalize(lent, spare.append, owner).atexit = False
        return torch.from_numpy(lent).view(dtype).view(shape)

    def hold(self, tensor: Tensor, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
        """An alias of the tensor, which keeps its shape and memory whatever others do to it."""
        require(type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu, "such a tensor")
        alias = tensor.detach()
        require(alias.dtype in dtypes and alias.layout == torch.strided, "such a tensor")
        storage, extent = alias.untyped_storage(), alias.numel()
        require(extent, "an empty tensor")
        if not alias.is_contiguous():
            steps = zip(alias.shape, alias.stride(), strict=True)
            extent = 1 + sum((count - 1) * step for count, step in steps)
        end = (alias.storage_offset() + extent) * alias.itemsize
        require(end <= storage.nbytes(), "freed memory")
        if storage.data_ptr() not in self.own:
            self.memory.append(alias)
        return alias

    def matrix(self, x: Tensor, width: int, dtypes: Sequence[torch.dtype] = FLOATS[:1]) -> Tensor:
        """`x` as contiguous rows of that width."""
        x = self.hold(x, dtypes)
        require(x.shape[-1:] == (width,) and x.is_contiguous(), "such a shape")
        self.rows.limit = min(self.rows.limit, x.numel() // width)
        return x

    def heads(self, x: Tensor) -> Tensor:
        """`[1, heads, rows, head_dim]`, where a row's heads lie side by side."""
        x = self.hold(x, FLOATS[:1])
        require(x.ndim == 4 and len(x) == 1 and x[0, :, 0].is_contiguous(), "such heads")
        self.rows.limit = min(self.rows.limit, x.shape[2])
        return x

    def note(self, kernel: Callable[..., None], tasks: int | Live, *args: object) -> None:
        kinds: list[Hashable] = []
        row = [0] * (MAX_ARGUMENTS + 2)
        for index, arg in enumerate((tasks, *args), 1):
            if type(arg) is Live:
                self.cells[arg].append(len(self.calls) * len(row) + index)
                arg = arg.value
            if type(arg) is int:
                kinds.append(int)
                row[index] = arg
            elif type(arg) is Tensor:
                kinds.append(arg.dtype)
                row[index] = arg.data_ptr()
            else:
                kinds.append(arg)
        row[0] = compiled(kernel, tuple(kinds[1:])).address or 0
        self.calls.append(row)

    def run(self, runs: Sequence[Run] = ()) -> None:
        """`runs` say whose tokens the rows are, if the tape has attention."""
        threads = usable_threads()
        if self.layout is not None:
            self.layout.arrange(runs, threads)
        if len(self.table) != len(self.calls):
            self.table = np.array(self.calls, np.int64)
            self.places = [(live, np.array(cells)) for live, cells in self.cells.items()]
        for live, cells in self.places:
            if isinstance(live.value, Tensor):
                self.table.put(cells, live.value.data_ptr())
            elif 0 <= live.value <= live.limit:
                self.table.put(cells, live.value)
            else:
                raise IndexError(f"The tape has room for {live.limit} rows, not {live.value}.")
        run(self.table, threads)

    def linear(self, x: Tensor, weight: Tensor, normalize: bool = False) -> Tensor:
        weight = self.hold(weight)
        require(weight.ndim == 2 and weight.is_contiguous(), "such a weight")
        outputs, width = weight.shape
        x = self.matrix(x, width, FLOATS)
        format = FloatFormat.of(self.processor, weight.dtype, width)
        stride, rows = format.packed_stride(width), x.numel() // width
        packed = self.new(-(-rows // format.rows_per_register), stride)
        out = self.new(*x.shape[:-1], outputs)
        norms = self.hold(torch.full((2, outputs), torch.nan, **CPU_FLOATS)) if normalize else out
        self.note(pack_floats, self.rows, format, packed, stride, x, self.rows, width)
        tasks, span = divide(outputs, weight.nbytes, multiple=24)
        sizes = (self.rows, outputs, width, span, norms, int(normalize))
        self.note(float_product, tasks, format, out, packed, stride, weight, *sizes)
        return out

    def quantized_linear(self, x: Tensor, blocks: Blocks) -> Tensor:
        data, (outputs, width) = self.hold(blocks.data, [torch.uint8]), blocks.shape
        is_whole = data.is_contiguous() and data.shape == stored_shape(blocks.shape, blocks.bits)
        require(is_whole, "such quantized blocks")
        x, count = self.matrix(x, width, FLOATS), -(-width // BLOCK)
        records = self.new(count, x.numel() // width, RECORD_BYTES, dtype=torch.uint8)
        out = self.new(*x.shape[:-1], outputs)
        self.note(round_inputs, -(-count // BLOCKS_PER_TASK), records, x, self.rows, width)
        tasks, span = divide(outputs, data.nbytes, multiple=STREAMS * GROUP)
        format = IntegerFormat(self.processor, blocks.bits)
        sizes = (self.rows, outputs, count, span, data.stride(0))
        self.note(integer_product, tasks, format, out, records, data, *sizes)
        return out

    def search_headers(self, headers: Tensor, x: Tensor, *others: Tensor) -> None:
        """See `search.search_headers`."""
        x, *floats = (self.hold(each.contiguous(), FLOATS[:1]) for each in (x, *others))
        require(x.shape == (*headers.shape, BLOCK) and headers.is_contiguous(), "such blocks")
        headers = self.hold(headers, [torch.int32])
        self.note(search_headers, len(headers), headers, x, *floats, headers.shape[1])

    def number(self, value: float) -> Tensor:
        require(isinstance(value, (int, float)), "a factor that is not a number")
        return self.hold(torch.tensor(value, **CPU_FLOATS))

    def by_row(self, kernel: Callable[..., None], x: Tensor, *others: Tensor | Live) -> Tensor:
        out = self.new(*x.shape, dtype=x.dtype)
        self.note(kernel, self.rows, out, x, *others, x.shape[-1])
        return out

    def pair(self, a: Tensor, b: Tensor, dtypes: Sequence[torch.dtype]) -> tuple[Tensor, Tensor]:
        require(isinstance(b, Tensor) and a.shape == b.shape, "broadcasting")
        a = self.matrix(a, a.shape[-1], dtypes)
        return a, self.matrix(b, a.shape[-1], [a.dtype])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        weight = self.hold(weight)
        require(weight.ndim == 1 and weight.is_contiguous(), "such a norm")
        x = self.matrix(x, len(weight))
        return self.by_row(row_kernels.rms_norm, x, weight, self.number(eps))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.by_row(row_kernels.add, *self.pair(a, b, FLOATS[:1]))

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.by_row(row_kernels.gated_silu, *self.pair(gate, up, FLOATS))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self.by_row(row_kernels.scale, self.matrix(x, x.shape[-1]), self.number(factor))

    def pick(self, x: Tensor, picked: Tensor) -> Tensor:
        """The rows that `picked` will name. From here on, `rows` is a new count, of those rows."""
        x, picked = self.matrix(x, x.shape[-1]), self.hold(picked, [torch.int64])
        self.rows = Live(0, min(self.rows.limit, len(picked)))
        return self.by_row(row_kernels.pick, x, picked)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = self.heads(x)
        _, heads, rows, head_dim = x.shape
        require(head_dim % 2 == 0, "an odd head size")
        angles = (self.matrix(each, head_dim // 2) for each in (cos, sin))
        out = self.new(1, rows, heads, head_dim)
        self.note(row_kernels.rotate, self.rows, out, x, x.stride(2), *angles, heads, head_dim // 2)
        return out.transpose(1, 2)

    def forget_key_norms(self) -> None:
        for norms in self.key_norms:
            norms.zero_()

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        slopes: Tensor | None,
        new: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Keys and values are `[pages, heads, tokens, head_dim]`. `new` ones are written first."""
        query, keys = self.heads(query), self.hold(keys)
        values = self.hold(values, [keys.dtype])
        (_, heads, rows, head_dim), key_heads = query.shape, keys.shape[1]
        require((keys.shape, keys.stride()) == (values.shape, values.stride()), "unlike values")
        require(keys.ndim == 4 and keys.shape[3] == head_dim and not heads % key_heads, "such keys")
        is_aligned = not any(step % head_dim for step in keys.stride()[:2])
        require(keys[0, 0].is_contiguous() and is_aligned, "such strides")
        page_step, head_step = (step // head_dim for step in keys.stride()[:2])
        last_slot = (len(keys) - 1) * page_step + keys.shape[2] - 1

        scores = FloatFormat.of(self.processor, keys.dtype, head_dim)
        format = AttentionFormat(scores, head_dim, heads // key_heads)
        layout = self.layout = self.layout or Layout(format, key_heads, self.rows)
        require((layout.format, layout.key_heads) == (format, key_heads), "layers that differ")
        layout.last_slot = min(layout.last_slot, last_slot)

        has_slopes = slopes is not None
        slopes = torch.zeros(heads, **CPU_FLOATS) if slopes is None else slopes
        slopes = self.hold(slopes, FLOATS[:1])
        require(slopes.shape == (heads,) and slopes.is_contiguous(), "such slopes")
        size = last_slot + key_heads * head_step + 1 if has_slopes else 1
        norms = self.hold(torch.from_numpy(np.zeros(size, np.float32)))  # NumPy zeroes it lazily
        self.key_norms.append(norms)
        if new is not None:
            key, value = map(self.heads, new)
            require(key.shape[1::2] == value.shape[1::2] == keys.shape[1::2], "such new keys")
            states = (key, key.stride(2), value, value.stride(2), layout.written)
            sizes = (key_heads, head_step, head_dim, int(has_slopes))
            self.note(append, self.rows, keys, values, norms, *states, *sizes)
        out = self.new(1, rows, heads, head_dim)
        inputs = (query, query.stride(2), keys, values, norms, head_step, heads, slopes)
        self.note(attention, layout.tasks, format, out, *inputs, *layout.arguments)
        return out


class Layout:
    """The attention kernel's live arguments: which rows are whose, and where their keys are."""

    def __init__(self, format: AttentionFormat, key_heads: int, rows: Live) -> None:
        self.format, self.key_heads, self.rows, self.last_slot = format, key_heads, rows, math.inf
        self.tasks, self.tile_count, self.scratch_size = Live(0), Live(0), Live(0)
        indices = torch.from_numpy(np.empty(0, np.int64))
        self.tiles, self.slots, self.written = Live(indices), Live(indices), Live(indices)
        self.scratch, self.scratch_room = Live(torch.empty(0, **CPU_FLOATS)), 0
        self.arguments = (self.tiles, self.tile_count, self.slots, self.scratch, self.scratch_size)

    def arrange(self, runs: Sequence[Run], threads: int) -> None:
        step, tiles, start = self.format.tokens_per_tile, [], 0
        written = np.zeros(self.rows.value, np.int64)
        for first_row, tokens, slots in runs:
            earlier = len(slots) - tokens
            if min(earlier, first_row) < 0 or first_row + tokens > len(written):
                raise IndexError("A run of tokens lies outside the tape's rows.")
            written[first_row : first_row + tokens] = slots[earlier:]
            for done in range(0, tokens, step):
                tiles.append((first_row + done, min(step, tokens - done), earlier + done, start))
            start += len(slots)
        slots = np.concatenate([run.slots for run in runs], dtype=np.int64)
        if slots.view(np.uint64).max() > self.last_slot:
            raise IndexError("A slot lies outside the cache.")
        self.tiles.value = torch.from_numpy(np.array(tiles, np.int64))
        self.slots.value, self.written.value = torch.from_numpy(slots), torch.from_numpy(written)
        self.tile_count.value, self.tasks.value = len(tiles), len(tiles) * self.key_heads
        self.scratch_size.value = size = self.format.scratch_size(max(len(r.slots) for r in runs))
        if threads * size > self.scratch_room:
            self.scratch_room = 2 * threads * size
            self.scratch.value = torch.empty(self.scratch_room, **CPU_FLOATS)


def divide(rows: int, size: int, multiple: int) -> tuple[int, int]:
    """Tasks, and rows in each: long runs stream best, and all threads should finish together."""
    threads = usable_threads()
    span = -(-rows // (max(1, size // TASK_BYTES // threads) * threads))
    span += -span % multiple
    return -(-rows // span), span
