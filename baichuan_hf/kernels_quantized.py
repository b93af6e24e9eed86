"""CPU kernels for the format of `blocks.py`: integer dot products, and the 4-bit search.

Inputs are rounded too, in blocks of 32: a float32 scale, the block's sum, then codes that are twice
as wide as the weights' own.
"""

from typing import Any

from .blocks import BLOCK, GROUP, HEADER_BYTES, ZERO_MASK
from .simd import (
    F32,
    FEATURES,
    FLOAT16,
    I8,
    I16,
    I32,
    I64,
    ROUNDER,
    Emitter,
    at,
    instruction,
    nothing,
)

try:
    import numpy as np
    from numba import types
except ImportError:
    raise

Pointer = Any
INPUT_BYTES = {4: 8 + BLOCK, 8: 8 + 2 * BLOCK}
MOST_ROWS = 6


def bits_meant(is_4_bit: Any) -> int:
    """Kernels compile for each type of argument, so None stands for 8 bits and a number for 4."""
    return 8 if is_4_bit == types.none else 4


@instruction(nothing)
def round_block(b: Any, kinds: Any, out: Any, index: Any, x: Any, _: Any) -> None:
    e, one, bits = Emitter(b, BLOCK), Emitter(b, 1), bits_meant(kinds[-1])
    value, out = e.read(x, F32), e.address(out, b.mul(index, I64(INPUT_BYTES[bits])))
    largest = e.fold(e.call(f"llvm.fabs.v{BLOCK}f32", value.type, value), e.larger)
    top_code = one.constant(F32, 2 ** (2 * bits - 1) - 1)
    scale = b.fdiv(one.larger(largest, one.constant(F32, 1e-30)), top_code)
    inverse = e.pick(b.fdiv(one.constant(F32, 1), scale), [0] * BLOCK)
    shifted = e.multiply_add(value, inverse, e.constant(F32, ROUNDER))
    total = b.fmul(e.fold(b.fsub(shifted, e.constant(F32, ROUNDER)), b.fadd), scale)
    one.write(out, one.multiply_add(total, one.constant(F32, 0), scale))  # NaN stays NaN
    one.write(e.address(out, 4), total)
    codes = b.trunc(b.bitcast(shifted, e.vector(I32)), e.vector(I8 if bits == 4 else I16))
    if bits == 8:  # in the order in which `weight_codes` takes bytes apart
        codes = e.pick(codes, [i + j for i in range(0, BLOCK, 4) for j in (0, 2, 1, 3)])
    e.write(e.address(out, 8), codes)


def round_inputs(
    row: int, out: Pointer, x: Pointer, spare: Pointer, width: int, is_4_bit: Any
) -> None:
    """`spare` has a block of zeros for each row, to pad a last block that is short."""
    count = (width + BLOCK - 1) // BLOCK
    for block in range(count):
        source = at(x, row * width + block * BLOCK)
        if (block + 1) * BLOCK > width:
            for i in range(width % BLOCK):
                spare[row * BLOCK + i] = source[i]
            source = at(spare, row * BLOCK)
        round_block(out, row * count + block, source, is_4_bit)


