"""The product of any number of input rows with a quantized matrix, through integer dot products.

Inputs are rounded to 8 bits in blocks of 32. Each becomes a record: a float32 scale, the block's
sum times -UNSIGNED_ZERO, and 32 signed bytes. Records lie `[block, row]`. Every format unpacks to
byte codes, scales and zero points, so all share one loop. A row's result does not depend on the
other rows.
"""

import dataclasses

from llvmlite import ir

from ..internals.numba_api import cgutils
from ..model.quantized import FORMATS, GROUP, NF4_VALUES, ZERO_MASK, Bits
from .compiler import Kinds, Pointer, at, instruction
from .processors import Processor
from .vectors import CACHE_LINE, F32, FLOAT16, I8, I16, I32, I64, LEAD_BYTES, ROUNDER, Emitter

BLOCK = 32
RECORD_BYTES = 8 + BLOCK
BLOCKS_PER_TASK = 32
STREAMS = 4  # memory is fastest as a few long streams that lie far apart
SWEEP_ROWS = 64
UNSIGNED_ZERO = 128  # what is added to signed codes, where the instruction wants unsigned ones
# NF4's values times this number all lie close to whole numbers that fit a byte.
NF4_MULTIPLIER = 112.03


@dataclasses.dataclass(frozen=True)
class IntegerFormat:
    processor: Processor
    bits: Bits

    @property
    def lanes(self) -> int:
        """The weight rows in a vector: one stored group, or two side by side."""
        return max(GROUP, self.processor.lanes)

    @property
    def has_small_codes(self) -> bool:
        """Without VNNI, 4-bit codes are faster left as they are, with their own zero points."""
        return self.bits == 4 and self.processor.byte_dot == "pmaddubsw"


@instruction()
def round_block(b: ir.IRBuilder, kinds: Kinds, out: ir.Value, x: ir.Value, count: ir.Value) -> None:
    """Writes the record of the `count` inputs at `x`, or of the first 32 if there are more."""
    e, one = Emitter(b, BLOCK), Emitter(b, 1)
    slot = e.accumulator()
    with b.if_else(b.icmp_signed(">=", count, I64(BLOCK))) as (whole, short):
        with whole:
            b.store(e.load(x, kinds[1].dtype), slot)
        with short, e.loop(0, count) as i:
            one.write(
                e.address(b.bitcast(slot, F32.as_pointer()), i),
                one.load(e.address(x, i), kinds[1].dtype),
            )
    value = b.load(slot)
    largest = e.fold(e.call(f"llvm.fabs.v{BLOCK}f32", value.type, value), e.larger)
    scale = b.fdiv(one.larger(largest, one.constant(F32, 1e-30)), one.constant(F32, 127))
    inverse = e.pick(b.fdiv(one.constant(F32, 1), scale), [0] * BLOCK)
    shifted = e.multiply_add(value, inverse, e.constant(F32, ROUNDER))
    one.write(out, scale)
    # A NaN among the inputs reaches the result through their sum.
    total = b.fmul(e.fold(b.fsub(shifted, e.constant(F32, ROUNDER)), b.fadd), scale)
    one.write(e.address(out, 4), b.fmul(total, one.constant(F32, -UNSIGNED_ZERO)))
    e.write(e.address(out, 8), b.trunc(b.bitcast(shifted, e.vector(I32)), e.vector(I8)))


