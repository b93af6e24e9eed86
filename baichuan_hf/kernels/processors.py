"""What differs between processors: the vectors' width, and the instructions for dot products."""

import dataclasses
import functools

from llvmlite import ir

from .vectors import F32, FEATURES, I8, I16, I32, IS_ARM, LANES, Emitter


@dataclasses.dataclass(frozen=True, eq=False)
class Processor:
    """With `is_emulated`, plain LLVM stands in for each instruction, so any machine can test it."""

    lanes: int
    """The float32 numbers in a register."""
    registers: int
    byte_dot: str
    """The instruction that multiplies bytes: vpdpbusd (VNNI), pmaddubsw (AVX2) or sdot."""
    has_bfloat16_dot: bool = False
    is_emulated: bool = False

    def bfloat16_dot(self, e: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        """Adds to each lane of `total` the products of the two bfloat16 numbers in that lane."""
        if not self.is_emulated:
            # The side effect keeps LLVM from reordering these, which would spill registers.
            return assembly(e, "vdpbf16ps $3, $2, $0", "v", total, a, b, has_side_effect=True)
        for shift in (0, 16):
            halves = (e.b.shl(x, e.constant(I32, shift)) for x in (a, b))
            left, right = (e.b.and_(x, e.constant(I32, -1 << 16)) for x in halves)
            left, right = (e.b.bitcast(x, e.vector(F32)) for x in (left, right))
            total = e.multiply_add(left, right, total)
        return total

    @property
    def takes_signed_codes(self) -> bool:
        return self.byte_dot != "vpdpbusd"

    def bytes_dot(
        self, e: Emitter, codes: list[ir.Value], inputs: list[ir.Value], are_small: bool
    ) -> ir.Value:
        """Each lane's sum of products over its four bytes in all of the vectors.

        Inputs are signed. Codes are below 16 if `are_small`, and otherwise as `takes_signed_codes`.
        """
        b, total = e.b, e.constant(I32, 0)
        if self.byte_dot == "pmaddubsw" and not self.is_emulated:
            return bytes_dot_avx2(e, codes, inputs, are_small)
        for code, x in zip(codes, inputs, strict=True):
            if self.is_emulated:
                octets = Emitter(b, 4 * e.lanes)
                widen = b.sext if self.takes_signed_codes else b.zext
                left = widen(b.bitcast(code, octets.vector(I8)), octets.vector(I32))
                products = b.mul(left, b.sext(b.bitcast(x, octets.vector(I8)), left.type))
                for byte in range(4):
                    total = b.add(total, e.pick(products, range(byte, octets.lanes, 4)))
            elif self.byte_dot == "sdot":  # a register has four lanes
                parts = [[e.pick(v, range(i, i + 4)) for v in (total, code, x)] for i in (0, 4)]
                total = e.join([assembly(e, "sdot $0.4s, $2.16b, $3.16b", "w", *p) for p in parts])
            elif "avx512vnni" in FEATURES:
                total = assembly(e, "vpdpbusd $3, $2, $0", "v", total, code, x)
            else:
                total = assembly(e, "{vex} vpdpbusd $3, $2, $0", "x", total, code, x)
        return total

    def look_up(self, e: Emitter, table: list[int], indices: ir.Value) -> ir.Value:
        """Replaces each byte of the words, all below 16, with that entry of the table."""
        b, octets = e.b, Emitter(e.b, 4 * e.lanes)
        places = b.bitcast(indices, octets.vector(I8))
        if self.is_emulated:
            found = octets.constant(I8, table[0])
            for index, value in enumerate(table):
                is_here = b.icmp_signed("==", places, octets.constant(I8, index))
                found = b.select(is_here, octets.constant(I8, value), found)
        elif IS_ARM:
            entries = ir.VectorType(I8, 16)(table)
            parts = [e.pick(places, range(i, i + 16)) for i in (0, 16)]
            name = "llvm.aarch64.neon.tbl1.v16i8"
            found = e.join([e.call(name, entries.type, entries, part) for part in parts])
        else:
            name = "avx512.pshuf.b.512" if e.lanes == 16 else "avx2.pshuf.b"
            entries = places.type(table * (e.lanes // 4))
            found = e.call(f"llvm.x86.{name}", places.type, entries, places)
        return b.bitcast(found, indices.type)


def assembly(
    e: Emitter, text: str, register: str, *operands: ir.Value, has_side_effect: bool = False
) -> ir.Value:
    """An instruction that adds to its first operand. LLVM's own names for these keep changing."""
    signature = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
    return e.b.asm(
        signature, text, f"={register},0,{register},{register}", operands, has_side_effect
    )


def bytes_dot_avx2(
    e: Emitter, codes: list[ir.Value], inputs: list[ir.Value], are_small: bool
) -> ir.Value:
    """AVX2 multiplies unsigned by signed bytes, into 16-bit sums of two."""
    b, halves, octets = e.b, Emitter(e.b, 2 * e.lanes), Emitter(e.b, 4 * e.lanes)
    bits = 32 * e.lanes
    pairs = []
    for words in zip(codes, inputs, strict=True):
        code, x = (b.bitcast(word, octets.vector(I8)) for word in words)
        if not are_small:  # moves the code's sign to the input
            x = (
                b.select(b.icmp_signed("<", code, octets.constant(I8, 0)), b.neg(x), x)
                if bits > 256
                else e.call("llvm.x86.avx2.psign.b", x.type, x, code)
            )
            code = e.call(f"llvm.abs.v{octets.lanes}i8", code.type, code, ir.IntType(1)(0))
        name = "avx512.pmaddubs.w.512" if bits > 256 else "avx2.pmadd.ub.sw"
        pairs.append(e.call(f"llvm.x86.{name}", halves.vector(I16), code, x))
    if are_small:  # the sums of a whole block fit 16 bits
        pairs = [functools.reduce(b.add, pairs)]
    name = "avx512.pmaddw.d.512" if bits > 256 else "avx2.pmadd.wd"
    ones = halves.constant(I16, 1)
    return functools.reduce(
        b.add, (e.call(f"llvm.x86.{name}", e.vector(I32), x, ones) for x in pairs)
    )


def this_processor() -> Processor:
    registers = 32 if IS_ARM or LANES == 16 else 16
    if LANES == 4:
        return Processor(LANES, registers, "sdot", is_emulated="dotprod" not in FEATURES)
    has_vnni = "avx512vnni" in FEATURES or (LANES == 8 and "avxvnni" in FEATURES)
    # Intel's processors with AMX run vdpbf16ps at half the rate of float32.
    has_bfloat16 = LANES == 16 and "avx512bf16" in FEATURES and "amx-bf16" not in FEATURES
    return Processor(LANES, registers, "vpdpbusd" if has_vnni else "pmaddubsw", has_bfloat16)


HOST = this_processor()
