"""The kernels that work a row at a time, against their plain twins."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from baichuan_hf.kernels.tape import Tape
from baichuan_hf.model import ops
from baichuan_hf.model.quantized import decode
from baichuan_hf.weights.rounding import SCALES, to_4_bits

from ..helpers import assert_close, normal

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@given(st.integers(1, 9), st.integers(1, 150), DTYPES, st.sampled_from([1e-3, 1, 100]))
def test_row_operations(rows, width, dtype, scale):
    x, y = normal(1, rows, width) * scale, normal(rows, width)[None]
    weight, tape = normal(width, dtype=dtype), Tape(rows)
    got = (tape.rms_norm(x, weight, 1e-5), tape.gated_silu(x, y), tape.add(x, y), tape.scale(x, 3))
    tape.run()
    want = (ops.rms_norm(x, weight, 1e-5), ops.gated_silu(x, y), x + y, x * 3)
    torch.testing.assert_close(got, want)


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 40), st.integers(0, 3))
def test_rotate(tokens, heads, half, spare):
    x = normal(1, tokens, heads + spare, 2 * half).transpose(1, 2)[:, spare:]  # as from `W_pack`
    angles, tape = normal(1, 1, tokens, half), Tape(tokens)
    rotated = tape.rotate(x, angles.cos(), angles.sin())
    tape.run()
    assert_close(rotated, ops.rotate(x, angles.cos(), angles.sin()), 1e-6)


@given(st.integers(1, 9), st.integers(1, 5), st.sampled_from([1e-3, 1, 100]))
def test_4_bit_search_finds_the_best_nearby_header(rows, blocks, size):
    x, costs = normal(rows, blocks, 32) * size, normal(blocks * 32).square()
    low, high = x.amin(-1).clamp_max(0), x.amax(-1).clamp_min(0)

    def cost(rounded):
        return ((rounded - x).square() * costs.view(blocks, 32)).sum(-1)

    tried, start = [], torch.searchsorted(SCALES, (high - low) / 15)
    for scale in (SCALES[(start + step).clamp_min(1), None] for step in range(-5, 3)):
        centred = (30.5 - 2 * (high + low)[..., None] / scale).trunc()
        for zero in ((centred + nudge).clamp(0, 63) / 4 for nudge in range(-3, 4)):
            tried.append(cost(((x / scale + zero).round().clamp(0, 15) - zero) * scale))
    found = cost(decode(*to_4_bits(x, low, high, costs), 4).view_as(x))
    torch.testing.assert_close(found, torch.stack(tried).amin(0), rtol=1e-4, atol=0)
