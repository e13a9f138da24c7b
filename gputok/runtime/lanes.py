"""Teaches Numba `Lanes`: a vector of bytes, for kernels that only the CPU runs."""

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from gputok.runtime import host, language
from gputok.runtime.language import LANES
from gputok.runtime.lowering import BYTE, INT, WORD, Call, lowers

VECTOR = ir.VectorType(BYTE, LANES)
_ROW = 16  # Entries that one shuffle can choose from.


class LanesType(types.Type):
    pass


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, VECTOR)


lanes = LanesType("Lanes")


def _vector(call: Call, value: Any) -> Any:
    return value if value.type == VECTOR else call.splat(value, LANES)


def _is_set(call: Call, value: Any) -> Any:
    return call.builder.icmp_unsigned("!=", value, VECTOR(None))


def _operate(name: str, call: Call) -> Any:
    return getattr(call.builder, name)(*(_vector(call, value) for value in call.arguments))


for _name in ("and_", "or_"):
    _lowers = lowers(getattr(operator, _name), lambda left, _: lanes if left == lanes else None, LanesType)
    _lowers(functools.partial(_operate, _name))


@lowers(language.load_lanes, lanes)
def _load_lanes(call: Call) -> Any:
    return call.builder.load(call.address(VECTOR), align=1)


@lowers(language.store_lanes, types.none)
def _store_lanes(call: Call) -> None:
    call.builder.store(_vector(call, call.arguments[2]), call.address(VECTOR), align=1)


@lowers(language.pick, lanes)
def _pick(call: Call) -> Any:
    condition, *choices = (_vector(call, value) for value in call.arguments)
    return call.builder.select(_is_set(call, condition), *choices)


@lowers(language.set_lanes)
def _set_lanes(call: Call) -> Any:
    builder = call.builder
    return builder.zext(builder.bitcast(_is_set(call, call.arguments[0]), ir.IntType(LANES)), WORD)


@lowers(language.translate, lanes)
def _translate(call: Call) -> Any:
    return (_by_shuffles if "+avx2" in host.processor()[1].split(",") else _by_loads)(call, call.arguments[1])


def _by_shuffles(call: Call, text: Any) -> Any:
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


def _by_loads(call: Call, text: Any) -> Any:
    builder, result = call.builder, VECTOR(None)
    indices = builder.and_(text, VECTOR(0x7F))
    for lane in range(LANES):
        index = builder.zext(builder.extract_element(indices, INT(lane)), WORD)
        result = builder.insert_element(result, builder.load(call.address(BYTE, index)), INT(lane))
    return builder.select(builder.icmp_signed("<", text, VECTOR(None)), VECTOR(None), result)