def round_inputs(task: int, _: int, out: Pointer, x: Pointer, rows: int, width: int) -> None:
    start = task * BLOCKS_PER_TASK * BLOCK
    for row in range(rows):
        for column in range(start, min(start + BLOCKS_PER_TASK * BLOCK, width), BLOCK):
            record = at(out, (column // BLOCK * rows + row) * RECORD_BYTES)
            round_block(record, at(x, row * width + column), width - column)


def unpack(
    e: Emitter, format: IntegerFormat, groups: list[ir.Value], block: ir.Value
) -> tuple[list[ir.Value], ir.Value, ir.Value]:
    """A block of the `groups`' rows: 8 vectors of 4 byte codes a row, the scales and the zeros.

    The zero points are in units of UNSIGNED_ZERO.
    """
    b, group, octets = e.b, Emitter(e.b, GROUP), Emitter(e.b, 4 * e.lanes)
    weights, header, entry_bytes = FORMATS[format.bits]
    words, parts = (8 if format.bits == 8 else 4), I64(weights // BLOCK)
    entries = [e.address(start, b.udiv(block, parts), entry_bytes) for start in groups]
    offset = b.add(I64(GROUP * header.itemsize), b.mul(b.urem(block, parts), I64(words * BLOCK)))
    for start in groups:
        here = e.address(start, block, entry_bytes * BLOCK // weights)
        for line in range(0, entry_bytes * BLOCK // weights, CACHE_LINE):
            e.prefetch(e.address(here, LEAD_BYTES + line))

    def read(offset: ir.Value, element: ir.Type) -> ir.Value:
        return e.join([group.read(e.address(entry, offset), element) for entry in entries])

    def add_bytes(x: ir.Value, addend: ir.Value) -> ir.Value:
        return b.bitcast(b.add(*(b.bitcast(v, octets.vector(I8)) for v in (x, addend))), x.type)

    codes = [read(b.add(offset, I64(BLOCK * word)), I32) for word in range(words)]
    zero = 0 if format.processor.takes_signed_codes else UNSIGNED_ZERO
    zeros = e.constant(F32, zero / UNSIGNED_ZERO)
    if format.bits == 8:
        codes = [add_bytes(x, octets.constant(I8, zero)) for x in codes]
        return codes, e.widen(read(I64(0), I16), FLOAT16), zeros

    low = e.constant(I32, 0x0F0F0F0F)
    codes = [b.and_(b.lshr(x, e.constant(I32, shift)), low) for shift in (0, 4) for x in codes]
    if format.bits == "nf4":
        table = [round(value * NF4_MULTIPLIER) + zero for value in NF4_VALUES]
        scales = b.fmul(read(I64(0), F32), e.constant(F32, 1 / NF4_MULTIPLIER))
        return [format.processor.look_up(e, table, x) for x in codes], scales, zeros

    headers = read(I64(0), I16)
    quarters = b.zext(b.and_(headers, e.constant(I16, ZERO_MASK)), e.vector(I32))
    scales = e.widen(b.and_(headers, e.constant(I16, ~ZERO_MASK)), FLOAT16)
    if format.has_small_codes:
        zeros = b.fmul(b.sitofp(quarters, e.vector(F32)), e.constant(F32, 0.25 / UNSIGNED_ZERO))
        return codes, scales, zeros
    # Counted in quarters, a code less its zero point is a whole number that fits a byte.
    lift = b.bitcast(b.sub(e.constant(I32, zero), quarters), octets.vector(I8))
    lift = e.pick(lift, [byte - byte % 4 for byte in range(octets.lanes)])
    codes = [add_bytes(b.shl(x, e.constant(I32, 2)), lift) for x in codes]
    return codes, b.fmul(scales, e.constant(F32, 0.25)), zeros


@instruction()
def multiply_groups(b: ir.IRBuilder, _: Kinds, format: IntegerFormat, *args: ir.Value) -> None:
    """Multiplies `rows` inputs with the stored groups `first + i * gap`, up to `last`."""
    out, outputs, records, all_rows, rows, weight, group_bytes, blocks, first, gap, last = args
    e, group = Emitter(b, format.lanes), Emitter(b, GROUP)
    groups = [e.smaller(b.add(first, b.mul(gap, I64(i))), last) for i in range(STREAMS)]
    starts = [e.address(weight, index, group_bytes) for index in groups]
    sums = cgutils.alloca_once(b, F32, SWEEP_ROWS * STREAMS * GROUP)
    sums.align = CACHE_LINE
    with e.loop(0, rows) as row:
        e.write(e.address(sums, row, STREAMS * GROUP), ir.VectorType(F32, STREAMS * GROUP)(None))

    # The codes are unpacked once and stay in registers, as many as fit, while all rows go by.
    per_vector = e.lanes // GROUP
    together = per_vector * (2 if e.lanes == 16 else 1)
    with e.loop(0, blocks) as block:
        inputs = e.address(records, b.mul(block, all_rows), RECORD_BYTES)
        for base in range(0, STREAMS, together):
            places = range(base, base + together, per_vector)
            unpacked = {i: unpack(e, format, starts[i : i + per_vector], block) for i in places}
            with e.loop(0, rows) as row:
                record = e.address(inputs, row, RECORD_BYTES)
                words = [e.broadcast(e.address(record, 8 + 4 * i), I32) for i in range(8)]
                scale, correction = (e.broadcast(e.address(record, i), F32) for i in (0, 4))
                for i, (codes, scales, zeros) in unpacked.items():
                    dot = format.processor.bytes_dot(e, codes, words, format.has_small_codes)
                    dot = e.multiply_add(
                        b.sitofp(dot, scale.type), scale, b.fmul(zeros, correction)
                    )
                    slot = e.address(e.address(sums, row, STREAMS * GROUP), i * GROUP)
                    e.write(slot, e.multiply_add(scales, dot, e.read(slot, F32)))

    with e.loop(0, rows) as row:
        for i, index in enumerate(groups):
            column = b.mul(index, I64(GROUP))
            value = group.read(e.address(e.address(sums, row, STREAMS * GROUP), i * GROUP), F32)
            target = e.address(e.address(out, row, outputs), column)
            group.write_first(target, value, b.sub(outputs, column))


def integer_product(
    task: int,
    _: int,
    format: IntegerFormat,
    out: Pointer,
    records: Pointer,
    weight: Pointer,
    rows: int,
    outputs: int,
    blocks: int,
    span: int,
    group_bytes: int,
) -> None:
    """A task is `span` of the weight's rows."""
    start, last = task * span // GROUP, (min((task + 1) * span, outputs) - 1) // GROUP
    gap, sweeps = (last - start) // STREAMS + 1, (rows + SWEEP_ROWS - 1) // SWEEP_ROWS
    for sweep in range(sweeps):
        low, high = rows * sweep // sweeps, rows * (sweep + 1) // sweeps
        target, x = at(out, low * outputs), at(records, low * RECORD_BYTES)
        for first in range(start, start + gap):
            multiply_groups(
                format,
                target,
                outputs,
                x,
                rows,
                high - low,
                weight,
                group_bytes,
                blocks,
                first,
                gap,
                last,
            )
