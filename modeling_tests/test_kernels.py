"""Each kernel against its plain twin."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from baichuan_hf import ops
from baichuan_hf.attention import Scope, eager_attention
from baichuan_hf.blocks import QuantizedMatrix, decode
from baichuan_hf.products import TiledLinear, tiled_product
from baichuan_hf.rounding import SCALES, Rounder, to_4_bits
from baichuan_hf.tape import Tape

from .helpers import ROOT, assert_close, run_python

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
WIDTHS = st.integers(1, 150)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def ran(tape, result):
    tape.run()
    return result


def packed_heads(batch, heads, tokens, head_dim, spare):
    """A view with the strides that splitting `W_pack`'s output gives."""
    return normal(batch, tokens, heads + spare, head_dim).transpose(1, 2)[:, spare:]


@given(st.integers(1, 20) | st.just(131), st.integers(1, 130), WIDTHS, DTYPES, st.booleans())
def test_linear(rows, outputs, width, dtype, normalize):
    x, weight, tape = normal(rows, width), normal(outputs, width, dtype=dtype), Tape()
    weight[0] = 0
    twin = ops.normalized_linear if normalize else F.linear
    assert_close(ran(tape, tape.linear(x, weight, normalize)), twin(x.double(), weight.double()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_written_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    tape = Tape()
    read = ran(tape, tape.linear(torch.ones(1, 1), values[:, None]))[0]
    torch.testing.assert_close(read, values.float(), atol=0, rtol=0, equal_nan=True)

    halfway = (values.float() + values.roll(1).float()) / 2
    floats = torch.cat((values.float(), halfway, halfway * 1.0001, torch.tensor([1e30])))
    buffer, tape = torch.empty(1, 1, 1, len(floats), dtype=dtype), Tape()
    ran(tape, tape.append(buffer, floats.view(buffer.shape), 0))
    torch.testing.assert_close(buffer.flatten(), floats.to(dtype), atol=0, rtol=0, equal_nan=True)


@given(st.integers(1, 9), WIDTHS, DTYPES, st.sampled_from([1e-3, 1, 100]))
def test_row_operations(rows, width, dtype, scale):
    x, y, weight = (
        normal(1, rows, width) * scale,
        normal(rows, width)[None],
        normal(width, dtype=dtype),
    )
    tape = Tape(1, rows)
    got = ran(tape, (tape.rms_norm(x, weight, 1e-5), tape.gated_silu(x, y), tape.add(x, y)))
    torch.testing.assert_close(got, (ops.rms_norm(x, weight, 1e-5), ops.gated_silu(x, y), x + y))


STEPS = st.tuples(st.just(1), st.integers(1, 9)) | st.tuples(st.integers(1, 5), st.just(1))


@given(STEPS, st.integers(1, 5), st.integers(1, 40), st.integers(0, 3), st.integers(0, 9), DTYPES)
def test_rotate_and_append(step, heads, half, spare, offset, dtype):
    (batch, tokens), tape = step, Tape(*step, offset)
    x, angles = packed_heads(batch, heads, tokens, 2 * half, spare), normal(batch, 1, tokens, half)
    got, want = (
        torch.zeros(batch, heads, offset + tokens + spare, 2 * half, dtype=dtype) for _ in "ab"
    )
    tape.append(got, x, offset)
    rotated = ran(tape, tape.rotate(x, angles.cos(), angles.sin()))
    ops.append(want, x, offset)
    assert got.equal(want)
    assert_close(rotated, ops.rotate(x, angles.cos(), angles.sin()), 1e-6)


@given(
    st.tuples(*[st.integers(1, 3)] * 3),
    st.integers(1, 16),
    st.integers(0, 90),
    WIDTHS,
    DTYPES,
    st.data(),
)
def test_attention(counts, tokens, offset, head_dim, dtype, data):
    (batch, kv_heads, group), length = counts, offset + tokens
    query = packed_heads(batch, kv_heads * group, tokens, head_dim, spare=2)
    key, value = normal(2, batch, kv_heads, length + 5, head_dim, dtype=dtype)[..., :length, :]
    is_token = data.draw(st.sampled_from([None, normal(batch, length) > -0.5]))
    slopes = data.draw(st.sampled_from([None, normal(kv_heads * group).abs()]))
    scope, tape = Scope(offset, is_token, slopes=slopes), Tape(batch, tokens, offset)
    want, _ = eager_attention(query, key.float(), value.float(), scope)
    assert_close(ran(tape, tape.attention(query, key, value, scope)), want, 2e-5)


@given(st.integers(1, 20) | st.just(131), st.integers(1, 130), WIDTHS, st.sampled_from([4, 8]))
def test_quantized_linear(rows, outputs, width, bits):
    blocks = Rounder(lambda _: normal(outputs, width), None)("matrix", bits)
    weight, x, tape = (
        QuantizedMatrix(blocks, (outputs, width), torch.float32),
        normal(rows, width),
        Tape(),
    )
    x[0] = x[0].sign()  # the largest sums that the integers must hold
    parts = F.pad(x, (0, -width % 32)).unflatten(1, (-1, 32)).double()
    step = parts.abs().amax(-1, keepdim=True) / {4: 127, 8: 32767}[bits]
    codes = (parts / step).round()
    x = (codes * step).flatten(1)[:, :width].float()  # inputs that rounding leaves whole
    assert_close(ran(tape, tape.linear(x, weight)), x.double() @ weight[:].double().T)
    assert_close(weight[:], normal(outputs, width), 0.6 if bits == 4 else 0.02)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_linear_at_the_extremes(bits):
    matrix = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 64)
    weight = QuantizedMatrix(
        Rounder(lambda _: matrix, None)("matrix", bits), (3, 64), torch.float32
    )
    x, tape = torch.tensor([[1.0], [-1.0], [0.0], [1.0]]).repeat(1, 64), Tape()
    x[3, 5] = torch.nan
    torch.testing.assert_close(ran(tape, tape.linear(x, weight)), x @ weight[:].T, equal_nan=True)


@given(st.integers(1, 9), st.integers(1, 9000), st.integers(1, 40))
def test_tiled_linear_and_its_gradients(rows, outputs, width):
    inputs = [normal(2, rows, width).bfloat16(), normal(outputs, width).bfloat16()]
    results = []
    for linear, dtype in (
        (lambda *x: TiledLinear.apply(*x, tiled_product), torch.bfloat16),
        (F.linear, torch.double),
    ):
        x, weight = (t.to(dtype).detach().requires_grad_() for t in inputs)
        out = linear(x, weight)
        out.backward(normal(*out.shape).bfloat16().to(dtype))
        results.append([t.bfloat16() for t in (out, x.grad, weight.grad)])
    for got, want in zip(*results, strict=True):
        assert_close(got, want, want.abs().max().item() / 64)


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
    found = cost(decode(*to_4_bits(x, low, high, costs)).view_as(x))
    torch.testing.assert_close(found, torch.stack(tried).amin(0), rtol=1e-4, atol=0)


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="this is that run")
def test_kernels_compiled_for_a_generic_processor():
    run_python(
        "-m", "pytest", "-q", __file__, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, cwd=ROOT
    )
