"""LLVM instructions on vectors of any length, which the compiler fits to the processor."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from llvmlite import binding, ir
from numba import types

from ..internals.numba_api import cgutils, cpu_features

binding.initialize_native_asmparser()
FEATURES = cpu_features()
IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
IS_X86 = binding.get_process_triple().startswith("x86_64")
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
CACHE_LINE = 64
# How far ahead of a stream from memory to prefetch, as measured on Zen 5 and on Zen 3.
LEAD_BYTES = 2304 if LANES == 16 else 1024
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
EXP_FLOOR = -60

BFLOAT16, FLOAT16 = types.uint16, types.int16
F32, I8, I16, I32, I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (8, 16, 32, 64))
Number: TypeAlias = ir.Value | int


def as_value(number: Number) -> ir.Value:
    return I64(number) if isinstance(number, int) else number


class Emitter:
    """Writes instructions on vectors of `lanes` elements."""

    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self.b, self.lanes = builder, lanes

    def vector(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def constant(self, element: ir.Type, value: float) -> ir.Value:
        return self.vector(element)([value] * self.lanes)

    def call(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), args)

    def address(self, pointer: ir.Value, index: Number, stride: Number = 1) -> ir.Value:
        return self.b.gep(pointer, [self.b.mul(as_value(index), as_value(stride))])

    def smaller(self, a: Number, b: Number) -> ir.Value:
        return self.call("llvm.smin.i64", I64, as_value(a), as_value(b))

    def broadcast(self, pointer: ir.Value, element: ir.Type) -> ir.Value:
        return self.splat(self.b.load(self.b.bitcast(pointer, element.as_pointer()), align=1))

    def join(self, parts: Sequence[ir.Value]) -> ir.Value:
        """One long vector from equal ones, whose number is a power of two."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return self.pick(low, range(2 * low.type.count), high)

    def read(self, pointer: ir.Value, element: ir.Type) -> ir.Value:
        return self.b.load(self.b.bitcast(pointer, self.vector(element).as_pointer()), align=1)

    def write(self, pointer: ir.Value, value: ir.Value) -> None:
        self.b.store(value, self.b.bitcast(pointer, value.type.as_pointer()), align=1)

    def pick(
        self, value: ir.Value, lanes: Sequence[int], other: ir.Value | None = None
    ) -> ir.Value:
        return self.b.shuffle_vector(
            value, other or value, ir.VectorType(I32, len(lanes))([*lanes])
        )

    def splat(self, scalar: ir.Value) -> ir.Value:
        first = self.b.insert_element(self.vector(scalar.type)(None), scalar, I32(0))
        return self.pick(first, [0] * self.lanes)

    def multiply_add(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", total.type, a, b, total)

    def sqrt(self, x: ir.Value) -> ir.Value:
        return self.call(f"llvm.sqrt.v{self.lanes}f32", x.type, x)

    def exp(self, x: ir.Value) -> ir.Value:
        """2^n times a polynomial of the remainder. Zero below EXP_FLOOR, as subnormals are slow."""
        b, number = self.b, functools.partial(self.constant, F32)
        x = b.select(b.fcmp_ordered(">", x, number(88)), number(88), x)
        rounder = number(ROUNDER)
        shifted = self.multiply_add(x, number(math.log2(math.e)), rounder)
        n, rest = b.fsub(shifted, rounder), x
        for part in (0.693359375, math.log(2) - 0.693359375):
            rest = self.multiply_add(n, number(-part), rest)
        series = number(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = self.multiply_add(series, rest, number(1 / math.factorial(power)))
        exponent = b.add(b.bitcast(shifted, self.vector(I32)), self.constant(I32, 127))
        result = b.fmul(series, b.bitcast(b.shl(exponent, self.constant(I32, 23)), x.type))
        return b.select(b.fcmp_ordered("<", x, number(EXP_FLOOR)), number(0), result)

    def accumulator(self, start: ir.Value | None = None) -> ir.Value:
        return cgutils.alloca_once_value(self.b, start or self.constant(F32, 0))

    def accumulate(self, slot: ir.Value, a: ir.Value, b: ir.Value) -> None:
        self.b.store(self.multiply_add(a, b, self.b.load(slot)), slot)

    def larger(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.b.select(self.b.fcmp_ordered(">", a, b), a, b)

    def fold(self, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
        """Combines the lanes into one, in a fixed order."""
        while (half := value.type.count // 2) > 0:
            low, high = list(range(half)), list(range(half, 2 * half))
            value = combine(self.pick(value, low), self.pick(value, high))
        return value

    @contextmanager
    def loop(self, start: Number, stop: Number, step: int = 1) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.b, *map(as_value, (start, stop, step))) as (index, _):
            yield index

    def prefetch(self, pointer: ir.Value) -> None:
        line = self.b.bitcast(pointer, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))

    def read_first(self, pointer: ir.Value, element: ir.Type, count: ir.Value | None) -> ir.Value:
        """Reads no more than `count` lanes, if that is given. The others are zero."""
        if count is None:
            return self.read(pointer, element)
        kind, lanes = self.vector(element), self.vector(I32)(list(range(self.lanes)))
        mask = self.b.icmp_signed("<", lanes, self.splat(self.b.trunc(count, I32)))
        name = f"llvm.masked.load.v{self.lanes}{element.intrinsic_name}.p0"
        start = self.b.bitcast(pointer, kind.as_pointer())
        return self.call(name, kind, start, I32(1), mask, kind(None))

    def write_first(self, pointer: ir.Value, value: ir.Value, count: ir.Value) -> None:
        """Writes no more than `count` lanes."""
        with self.b.if_else(self.b.icmp_signed(">=", count, I64(self.lanes))) as (whole, part):
            with whole:
                self.write(pointer, value)
            with part, self.loop(0, count) as lane:
                self.b.store(self.b.extract_element(value, lane), self.address(pointer, lane))

    def load(self, pointer: ir.Value, dtype: types.Type, count: ir.Value | None = None) -> ir.Value:
        """Reads elements of any float type as float32."""
        if dtype == types.float32:
            return self.read_first(pointer, F32, count)
        return self.widen(self.read_first(pointer, I16, count), dtype)

    def widen(self, halves: ir.Value, dtype: types.Type) -> ir.Value:
        b, floats = self.b, self.vector(F32)
        if dtype == FLOAT16 and (IS_ARM or "f16c" in FEATURES):
            return b.fpext(b.bitcast(halves, self.vector(ir.HalfType())), floats)
        if dtype == BFLOAT16 and self.lanes == LANES == 8:
            return self.spread(halves)
        bits = b.shl(b.zext(halves, self.vector(I32)), self.constant(I32, 16))
        if dtype == BFLOAT16:
            return b.bitcast(bits, floats)
        # float16 by hand: move exponent and mantissa into place, then correct the exponent's bias.
        moved = b.and_(b.ashr(bits, self.constant(I32, 3)), self.constant(I32, 0x8FFFE000))
        finite = b.fmul(b.bitcast(moved, floats), self.constant(F32, 2.0**112))
        top = self.constant(I32, 0x0F800000)
        special = b.bitcast(b.or_(moved, self.constant(I32, 0x7F800000)), floats)
        return b.select(b.icmp_signed("==", b.and_(moved, top), top), special, finite)

    def spread(self, halves: ir.Value) -> ir.Value:
        """Moves 8 halves to the tops of words with one AVX2 shuffle, sparing the multipliers.

        It is assembly because LLVM would widen and shift, or give the pattern a register.
        """
        b, octets = self.b, ir.VectorType(I8, 32)
        order = octets([i for half in range(0, 16, 2) for i in (-1, -1, half, half + 1)])
        pattern = b.module.globals.get("spread") or cgutils.global_constant(b, "spread", order)
        twice = self.pick(halves, [*range(8)] * 2)
        signature = ir.FunctionType(self.vector(F32), [twice.type, pattern.type])
        return b.asm(signature, "vpshufb ($2), $1, $0", "=x,x,r", [twice, pattern], False)

    def store(self, pointer: ir.Value, value: ir.Value, dtype: types.Type) -> None:
        """Writes float32 elements as any float type, rounding to the nearest even."""
        b, words = self.b, self.vector(I32)
        if dtype == types.float32:
            return self.write(pointer, value)
        if dtype == FLOAT16 and (IS_ARM or "f16c" in FEATURES):
            return self.write(pointer, b.fptrunc(value, self.vector(ir.HalfType())))
        dropped, rebias, infinity = (16, 0, 0x7F80) if dtype == BFLOAT16 else (13, 112, 0x7C00)
        bits = b.bitcast(value, words)
        sign = b.and_(b.lshr(bits, self.constant(I32, 16)), self.constant(I32, 0x8000))
        absolute = b.and_(bits, self.constant(I32, 0x7FFFFFFF))
        odd = b.and_(b.lshr(absolute, self.constant(I32, dropped)), self.constant(I32, 1))
        nudge = self.constant(I32, (1 << dropped - 1) - 1 - (rebias << 23))
        size = b.lshr(b.add(b.add(absolute, odd), nudge), self.constant(I32, dropped))
        if dtype == FLOAT16:  # adding one half leaves a subnormal's digits in the low bits
            small, half = b.bitcast(absolute, value.type), self.constant(F32, 0.5)
            digits = b.sub(b.bitcast(b.fadd(small, half), words), b.bitcast(half, words))
            size = b.select(b.fcmp_ordered("<", small, self.constant(F32, 2.0**-14)), digits, size)
        size = self.call(f"llvm.umin.v{self.lanes}i32", words, size, self.constant(I32, infinity))
        size = b.select(b.fcmp_unordered("uno", value, value), self.constant(I32, 0x7FFF), size)
        return self.write(pointer, b.trunc(b.or_(size, sign), self.vector(I16)))


def vector_loop(
    b: ir.IRBuilder,
    count: ir.Value,
    sums: Sequence[list[ir.Value]] = (),
    width: int = LANES,
) -> Iterator[tuple[Emitter, ir.Value]]:
    """Emits the caller's loop body for whole vectors, then again for the elements left over.

    In between, each accumulator in `sums` is replaced by the one-lane sum of its lanes.
    """
    start = I64(0)
    for lanes in (width, 1):
        e, stop = Emitter(b, lanes), b.and_(count, I64(-lanes))
        for slots in sums if lanes == 1 else ():
            slots[:] = [e.accumulator(e.fold(b.load(slot), b.fadd)) for slot in slots]
        with e.loop(start, stop, lanes) as index:
            yield e, index
        start = stop
