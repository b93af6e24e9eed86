"""The matrix products against their plain twins."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from baichuan_hf.kernels.tape import Tape
from baichuan_hf.kernels.tiled import TiledLinear, tiled_product
from baichuan_hf.model import ops
from baichuan_hf.model.quantized import NF4_VALUES, Blocks
from baichuan_hf.weights.nf4 import Nf4Matrix
from baichuan_hf.weights.rounding import ROWS_AT_ONCE, Rounder

from ..helpers import assert_close, normal

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
ROWS = st.integers(1, 20) | st.just(131)
WIDTHS = st.integers(1, 150) | st.sampled_from([64, 128, 4160])


def product(x, weight, processor, **options):
    tape = Tape(len(x), processor)
    out = (tape.quantized_linear if isinstance(weight, Blocks) else tape.linear)(
        x, weight, **options
    )
    tape.run()
    return out


def quantized(matrix, bits):
    return Blocks(Rounder(lambda _: matrix, None)("matrix", bits), tuple(matrix.shape))


def whole_bytes(x):
    """Inputs that rounding to 8 bits leaves as they are."""
    parts = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32)).double()
    step = parts.abs().amax(-1, keepdim=True) / 127
    return ((parts / step).round() * step).flatten(1)[:, : x.shape[1]].float()


@given(ROWS, st.integers(1, 130), WIDTHS, DTYPES, st.booleans())
def test_linear(processor, rows, outputs, width, dtype, normalize):
    # Where there is a bfloat16 instruction, it rounds the inputs too.
    x, weight = (
        normal(rows, width).bfloat16().float(),
        (normal(outputs, width) / width**0.5).to(dtype),
    )
    weight[0] = 0
    want = (ops.normalized_linear if normalize else F.linear)(x.double(), weight.double())
    assert_close(product(x, weight, processor, normalize=normalize), want)


@given(ROWS, st.integers(1, 130), WIDTHS, st.sampled_from([4, 8]))
def test_quantized_linear(processor, rows, outputs, width, bits):
    weight, x = quantized(normal(outputs, width) / width**0.5, bits), normal(rows, width)
    x[0] = x[0].sign()  # the largest sums that the integers must hold
    x = whole_bytes(x)
    assert_close(product(x, weight, processor), x.double() @ weight().double().T)
    assert_close(weight() * width**0.5, normal(outputs, width), 0.6 if bits == 4 else 0.02)


@given(ROWS, st.integers(1, 50), st.integers(1, 4))
@example(rows=1, outputs=2 * ROWS_AT_ONCE + 3, blocks=1)  # several pieces, the last one short
def test_nf4_linear(processor, rows, outputs, blocks):
    shape, count = torch.Size((outputs, 64 * blocks)), outputs * blocks
    packed = (normal(32 * count) * 999).long().byte()
    scales, table = normal(count).abs(), torch.tensor(NF4_VALUES)
    matrix = Nf4Matrix(lambda: packed, scales, None, shape, 64, table)
    weight, x = Blocks(matrix.blocks(), tuple(shape)), whole_bytes(normal(rows, shape[1]))
    assert weight().equal(matrix.decoded(torch.float32))
    # The kernel's table holds the 16 values as bytes, each within half a step of 1/127.
    bound = x.abs() @ matrix.scales.view(outputs, blocks).repeat_interleave(64, 1).T / 254
    error = product(x, weight, processor) - x @ weight().T
    assert (error.abs() <= bound + 1e-4).all()
    assert error.norm() < 0.006 * x.norm() * weight().norm() / shape[1] ** 0.5 * (1 + 3 / rows)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_linear_at_the_extremes(processor, bits):
    weight = quantized(torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 64), bits)
    x = torch.tensor([[1.0], [-1.0], [0.0], [1.0]]).repeat(1, 64)
    x[3, 5] = torch.nan
    torch.testing.assert_close(product(x, weight, processor), x @ weight().T, equal_nan=True)


@given(st.integers(2, 70), st.integers(1, 70), WIDTHS, DTYPES | st.sampled_from([4, 8]), st.data())
def test_a_row_has_the_same_bits_among_any_others(processor, rows, outputs, width, kind, data):
    weight, x = normal(outputs, width), normal(rows, width)
    weight = quantized(weight, kind) if kind in (4, 8) else weight.to(kind)
    some = slice(start := data.draw(st.integers(0, rows - 1)), start + data.draw(st.integers(1, 9)))
    assert product(x[some], weight, processor).equal(product(x, weight, processor)[some])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_exactly(processor, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    read = product(torch.ones(1, 1), values[:, None], processor)[0]
    if dtype == torch.bfloat16 and processor.has_bfloat16_dot and not processor.is_emulated:
        values = values.masked_fill(values.abs() < 2**-126, 0)  # the instruction has no subnormals
    torch.testing.assert_close(read, values.float(), atol=0, rtol=0, equal_nan=True)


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
