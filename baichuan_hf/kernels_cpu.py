"""CPU kernels. Each does one `task` of an operation; `tape.py` spreads the tasks over threads.

Activations are float32. Weights and the cache keep their own type, and are widened in registers.
"""

import math
from typing import Any

from .simd import (
    F32,
    I64,
    LANES,
    REGISTERS,
    Emitter,
    at,
    copy,
    instruction,
    nothing,
    vector_loop,
)

try:
    import numpy as np
    from numba import njit, types
except ImportError:
    raise

Pointer = Any
WIDE = min(64, LANES * REGISTERS // 2)  # lanes of independent sums that fit the registers
MOST_ROWS = 6  # input rows that can share one load of a weight
BEST_ROWS = 4 if REGISTERS == 16 else 6  # the number that uses the registers best


@instruction(nothing)
def dot_block(b: Any, kinds: Any, *args: Any) -> None:
    """The dot products of up to MOST_ROWS rows of `x` with `count` rows of `weight`."""
    out, out_stride, x, x_stride, rows, weight, count, width, _ = args
    dtype, normalize = kinds[5].dtype, kinds[-1] != types.none
    e, one = Emitter(b, LANES), Emitter(b, 1)

    def emit_tile(x_rows: int, columns: list[Any]) -> None:
        weights = [e.address(weight, b.mul(column, width)) for column in columns]
        inputs = [e.address(x, b.mul(x_stride, I64(m))) for m in range(x_rows)]
        sums = [[e.accumulator() for _ in range(x_rows + normalize)] for _ in columns]
        for v, k in vector_loop(b, width, sums):
            if v.lanes > 1 and x_rows <= 3:  # more rows wait on arithmetic, not on memory
                for row in weights:
                    v.prefetch(v.address(row, k), LANES * dtype.bitwidth // 8)
            loaded = [v.load(v.address(row, k), dtype) for row in weights]
            for m, row in enumerate(inputs):
                value = v.read(v.address(row, k), F32)
                for r, w in enumerate(loaded):
                    v.accumulate(sums[r][m], w, value)
            for r, w in enumerate(loaded if normalize else ()):
                v.accumulate(sums[r][-1], w, w)
        for column, slots in zip(columns, sums, strict=True):
            dots = [b.load(slot) for slot in slots]
            if normalize:
                norm = one.larger(one.constant(F32, 1e-12), one.sqrt(dots.pop()))
                dots = [b.fdiv(dot, norm) for dot in dots]
            for m, dot in enumerate(dots):
                one.write(e.address(out, b.add(b.mul(out_stride, I64(m)), column)), dot)

    for x_rows in range(1, MOST_ROWS + 1):
        weight_rows = min(4, (REGISTERS - 1) // (x_rows + normalize + 1))
        with b.if_then(b.icmp_signed("==", rows, I64(x_rows))):
            for columns in e.streams(count, weight_rows):
                emit_tile(x_rows, columns)


@njit(inline="always")
def multiply(
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    weight: Pointer,
    count: int,
    width: int,
    normalize: Any,
) -> None:
    """`out = x @ weight.T`. Each weight comes from memory once, however many rows `x` has."""
    step = rows if rows <= MOST_ROWS else BEST_ROWS
    for row in range(0, rows, step):
        target, source = at(out, row * out_stride), at(x, row * x_stride)
        height = min(step, rows - row)
        dot_block(target, out_stride, source, x_stride, height, weight, count, width, normalize)


def linear(
    task: int,
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    rows: int,
    outputs: int,
    width: int,
    span: int,
    normalize: Any,
) -> None:
    """A task is `span` of the weight's rows. Unless `normalize` is None, they count as units."""
    first = task * span
    count = min(span, outputs - first)
    own = at(weight, first * width)
    multiply(at(out, first), outputs, x, width, rows, own, count, width, normalize)


@instruction(nothing)
def normalize_row(b: Any, kinds: Any, out: Any, x: Any, weight: Any, eps: Any, width: Any) -> None:
    one, total = Emitter(b, 1), [Emitter(b, LANES).accumulator()]
    for e, i in vector_loop(b, width, [total]):
        value = e.read(e.address(x, i), F32)
        e.accumulate(total[0], value, value)
    mean = b.fdiv(b.load(total[0]), one.splat(b.sitofp(width, F32)))
    scale = b.fdiv(one.constant(F32, 1), one.sqrt(b.fadd(mean, one.read(eps, F32))))
    for e, i in vector_loop(b, width):
        unit = b.fmul(e.read(e.address(x, i), F32), e.pick(scale, [0] * e.lanes))
        e.write(e.address(out, i), b.fmul(unit, e.load(e.address(weight, i), kinds[2].dtype)))


def rms_norm(row: int, out: Pointer, x: Pointer, weight: Pointer, eps: Pointer, width: int) -> None:
    normalize_row(at(out, row * width), at(x, row * width), weight, eps, width)


def add(row: int, out: Pointer, a: Pointer, b: Pointer, width: int) -> None:
    out, a, b = at(out, row * width), at(a, row * width), at(b, row * width)
    for i in range(width):
        out[i] = a[i] + b[i]


@instruction(nothing)
def gate_row(b: Any, _: Any, out: Any, gates: Any, ups: Any, width: Any) -> None:
    for e, i in vector_loop(b, width):
        gate, up = e.read(e.address(gates, i), F32), e.read(e.address(ups, i), F32)
        silu = b.fdiv(gate, b.fadd(e.constant(F32, 1), e.exp(b.fneg(gate))))
        e.write(e.address(out, i), b.fmul(silu, up))


def gated_silu(row: int, out: Pointer, gate: Pointer, up: Pointer, width: int) -> None:
    gate_row(at(out, row * width), at(gate, row * width), at(up, row * width), width)


def rotate(
    row: int,
    out: Pointer,
    x: Pointer,
    cos: Pointer,
    sin: Pointer,
    stride: int,
    heads: int,
    half: int,
) -> None:
    cos, sin = at(cos, row * half), at(sin, row * half)
    for head in range(heads):
        source, target = (
            at(x, row * stride + head * 2 * half),
            at(out, (row * heads + head) * 2 * half),
        )
        for i in range(half):
            first, second = source[i], source[half + i]
            target[i] = first * cos[i] - second * sin[i]
            target[half + i] = second * cos[i] + first * sin[i]


def append(
    row: int,
    buffer: Pointer,
    states: Pointer,
    stride: int,
    tokens: int,
    offset: int,
    heads: int,
    room: int,
    head_dim: int,
) -> None:
    batch, slot = row // tokens, offset + row % tokens
    for head in range(heads):
        target = at(buffer, ((batch * heads + head) * room + slot) * head_dim)
        copy(target, at(states, row * stride + head * head_dim), head_dim)


@instruction(lambda *_: types.float32)
def exponentiate(b: Any, _: Any, scores: Any, count: Any) -> Any:
    """Replaces each score with `exp(score - highest)`, and returns the sum."""
    one = Emitter(b, 1)
    highest = one.accumulator(one.constant(F32, -math.inf))
    for e, j in vector_loop(b, count, widths=(4 * LANES, 1)):
        top = e.fold(e.read(e.address(scores, j), F32), e.larger)
        b.store(one.larger(top, b.load(highest)), highest)
    total = [Emitter(b, LANES).accumulator()]
    for e, j in vector_loop(b, count, [total]):
        top = e.pick(b.load(highest), [0] * e.lanes)
        weight = e.exp(b.fsub(e.read(e.address(scores, j), F32), top))
        e.write(e.address(scores, j), weight)
        b.store(b.fadd(weight, b.load(total[0])), total[0])
    return b.extract_element(b.load(total[0]), I64(0))


@instruction(nothing)
def weighted_sum(b: Any, kinds: Any, *args: Any) -> None:
    """`out = scale * weights @ values`, for `count` rows of values."""
    out, weights, values, count, width, scale = args
    for e, column in vector_loop(b, width, widths=(WIDE, LANES, 1)):
        total = e.accumulator()
        with e.loop(I64(0), count, 1) as j:
            value = e.load(e.address(values, b.add(b.mul(j, width), column)), kinds[2].dtype)
            e.accumulate(total, e.splat(b.load(e.address(weights, j))), value)
        e.write(e.address(out, column), b.fmul(b.load(total), e.splat(scale)))


def attention(
    task: int,
    out: Pointer,
    scratch: Pointer,
    query: Pointer,
    keys: Pointer,
    values: Pointer,
    places: Pointer,
    slopes: Pointer,
    tokens: int,
    offset: int,
    heads: int,
    group: int,
    head_dim: int,
    query_batch_stride: int,
    query_head_stride: int,
    query_stride: int,
    cache_batch_stride: int,
    cache_head_stride: int,
    places_stride: int,
) -> None:
    """A task is one head of one sequence. `places` are the keys' positions, `~` at padding."""
    batch, head = task // heads, task % heads
    all_scores = at(scratch, task * tokens * (offset + tokens))
    cached = batch * cache_batch_stride + head // group * cache_head_stride
    places = at(places, batch * places_stride)
    while offset > 0 and places[0] < 0:  # so left padding costs nothing, and changes no bit
        places, cached, offset = at(places, 1), cached + head_dim, offset - 1
    values = at(values, cached)
    query = at(query, batch * query_batch_stride + head * query_head_stride)
    count = offset + tokens
    multiply(
        all_scores, count, query, query_stride, tokens, at(keys, cached), count, head_dim, None
    )

    scale, slope = np.float32(1 / math.sqrt(head_dim)), slopes[head]
    for token in range(tokens):
        scores, seen = at(all_scores, token * count), offset + token + 1
        own, own_score = max(places[seen - 1], ~places[seen - 1]), scores[seen - 1] * scale
        for j in range(seen):
            biased = scores[j] * scale + slope * np.float32(np.int32(places[j] - own))
            scores[j] = biased if places[j] >= 0 else np.float32(-np.inf)
        scores[seen - 1] = own_score  # padding sees itself, so that no softmax is empty
        total = exponentiate(scores, seen)
        target = at(out, ((batch * tokens + token) * heads + head) * head_dim)
        weighted_sum(target, scores, values, seen, head_dim, np.float32(1) / total)
