"""The intrinsics of `Lanes`: a vector of bytes, for kernels that only the CPU runs.

LLVM chooses the instructions of SSE, AVX or NEON for all of them but `translate`.
"""

import functools

from llvmlite import ir

from gputok.runtime import language
from gputok.runtime.language import LANES
from gputok.runtime.values import BOOL, BYTE, INT, WORD, Call, convert, lowers

VECTOR = ir.VectorType(BYTE, LANES)
_ROW = 16  # Entries that one shuffle can choose from, and the lanes of a NEON register.


def _vector(call: Call, value: ir.Value) -> ir.Value:
    return call.splat(value, LANES)


def _is_set(call: Call, value: ir.Value) -> ir.Value:
    return call.builder.icmp_unsigned("!=", value, VECTOR(None))


@lowers(language.load_lanes)
def _load_lanes(call: Call) -> ir.Value:
    return call.builder.load(call.address(VECTOR), align=1)


@lowers(language.store_lanes)
def _store_lanes(call: Call) -> None:
    call.builder.store(_vector(call, call.arguments[2]), call.address(VECTOR), align=1)


@lowers(language.pick)
def _pick(call: Call) -> ir.Value:
    condition, *choices = (_vector(call, value) for value in call.arguments)
    return call.builder.select(_is_set(call, condition), *choices)


@lowers(language.set_lanes)
def _set_lanes(call: Call) -> ir.Value:
    builder = call.builder
    return builder.zext(builder.bitcast(_is_set(call, call.arguments[0]), ir.IntType(LANES)), WORD)


@lowers(language.lanes_of)
def _lanes_of(call: Call) -> ir.Value:
    bits = call.builder.trunc(call.arguments[0], ir.IntType(LANES))
    return call.builder.sext(call.builder.bitcast(bits, ir.VectorType(BOOL, LANES)), VECTOR)


def _every_other(first: int, call: Call) -> ir.Value:
    return call.builder.shuffle_vector(
        *call.arguments, ir.VectorType(INT, LANES)([*range(first, 2 * LANES, 2)])
    )


lowers(language.even_lanes)(functools.partial(_every_other, 0))
lowers(language.odd_lanes)(functools.partial(_every_other, 1))


@lowers(language.store_widened)
def _store_widened(call: Call) -> None:
    builder, ints = call.builder, ir.VectorType(INT, 8)
    widened = builder.zext(builder.bitcast(call.arguments[2], ir.VectorType(BYTE, 8)), ints)
    builder.store(
        builder.add(widened, convert(builder, call.arguments[3], ints)), call.address(ints), align=4
    )


@lowers(language.translate)
def _translate(call: Call) -> ir.Value:
    if call.processor.is_arm:
        return _by_table_lookups(call, call.arguments[1])
    return (_by_shuffles if call.processor.has("avx2") else _by_loads)(call, call.arguments[1])


def _by_table_lookups(call: Call, text: ir.Value) -> ir.Value:
    """NEON chooses from four rows at once. Beyond them, `tbl` gives 0 and `tbx` keeps the lane."""
    builder, register, halves = call.builder, ir.VectorType(BYTE, _ROW), []
    rows = [builder.load(call.address(register, WORD(first)), align=1) for first in range(0, 0x80, _ROW)]
    for first in range(0, LANES, _ROW):
        index = builder.shuffle_vector(text, text, ir.VectorType(INT, _ROW)([*range(first, first + _ROW)]))
        low = call.llvm("llvm.aarch64.neon.tbl4.v16i8", register, *rows[:4], index)
        beyond = builder.sub(index, register(4 * _ROW))
        halves.append(call.llvm("llvm.aarch64.neon.tbx4.v16i8", register, low, *rows[4:], beyond))
    return builder.shuffle_vector(*halves, ir.VectorType(INT, LANES)([*range(LANES)]))


def _by_shuffles(call: Call, text: ir.Value) -> ir.Value:
    """One for each row of the table. An index with its top bit set gives 0."""
    builder, result = call.builder, VECTOR(None)
    twice = ir.VectorType(INT, LANES)([lane % _ROW for lane in range(LANES)])
    for first in range(0, 0x80, _ROW):
        row = builder.load(call.address(ir.VectorType(BYTE, _ROW), WORD(first)), align=1)
        within = builder.xor(text, VECTOR(first))
        index = call.llvm(f"llvm.uadd.sat.v{LANES}i8", VECTOR, within, VECTOR(0x80 - _ROW))
        found = call.llvm("llvm.x86.avx2.pshuf.b", VECTOR, builder.shuffle_vector(row, row, twice), index)
        result = builder.or_(result, found)
    return result


def _by_loads(call: Call, text: ir.Value) -> ir.Value:
    builder, result = call.builder, VECTOR(None)
    indices = builder.and_(text, VECTOR(0x7F))
    for lane in range(LANES):
        index = builder.zext(builder.extract_element(indices, INT(lane)), WORD)
        result = builder.insert_element(result, builder.load(call.address(BYTE, index)), INT(lane))
    return builder.select(builder.icmp_signed("<", text, VECTOR(None)), VECTOR(None), result)
