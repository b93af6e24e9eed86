"""Kernels that work on one row at a time. A task is a row."""

from llvmlite import ir

from .compiler import Kinds, Pointer, at, instruction
from .vectors import F32, LANES, Emitter, vector_loop


@instruction()
def copy(b: ir.IRBuilder, kinds: Kinds, out: ir.Value, x: ir.Value, count: ir.Value) -> None:
    """Copies `count` floats, converting their type."""
    for e, i in vector_loop(b, count):
        e.store(e.address(out, i), e.load(e.address(x, i), kinds[1].dtype), kinds[0].dtype)


def pick(row: int, _: int, out: Pointer, x: Pointer, picked: Pointer, width: int) -> None:
    copy(at(out, row * width), at(x, picked[row] * width), width)


@instruction()
def normalize_row(b: ir.IRBuilder, kinds: Kinds, *args: ir.Value) -> None:
    out, x, weight, eps, width = args
    one, total = Emitter(b, 1), [Emitter(b, LANES).accumulator()]
    for e, i in vector_loop(b, width, [total]):
        value = e.read(e.address(x, i), F32)
        e.accumulate(total[0], value, value)
    mean = b.fdiv(b.load(total[0]), one.splat(b.sitofp(width, F32)))
    scale = b.fdiv(one.constant(F32, 1), one.sqrt(b.fadd(mean, one.read(eps, F32))))
    for e, i in vector_loop(b, width):
        unit = b.fmul(e.read(e.address(x, i), F32), e.pick(scale, [0] * e.lanes))
        e.write(e.address(out, i), b.fmul(unit, e.load(e.address(weight, i), kinds[2].dtype)))


def rms_norm(
    row: int, _: int, out: Pointer, x: Pointer, weight: Pointer, eps: Pointer, width: int
) -> None:
    normalize_row(at(out, row * width), at(x, row * width), weight, eps, width)


def add(row: int, _: int, out: Pointer, a: Pointer, b: Pointer, width: int) -> None:
    out, a, b = at(out, row * width), at(a, row * width), at(b, row * width)
    for i in range(width):
        out[i] = a[i] + b[i]


def scale(row: int, _: int, out: Pointer, x: Pointer, factor: Pointer, width: int) -> None:
    out, x, number = at(out, row * width), at(x, row * width), factor[0]
    for i in range(width):
        out[i] = x[i] * number


@instruction()
def gate_row(b: ir.IRBuilder, kinds: Kinds, *args: ir.Value) -> None:
    (out, gates, ups, width), dtype = args, kinds[0].dtype
    for e, i in vector_loop(b, width):
        gate, up = e.load(e.address(gates, i), dtype), e.load(e.address(ups, i), dtype)
        silu = b.fdiv(gate, b.fadd(e.constant(F32, 1), e.exp(b.fneg(gate))))
        e.store(e.address(out, i), b.fmul(silu, up), dtype)


def gated_silu(row: int, _: int, out: Pointer, gate: Pointer, up: Pointer, width: int) -> None:
    gate_row(at(out, row * width), at(gate, row * width), at(up, row * width), width)


@instruction()
def rotate_head(b: ir.IRBuilder, _: Kinds, *args: ir.Value) -> None:
    out, x, cosines, sines, half = args
    for e, i in vector_loop(b, half):
        first, cos, sin = (e.read(e.address(pointer, i), F32) for pointer in (x, cosines, sines))
        second = e.read(e.address(x, b.add(half, i)), F32)
        e.write(e.address(out, i), b.fsub(b.fmul(first, cos), b.fmul(second, sin)))
        e.write(e.address(out, b.add(half, i)), b.fadd(b.fmul(second, cos), b.fmul(first, sin)))


def rotate(
    row: int,
    _: int,
    out: Pointer,
    x: Pointer,
    stride: int,
    cos: Pointer,
    sin: Pointer,
    heads: int,
    half: int,
) -> None:
    for head in range(heads):
        target = at(out, (row * heads + head) * 2 * half)
        source = at(x, row * stride + head * 2 * half)
        rotate_head(target, source, at(cos, row * half), at(sin, row * half), half)