def weight_codes(b: Any, block: Any, step: int, bits: int) -> Any:
    """For each of 8 rows, the codes that meet word `step` of the input, at that word's width."""
    if bits == 4:
        e = Emitter(b, 4 * GROUP)
        packed = e.read(e.address(block, HEADER_BYTES + BLOCK * (step % 4)), I8)
        return b.and_(b.lshr(packed, e.constant(I8, step // 4 * 4)), e.constant(I8, 15))
    e = Emitter(b, 2 * GROUP)
    packed = e.read(e.address(block, HEADER_BYTES + BLOCK * (step // 2)), I16)
    return b.ashr(b.shl(packed, e.constant(I16, 0 if step % 2 else 8)), e.constant(I16, 8))


def paired_products(b: Any, left: Any, right: Any) -> Any:
    """Multiplies lane by lane and adds neighbours, into integers of twice the width."""
    count, is_bytes = left.type.count, left.type.element == I8
    e, wide = Emitter(b, count // 2), I16 if is_bytes else I32
    if "avx2" in FEATURES:
        return e.call(
            f"llvm.x86.avx2.pmadd.{'ub.sw' if is_bytes else 'wd'}", e.vector(wide), left, right
        )
    products = b.mul(*(b.sext(side, Emitter(b, count).vector(wide)) for side in (left, right)))
    return b.add(*(e.pick(products, list(range(first, count, 2))) for first in (0, 1)))


def add_blocks(
    b: Any, stored: list[Any], inputs: list[Any], sums: list[list[Any]], bits: int
) -> None:
    """Adds the product of each stored block and each input block to its sum."""
    e = Emitter(b, GROUP)

    def everywhere(pointer: Any, offset: int, kind: Any) -> Any:
        return e.splat(b.load(b.bitcast(e.address(pointer, offset), kind.as_pointer()), align=1))

    dots: dict[tuple[int, int], Any] = {}
    for step in range(2 * bits):
        codes = [weight_codes(b, block, step, bits) for block in stored]
        for m, row in enumerate(inputs):
            word = b.bitcast(everywhere(row, 8 + 4 * step, I32), codes[0].type)
            for g, weights in enumerate(codes):
                term = paired_products(b, weights, word)
                dots[g, m] = b.add(dots[g, m], term) if step else term
    if bits == 4:  # a whole block's sums fit 16 bits, so they are widened only now
        ones = Emitter(b, 2 * GROUP).constant(I16, 1)
        dots = {key: paired_products(b, pairs, ones) for key, pairs in dots.items()}
    for g, block in enumerate(stored):
        headers = e.read(block, I16)
        quarters = b.zext(b.and_(headers, e.constant(I16, ZERO_MASK)), e.vector(I32))
        shift = b.fmul(b.sitofp(quarters, e.vector(F32)), e.constant(F32, -0.25))
        scale = e.widen(
            b.and_(headers, e.constant(I16, ~ZERO_MASK)) if bits == 4 else headers, FLOAT16
        )
        for m, row in enumerate(inputs):
            dot = b.fmul(b.sitofp(dots[g, m], e.vector(F32)), everywhere(row, 0, F32))
            dot = e.multiply_add(shift, everywhere(row, 4, F32), dot) if bits == 4 else dot
            e.accumulate(sums[g][m], scale, dot)


@instruction(nothing)
def dot_groups(b: Any, kinds: Any, *args: Any) -> None:
    """Up to MOST_ROWS rounded inputs times the first `count` rows at `weight`."""
    out, out_stride, x, rows, weight, count, blocks, _ = args
    e, bits = Emitter(b, GROUP), bits_meant(kinds[-1])
    groups = b.sdiv(b.add(count, I64(GROUP - 1)), I64(GROUP))

    def find(start: Any, row: Any, block: Any, size: int) -> Any:
        return e.address(start, b.mul(b.add(b.mul(row, blocks), block), I64(size)))

    def emit_tile(x_rows: int, own: list[Any]) -> None:
        sums = [[e.accumulator() for _ in range(x_rows)] for _ in own]
        with e.loop(I64(0), blocks, 1) as block:
            stored = [find(weight, group, block, HEADER_BYTES + BLOCK * bits) for group in own]
            inputs = [find(x, I64(m), block, INPUT_BYTES[bits]) for m in range(x_rows)]
            for start in stored if x_rows <= 2 else ():
                e.prefetch(start, HEADER_BYTES + BLOCK * bits)
            add_blocks(b, stored, inputs, sums, bits)
        for group, slots in zip(own, sums, strict=True):
            first = b.mul(group, I64(GROUP))
            for m, slot in enumerate(slots):
                target = e.address(out, b.add(b.mul(out_stride, I64(m)), first))
                e.write_first(target, b.load(slot), b.sub(count, first))

    for x_rows in range(1, MOST_ROWS + 1):
        ways = 4 if x_rows == 1 else 2 if x_rows <= {4: 3, 8: 5}[bits] else 1  # as measured
        with b.if_then(b.icmp_signed("==", rows, I64(x_rows))):
            for own in e.streams(groups, ways):
                emit_tile(x_rows, own)


def quantized_linear(
    task: int,
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    rows: int,
    outputs: int,
    blocks: int,
    span: int,
    is_4_bit: Any,
    group_bytes: int,
    input_bytes: int,
) -> None:
    """A task is `span` of the weight's rows."""
    first = task * span
    weight, count = at(weight, first // GROUP * group_bytes), min(span, outputs - first)
    passes = (rows + MOST_ROWS - 1) // MOST_ROWS
    for turn in range(passes):
        row, stop = rows * turn // passes, rows * (turn + 1) // passes
        target, source = at(out, row * outputs + first), at(x, row * input_bytes)
        dot_groups(target, outputs, source, stop - row, weight, count, blocks, is_4_bit)


@instruction(lambda *_: types.float32)
def rounding_error(b: Any, _: Any, x: Any, importance: Any, inverse: Any, zero: Any) -> Any:
    """The weighted squared error of a block, in units of its scale."""
    e = Emitter(b, BLOCK)
    exact = e.multiply_add(e.read(x, F32), e.splat(inverse), e.splat(zero))
    top, rounder = e.constant(F32, 15), e.constant(F32, ROUNDER)
    code = e.larger(b.select(b.fcmp_ordered("<", exact, top), exact, top), e.constant(F32, 0))
    error = b.fsub(exact, b.fsub(b.fadd(code, rounder), rounder))
    return b.extract_element(
        e.fold(b.fmul(b.fmul(error, error), e.read(importance, F32)), b.fadd), I32(0)
    )


def search_headers(
    row: int,
    headers: Pointer,
    x: Pointer,
    importance: Pointer,
    middles: Pointer,
    scales: Pointer,
    blocks: int,
) -> None:
    """Improves each block's header, which comes in as the index of the scale that spans it."""
    for place in range(row * blocks, (row + 1) * blocks):
        values, weights = at(x, place * BLOCK), at(importance, place % blocks * BLOCK)
        start, least = headers[place], np.inf
        for index in range(max(1, start - 5), start + 3):
            scale = scales[index]
            inverse = np.float32(1) / scale
            centred = int(30.5 - 4 * middles[place] * inverse)
            for nudge in range(-3, 4):
                quarters = min(max(centred + nudge, 0), ZERO_MASK)
                error = (
                    rounding_error(values, weights, inverse, np.float32(quarters / 4)) * scale**2
                )
                if error < least:
                    least, headers[place] = error, index * (ZERO_MASK + 1) + quarters
