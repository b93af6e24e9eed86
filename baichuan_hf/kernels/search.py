"""The search for the scale and zero point that round a 4-bit block best."""

import numpy as np
from llvmlite import ir
from numba import types

from ..model.quantized import ZERO_MASK
from .compiler import Kinds, Pointer, at, instruction
from .integer_products import BLOCK
from .vectors import F32, I32, ROUNDER, Emitter


@instruction(lambda *_: types.float32)
def rounding_error(b: ir.IRBuilder, _: Kinds, *args: ir.Value) -> ir.Value:
    """The weighted squared error of a block, in units of its scale."""
    e, (x, importance, inverse, zero) = Emitter(b, BLOCK), args
    exact = e.multiply_add(e.read(x, F32), e.splat(inverse), e.splat(zero))
    top, rounder = e.constant(F32, 15), e.constant(F32, ROUNDER)
    code = e.larger(b.select(b.fcmp_ordered("<", exact, top), exact, top), e.constant(F32, 0))
    error = b.fsub(exact, b.fsub(b.fadd(code, rounder), rounder))
    return b.extract_element(
        e.fold(b.fmul(b.fmul(error, error), e.read(importance, F32)), b.fadd), I32(0)
    )


def search_headers(
    row: int,
    _: int,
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
