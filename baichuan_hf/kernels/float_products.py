"""The product of any number of input rows with a float matrix.

The order of each sum depends only on the matrix's width, never on how rows are tiled. So a row's
result has the same bits whatever other rows share the product.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types

from .compiler import ELEMENTS, Kinds, Pointer, at, instruction
from .processors import Processor
from .vectors import (
    BFLOAT16,
    CACHE_LINE,
    F32,
    I16,
    I32,
    I64,
    LANES,
    LEAD_BYTES,
    Emitter,
    vector_loop,
)


@dataclasses.dataclass(frozen=True)
class FloatFormat:
    """How inputs are packed into registers, and how registers are tiled, for one kind of matrix.

    With the bfloat16 instruction, a register holds 8 inputs of each of 4 rows, and meets 8 weights
    that are broadcast. Otherwise it holds float32 inputs of one row, and weights are widened.
    """

    processor: Processor
    dtype: torch.dtype
    unroll: int
    """The steps in one turn of the inner loop. Zero means one step, which may overhang the row."""

    @classmethod
    @functools.cache
    def of(cls, processor: Processor, dtype: torch.dtype, width: int) -> "FloatFormat":
        step, line = cls(processor, dtype, 0).step, CACHE_LINE // dtype.itemsize
        return cls(processor, dtype, line // step if width % line == 0 else int(width % step == 0))

    @property
    def is_native(self) -> bool:
        return self.dtype == torch.bfloat16 and self.processor.has_bfloat16_dot

    @property
    def step(self) -> int:
        """The inputs of one row that a register holds."""
        return 8 if self.is_native else self.processor.lanes

    @property
    def rows_per_register(self) -> int:
        return 4 if self.is_native else 1

    @property
    def most_registers(self) -> int:
        """A tile has up to this many registers of inputs."""
        return 3 if self.is_native else 4

    def height(self, registers: int) -> int:
        """The weight rows in a tile with that many registers of inputs."""
        if registers == 1:
            return 4
        return 8 if self.is_native else 6 if self.processor.registers == 32 else 3

    @property
    def sweep_bytes(self) -> int:
        """The inputs that stay in a core's cache while the weights stream by."""
        return 800_000 if self.is_native else 600_000 if self.processor.lanes == 16 else 400_000

    @property
    def lone_height(self) -> int:
        return self.height(1)

    @property
    def usual_height(self) -> int:
        return self.height(self.most_registers)

    @property
    def item_bytes(self) -> int:
        return self.dtype.itemsize

    def packed_stride(self, width: int) -> int:
        """In 32-bit words. The extra line keeps the rows from sharing sets in the cache."""
        return -(-width // self.step) * self.processor.lanes + CACHE_LINE // 4


def emit_packing(b: ir.IRBuilder, format: FloatFormat, dtype: types.Type, *args: ir.Value) -> None:
    """Puts the `width` numbers at `x` where the tiles look for input row `row`."""
    packed, stride, row, x, width = args
    e, lanes, sharing = Emitter(b, format.step), format.processor.lanes, format.rows_per_register
    packed = e.address(packed, b.udiv(row, I64(sharing)), stride)
    packed = e.address(packed, b.urem(row, I64(sharing)), lanes // sharing)
    with e.loop(0, width, format.step) as k:
        value = e.load(e.address(x, k), dtype, None if format.unroll else b.sub(width, k))
        target = e.address(packed, b.udiv(k, I64(format.step)), lanes)
        e.store(target, value, BFLOAT16 if format.is_native else types.float32)


@instruction()
def pack_row(b: ir.IRBuilder, kinds: Kinds, format: FloatFormat, *args: ir.Value) -> None:
    emit_packing(b, format, kinds[4].dtype, *args)


def pack_floats(
    task: int,
    _: int,
    format: FloatFormat,
    packed: Pointer,
    stride: int,
    x: Pointer,
    rows: int,
    width: int,
) -> None:
    """A task is the rows that share registers. Spare tasks do nothing."""
    for row in range(task * format.rows_per_register, (task + 1) * format.rows_per_register):
        if row < rows:
            pack_row(format, packed, stride, row, at(x, row * width), width)


def tiles(b: ir.IRBuilder, format: FloatFormat, rows: ir.Value) -> Iterator[int]:
    """Emits the caller's code for each number of registers, to run if `rows` need that many."""
    sharing = format.rows_per_register
    needed = b.udiv(b.add(rows, I64(sharing - 1)), I64(sharing))
    for registers in range(1, format.most_registers + 1):
        with b.if_then(b.icmp_signed("==", needed, I64(registers))):
            yield registers


def dot_products(
    e: Emitter,
    format: FloatFormat,
    weights: list[ir.Value],
    inputs: list[ir.Value],
    width: ir.Value,
    ahead: Callable[[int, ir.Value], ir.Value],
) -> list[ir.Value]:
    """For each row in the packed `inputs`, the vector of its dot products with `weights`.

    While it reads weight row `r` at column `k`, it prefetches the address `ahead(r, k)`.
    """
    b, step = e.b, format.step
    sums = [[e.accumulator() for _ in weights] for _ in inputs]
    with e.loop(0, width, step * max(1, format.unroll)) as start:
        for r in range(len(weights)):
            e.prefetch(ahead(r, start))
        for k in (b.add(start, I64(step * turn)) for turn in range(max(1, format.unroll))):
            count, place = None if format.unroll else b.sub(width, k), b.udiv(k, I64(step))
            if format.is_native:
                xs = [e.read(e.address(x, place, e.lanes), I32) for x in inputs]
                for r, row in enumerate(weights):
                    halves = Emitter(b, step).read_first(e.address(row, k), I16, count)
                    w = e.pick(b.bitcast(halves, ir.VectorType(I32, 4)), [0, 1, 2, 3] * 4)
                    for slots, x in zip(sums, xs, strict=True):
                        b.store(format.processor.bfloat16_dot(e, b.load(slots[r]), w, x), slots[r])
            else:
                ws = [e.load(e.address(row, k), ELEMENTS[format.dtype], count) for row in weights]
                for slots, packed in zip(sums, inputs, strict=True):
                    x = e.read(e.address(packed, k), F32)
                    for slot, w in zip(slots, ws, strict=True):
                        e.accumulate(slot, w, x)
    return [row for slots in sums for row in fold_together(e, format, [*map(b.load, slots)])]


def fold_together(e: Emitter, format: FloatFormat, sums: list[ir.Value]) -> list[ir.Value]:
    """Adds neighbouring lanes, across all the vectors at once, until each dot product is whole."""
    count, sharing = len(sums), format.rows_per_register
    sums = sums + sums[-1:] * ((1 << (count - 1).bit_length()) - count)
    # Which weight row and which input row each lane belongs to.
    owners = [[(r, lane * sharing // e.lanes) for lane in range(e.lanes)] for r in range(len(sums))]
    for _ in range((e.lanes // sharing).bit_length() - 1):
        pairs = [slice(i, i + 2) for i in range(0, len(sums), 2)]
        joined = [e.join(sums[pair]) for pair in pairs]
        owners = [sum(owners[pair], [])[::2] for pair in pairs]
        sums = [
            e.b.fadd(*(e.pick(x, range(first, x.type.count, 2)) for first in (0, 1)))
            for x in joined
        ]
    whole, order = e.join(sums), sum(owners, [])
    return [e.pick(whole, [order.index((r, row)) for r in range(count)]) for row in range(sharing)]


@instruction()
def multiply_tile(b: ir.IRBuilder, _: Kinds, format: FloatFormat, *args: ir.Value) -> None:
    """Multiplies `rows` packed inputs with the weight rows `first + i * gap`, up to `last`.

    It prefetches from `lead` elements past each row's start, at `pace / 64` of the reading speed.
    """
    out, outputs, packed, stride, rows, weight, width, first, gap, last, lead, pace = args
    e = Emitter(b, format.processor.lanes)
    for registers in tiles(b, format, rows):
        spots = [b.add(first, b.mul(gap, I64(i))) for i in range(format.height(registers))]
        columns = [e.smaller(spot, last) for spot in spots]
        weights = [e.address(weight, column, width) for column in columns]

        def ahead(r: int, k: ir.Value, weights: list[ir.Value] = weights) -> ir.Value:
            return e.address(weights[r], b.add(lead, b.lshr(b.mul(k, pace), I64(6))))

        inputs = [e.address(packed, register, stride) for register in range(registers)]
        for row, dots in enumerate(dot_products(e, format, weights, inputs, width, ahead)):
            target = e.address(out, row, outputs)
            with b.if_then(b.icmp_signed("<", I64(row), rows)):
                span = b.sub(columns[-1], first)
                is_run = b.and_(
                    b.icmp_signed("==", gap, I64(1)),
                    b.icmp_signed("==", span, I64(len(columns) - 1)),
                )
                with b.if_else(is_run) as (adjacent, scattered):
                    with adjacent:
                        e.write(e.address(target, first), dots)
                    with scattered:
                        for i, column in enumerate(columns):
                            b.store(b.extract_element(dots, I32(i)), e.address(target, column))


def float_product(
    task: int,
    _: int,
    format: FloatFormat,
    out: Pointer,
    packed: Pointer,
    stride: int,
    weight: Pointer,
    rows: int,
    outputs: int,
    width: int,
    span: int,
    norms: Pointer,
    normalizes: int,
) -> None:
    """A task is `span` of the weight's rows. Each comes from memory once, for any `rows`."""
    start, stop = task * span, min((task + 1) * span, outputs)
    sharing, most = format.rows_per_register, format.most_registers
    registers = (rows + sharing - 1) // sharing
    height = format.lone_height if registers == 1 else format.usual_height
    count, passes = (stop - start + height - 1) // height, (registers + most - 1) // most
    per_sweep = max(1, format.sweep_bytes // (4 * stride * most))
    sweeps = (passes + per_sweep - 1) // per_sweep
    for sweep in range(sweeps):
        first, last = passes * sweep // sweeps, passes * (sweep + 1) // sweeps
        for tile in range(count):
            for turn in range(first, last):
                if passes == 1:  # Memory is fastest as a few long streams that lie far apart.
                    column = start + tile
                    gap = count
                    lead = LEAD_BYTES // format.item_bytes
                    pace = 64
                else:  # Each pass prefetches its share of the next tile.
                    column, gap, pace = start + tile * height, 1, 63 // (last - first) + 1
                    lead = width * height + width * (turn - first) // (last - first)
                low, high = registers * turn // passes, registers * (turn + 1) // passes
                target, x = at(out, low * sharing * outputs), at(packed, low * stride)
                own = min(high * sharing, rows) - low * sharing
                multiply_tile(
                    format, target, outputs, x, stride, own,
                    weight, width, column, gap, stop - 1, lead, pace,
                )  # fmt: skip
    if normalizes and rows:
        divide_by_norms(out, weight, rows, outputs, width, norms, start, stop)


@instruction(lambda *_: types.float32)
def norm(b: ir.IRBuilder, kinds: Kinds, x: ir.Value, width: ir.Value) -> ir.Value:
    total = [Emitter(b, 4 * LANES).accumulator()]
    for e, i in vector_loop(b, width, [total], 4 * LANES):
        value = e.load(e.address(x, i), kinds[0].dtype)
        e.accumulate(total[0], value, value)
    return b.extract_element(Emitter(b, 1).sqrt(b.load(total[0])), I32(0))


@njit(inline="always")
def divide_by_norms(
    out: Pointer,
    weight: Pointer,
    rows: int,
    outputs: int,
    width: int,
    norms: Pointer,
    start: int,
    stop: int,
) -> None:
    """`norms` keeps each weight row's norm, and after those the first element that it had then."""
    for column in range(start, stop):
        element = np.float32(weight[column * width])
        if element != norms[outputs + column]:
            norms[column] = max(norm(at(weight, column * width), width), np.float32(1e-12))
            norms[outputs + column] = element
    for row in range(rows):
        for column in range(start, stop):
            out[row * outputs + column] /= norms[column]
