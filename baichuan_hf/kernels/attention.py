"""Attention for any mix of prompts and single tokens, over keys that may lie anywhere.

A cache is rows of `head_dim` numbers. A token's slot is the row of its first head; each further
head lies `head_step` rows on. Keys are taken in blocks that count from the sequence's start, and
every sum runs in the keys' order, so a query's result does not depend on what shares its pass.
"""

import dataclasses
import functools
import math

import numpy as np
from llvmlite import ir
from numba import njit, types

from .compiler import ELEMENTS, Kinds, Pointer, at, instruction
from .float_products import FloatFormat, dot_products, emit_packing, norm, tiles
from .rows import copy
from .vectors import CACHE_LINE, EXP_FLOOR, F32, I32, I64, LANES, Emitter, vector_loop

KEY_BLOCK = 32
QUERY_TILE = 24  # the query rows that share one read of the keys and values


@dataclasses.dataclass(frozen=True)
class AttentionFormat:
    scores: FloatFormat
    head_dim: int
    group: int
    """The query heads that share a key head."""

    @property
    def tokens_per_tile(self) -> int:
        return max(1, QUERY_TILE // self.group)

    @property
    def most_rows(self) -> int:
        """With room for the spare rows of a register."""
        return -(-self.tokens_per_tile * self.group // 4) * 4

    @property
    def rows_per_pass(self) -> int:
        return self.scores.rows_per_register * self.scores.most_registers

    @property
    def rows_per_register(self) -> int:
        return self.scores.rows_per_register

    @property
    def packed_stride(self) -> int:
        return self.scores.packed_stride(self.head_dim)

    def scratch_size(self, keys: int) -> int:
        """The numbers that a thread needs: packed queries, sums, scores, and a list of blocks."""
        blocks = -(-keys // KEY_BLOCK)
        per_row = self.packed_stride + self.head_dim + 3 + blocks * KEY_BLOCK + 16
        return -(-(self.most_rows * per_row + 2 * (blocks + 1)) // 16) * 16


def append(
    row: int,
    _: int,
    keys: Pointer,
    values: Pointer,
    norms: Pointer,
    key: Pointer,
    key_stride: int,
    value: Pointer,
    value_stride: int,
    slots: Pointer,
    heads: int,
    head_step: int,
    head_dim: int,
    has_slopes: int,
) -> None:
    """Writes a token's keys and values into its slot. A norm of zero is yet to be computed."""
    for head in range(heads):
        place = slots[row] + head * head_step
        target, source = place * head_dim, head * head_dim
        copy(at(keys, target), at(key, row * key_stride + source), head_dim)
        copy(at(values, target), at(value, row * value_stride + source), head_dim)
        if has_slopes:
            norms[place] = 0


@instruction()
def pack_query(b: ir.IRBuilder, kinds: Kinds, format: AttentionFormat, *args: ir.Value) -> None:
    packed, row, query = args
    sizes = I64(format.packed_stride), I64(format.head_dim)
    emit_packing(b, format.scores, types.float32, packed, sizes[0], row, query, sizes[1])


def cache_row(
    e: Emitter, cache: ir.Value, slots: ir.Value, index: ir.Value, last: ir.Value, size: int
) -> ir.Value:
    return e.address(cache, e.b.load(e.address(slots, e.smaller(index, last))), size)


@instruction()
def score_block(b: ir.IRBuilder, _: Kinds, format: AttentionFormat, *args: ir.Value) -> None:
    """The dot products of `rows` packed queries with the block of keys from `start`."""
    scores, stride, packed, rows, keys, slots, start, upcoming, last = args
    e, size = Emitter(b, format.scores.processor.lanes), format.head_dim

    def key_rows(first: ir.Value, count: int) -> list[ir.Value]:
        return [cache_row(e, keys, slots, b.add(first, I64(i)), last, size) for i in range(count)]

    def element_of(matrix: list[ir.Value], row: int, column: ir.Value) -> ir.Value:
        return e.address(matrix[row], column)

    for registers in tiles(b, format.scores, rows):
        most = format.scores.height(registers)
        height = 8 if format.scores.is_native else 1 << most.bit_length() - 1
        inputs = [e.address(packed, i * format.packed_stride) for i in range(registers)]
        with e.loop(0, KEY_BLOCK, height) as first:
            now, soon = (key_rows(b.add(base, first), height) for base in (start, upcoming))
            ahead = functools.partial(element_of, soon)
            dots = dot_products(e, format.scores, now, inputs, I64(size), ahead)
            for row, vector in enumerate(dots):
                e.write(e.address(e.address(scores, row, stride), first), vector)


@instruction(lambda *_: types.float32)
def exponentiate(b: ir.IRBuilder, _: Kinds, format: AttentionFormat, *args: ir.Value) -> ir.Value:
    """Turns one query's dot products into `exp(score - highest score)`, and returns their sum."""
    scores, starts, count, own, slope = args
    e = Emitter(b, KEY_BLOCK)
    highest, total = e.accumulator(e.constant(F32, -math.inf)), e.accumulator()
    with e.loop(0, count) as block:
        place, start = e.address(scores, block, KEY_BLOCK), b.load(e.address(starts, block))
        offsets = b.add(
            e.splat(b.trunc(b.sub(start, own), I32)), e.vector(I32)([*range(KEY_BLOCK)])
        )
        bias = b.fmul(b.sitofp(offsets, e.vector(F32)), e.splat(slope))
        score = e.multiply_add(e.read(place, F32), e.constant(F32, format.head_dim**-0.5), bias)
        is_future = b.icmp_signed(">", offsets, e.constant(I32, 0))
        e.write(place, score := b.select(is_future, e.constant(F32, -math.inf), score))
        b.store(e.larger(score, b.load(highest)), highest)
    top = e.pick(e.fold(b.load(highest), e.larger), [0] * KEY_BLOCK)
    with e.loop(0, count) as block:
        place = e.address(scores, block, KEY_BLOCK)
        e.write(place, weight := e.exp(b.fsub(e.read(place, F32), top)))
        b.store(b.fadd(weight, b.load(total)), total)
    return b.extract_element(e.fold(b.load(total), b.fadd), I32(0))


@instruction(lambda *_: types.int64)
def add_values(b: ir.IRBuilder, _: Kinds, format: AttentionFormat, *args: ir.Value) -> ir.Value:
    """Adds a block's weighted values to as many of the `rows` sums as fit. Returns how many."""
    sums, weights, stride, rows, values, slots, start, upcoming, last = args
    processor, size, dtype = format.scores.processor, format.head_dim, format.scores.dtype
    heights, taken = (1, 3, 6) if processor.registers == 32 else (1, 2, 6), I64(1)
    for height in heights:
        taken = b.select(b.icmp_signed(">=", rows, I64(height)), I64(height), taken)
    for height in heights:
        vectors = min(8, 1 << (processor.registers * 3 // 4 // height).bit_length() - 1)
        e = Emitter(b, math.gcd(size, vectors * processor.lanes))
        with b.if_then(b.icmp_signed("==", taken, I64(height))), e.loop(0, size, e.lanes) as column:
            places = [e.address(e.address(sums, row * size), column) for row in range(height)]
            totals = [e.accumulator(e.read(place, F32)) for place in places]
            with e.loop(0, e.smaller(KEY_BLOCK, b.sub(b.add(last, I64(1)), start))) as key:
                soon = cache_row(e, values, slots, b.add(upcoming, key), last, size)
                soon = e.address(soon, column)
                for line in range(0, e.lanes, CACHE_LINE // dtype.itemsize):
                    e.prefetch(e.address(soon, line))
                row = e.address(values, b.load(e.address(slots, b.add(start, key))), size)
                value = e.load(e.address(row, column), ELEMENTS[dtype])
                for i, total in enumerate(totals):
                    weight = e.broadcast(e.address(e.address(weights, i, stride), key), F32)
                    e.accumulate(total, weight, value)
            for place, total in zip(places, totals, strict=True):
                e.write(place, b.load(total))
    return taken


@instruction(lambda *_: types.float32)
def dot(b: ir.IRBuilder, kinds: Kinds, x: ir.Value, y: ir.Value, count: ir.Value) -> ir.Value:
    total = [Emitter(b, LANES).accumulator()]
    for e, i in vector_loop(b, count, [total]):
        e.accumulate(
            total[0], e.read(e.address(x, i), F32), e.load(e.address(y, i), kinds[1].dtype)
        )
    return b.extract_element(b.load(total[0]), I32(0))


@instruction(lambda _: Pointer(types.int64))
def as_indices(b: ir.IRBuilder, _: Kinds, pointer: ir.Value) -> ir.Value:
    return b.bitcast(pointer, I64.as_pointer())


@njit
def largest_norm(
    keys: Pointer, norms: Pointer, slots: Pointer, start: int, size: int
) -> np.float32:
    """Of the keys in a whole block. Each norm is computed once, and kept."""
    largest = np.float32(0)
    for index in range(start, start + KEY_BLOCK):
        slot = slots[index]
        if norms[slot] == 0:
            length = norm(at(keys, slot * size), size)
            norms[slot] = length + 1e-20 if length == length else np.inf
        largest = max(largest, norms[slot])
    return largest


def attention(
    task: int,
    thread: int,
    format: AttentionFormat,
    out: Pointer,
    query: Pointer,
    query_stride: int,
    keys: Pointer,
    values: Pointer,
    norms: Pointer,
    head_step: int,
    heads: int,
    slopes: Pointer,
    tiles: Pointer,
    tile_count: int,
    slots: Pointer,
    scratch: Pointer,
    scratch_size: int,
) -> None:
    """A task is one key head and one tile: (first row, tokens, earlier keys, first slot)."""
    key_head, tile = task // tile_count, at(tiles, 4 * (task % tile_count))
    first_row, tokens, earlier, slots = tile[0], tile[1], tile[2], at(slots, tile[3])
    size = format.head_dim
    group = format.group
    rows = tokens * format.group
    last = earlier + tokens - 1
    keys, values = at(keys, key_head * head_step * size), at(values, key_head * head_step * size)
    norms, slopes = at(norms, key_head * head_step), at(slopes, key_head * group)
    query = at(query, first_row * query_stride + key_head * group * size)
    out = at(out, (first_row * heads + key_head * group) * size)

    stride = (last // KEY_BLOCK + 1) * KEY_BLOCK + 16
    packed = at(scratch, thread * scratch_size)
    scores = at(packed, format.most_rows * format.packed_stride)
    sums = at(scores, format.most_rows * stride)
    reaches = at(sums, format.most_rows * size)
    floors = at(reaches, format.most_rows)
    starts = as_indices(at(floors, format.most_rows))

    # A weight is exactly zero if its score lies EXP_FLOOR below the highest, which is at least
    # the query's score with its own key. No score exceeds the product of the two norms, so ALiBi's
    # penalty rules out far blocks unread. The margins cover rounding.
    has_slopes, scale = slopes[0] > 0, np.float32(1 / math.sqrt(size))
    for row in range(rows):
        own = at(query, row // group * query_stride + row % group * size)
        pack_query(format, packed, row, own)
        if has_slopes:
            key = at(keys, slots[earlier + row // group] * size)
            reaches[row] = norm(own, size) * scale
            margin = 0.01 * reaches[row] * norm(key, size) + 1
            floors[row] = dot(own, key, size) * scale - margin + EXP_FLOOR
    count = 0
    for start in range(0, last + 1, KEY_BLOCK):
        distance = earlier - (start + KEY_BLOCK - 1)
        matters = not (has_slopes and distance * slopes[0] > -EXP_FLOOR)
        if not matters:
            largest = 1.01 * largest_norm(keys, norms, slots, start, size)
            for row in range(rows):
                matters |= not reaches[row] * largest - slopes[row % group] * distance < floors[row]
        starts[count] = start
        count += matters
    starts[count] = starts[count - 1]

    for block in range(count):
        now, soon = starts[block], starts[block + 1]
        for row in range(0, rows, format.rows_per_pass):
            x = at(packed, row // format.rows_per_register * format.packed_stride)
            target = at(scores, row * stride + block * KEY_BLOCK)
            some = min(format.rows_per_pass, rows - row)
            score_block(format, target, stride, x, some, keys, slots, now, soon, last)
    totals = floors  # which are no longer needed
    for row in range(rows):
        index, slope = earlier + row // group, slopes[row % group]
        totals[row] = exponentiate(format, at(scores, row * stride), starts, count, index, slope)
    for i in range(rows * size):
        sums[i] = 0
    for block in range(count):
        now, soon, row = starts[block], starts[block + 1], 0
        while row < rows:
            own, weights = at(sums, row * size), at(scores, row * stride + block * KEY_BLOCK)
            left = rows - row
            row += add_values(format, own, weights, stride, left, values, slots, now, soon, last)
    for row in range(rows):
        target, source = at(out, (row // group * heads + row % group) * size), at(sums, row * size)
        share = np.float32(1) / totals[row]
        for i in range(size):
            target[i] = source[i] * share
