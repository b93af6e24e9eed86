"""The Triton kernel for 8- and 4-bit matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..model.quantized import GROUP, Blocks


@triton.jit
def multiply(out, x, words, headers, outputs, width, COUNT: tl.constexpr, BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    """One input row times one group of 8 weight rows, 32 blocks at a time."""
    group, row = tl.program_id(0), tl.program_id(1)
    step, lane = tl.arange(0, BITS)[None, :, None], tl.arange(0, 8)[None, None, :]
    total = tl.zeros((32, BITS, 8), tl.float32)
    for first in range(0, COUNT, 32):
        block = first + tl.arange(0, 32)[:, None, None]
        start = (group.to(tl.int64) * COUNT + block) * (4 + 8 * BITS)  # in 32-bit words
        word = tl.load(words + start + 4 + step * 8 + lane, block < COUNT, other=0)
        header = tl.load(headers + 2 * start + lane, block < COUNT, other=0).to(tl.int32)
        zero = (header & 63).to(tl.float32) / 4
        dot = tl.zeros((32, BITS, 8), tl.float32)
        for part in tl.static_range(32 // BITS):
            if BITS == 8:
                code = (word << (24 - 8 * part) >> 24).to(tl.float32)
                column = block * 32 + step * 4 + part
            else:
                code = (word >> 4 * part & 15).to(tl.float32) - zero
                column = block * 32 + step * 4 + part // 2 + part % 2 * 16
            dot += code * tl.load(x + row * width + column, column < width, other=0).to(tl.float32)
        if BITS == 4:
            header = header - (header & 63)
        total += dot * header.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    target = group * 8 + tl.arange(0, 8)
    tl.store(out + row * outputs + target, tl.sum(tl.sum(total, 0), 0), target < outputs)


def quantized_product(x: Tensor, matrix: Blocks) -> Tensor:
    """For few rows: each of them reads the weights."""
    blocks, outputs = matrix.data, matrix.shape[0]
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    out = rows.new_empty(len(rows), outputs)
    views = (blocks.view(torch.int32), blocks.view(torch.int16))
    sizes = (outputs, rows.shape[1], blocks.shape[1], matrix.bits)
    multiply[-(-outputs // GROUP), len(rows)](out, rows, *views, *sizes)
    return out.view(*x.shape[:-1], outputs)
