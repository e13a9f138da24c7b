"""Teaches Numba the kernel language: the pointer type and a body for each intrinsic.

Each body is target-neutral LLVM IR, so that one module serves the CPU and CUDA.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from gputok.runtime import language
from gputok.runtime.signature import FAULTS, SINK

BYTE, INT, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
Access = Literal["plain", "checked", "cuda", "relaxed"]


class Pointer(types.Type):
    """A raw pointer.

    A "checked" one also knows its length, and reports to a meter. A "cuda" one makes only aligned
    accesses, and a "relaxed" one only atomic ones.
    """

    def __init__(self, dtype: Any, access: Access = "plain") -> None:
        self.dtype, self.access, self.checked = dtype, access, access == "checked"
        self.loaded = types.float64 if isinstance(dtype, types.Float) else types.int64
        super().__init__(f"{access.title()}Pointer({dtype})")


@register_model(Pointer)
class PointerModel(models.StructModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        members = [("data", types.CPointer(pointer.dtype))]
        if pointer.checked:
            members += [("count", types.int64), ("meter", types.CPointer(types.int64))]
        super().__init__(manager, pointer, members)


class Call:
    """One call of an intrinsic, with its integer arguments widened to 64 bits."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context, self.builder, self.signature = context, builder, signature
        self.arguments = [
            context.cast(builder, value, kind, types.int64)
            if isinstance(kind, types.Integer | types.Boolean)
            else value
            for value, kind in zip(arguments, signature.args)
        ]

    @property
    def pointer(self) -> Pointer:
        return self.signature.args[0]

    def address(self, kind: Any = None, index: Any = None) -> Any:
        """Where a value of `kind` is accessed: at `arguments[0][index]`, by default `arguments[1]`."""
        builder, pointer, index = self.builder, self.arguments[0], index or self.arguments[1]
        element = self.context.get_value_type(self.pointer.dtype)
        kind = kind or element
        address = builder.gep(builder.extract_value(pointer, 0), [index])
        address = builder.bitcast(address, kind.as_pointer())
        if not self.pointer.checked:
            return address
        count, meter = builder.extract_value(pointer, 1), builder.extract_value(pointer, 2)
        span = self.context.get_abi_sizeof(kind) // self.context.get_abi_sizeof(element)
        outside = builder.or_(
            builder.icmp_signed("<", index, WORD(0)),
            builder.icmp_signed(">", index, builder.sub(count, WORD(span))),
        )
        faults = builder.gep(meter, [WORD(FAULTS)])
        builder.store(builder.add(builder.load(faults), builder.zext(outside, WORD)), faults)
        sink = builder.bitcast(builder.gep(meter, [WORD(SINK)]), kind.as_pointer())
        return builder.select(outside, sink, address)

    def llvm(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def returned_pointer(self, address: Any) -> Any:
        kind = self.context.get_value_type(self.signature.return_type)
        data = self.builder.bitcast(address, kind.elements[0])
        return self.builder.insert_value(kind(None), data, 0)

    def block(self) -> Any:
        return self.builder.load(self.address(ir.VectorType(BYTE, language.BLOCK)), align=16)

    def splat(self, value: Any, size: int = language.BLOCK) -> Any:
        """A vector that holds the low byte of `value` in every lane."""
        empty = ir.VectorType(BYTE, size)(None)
        first = self.builder.insert_element(empty, self.builder.trunc(value, BYTE), INT(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(INT, size)(None))


def lowers(function: Any, result: Any = types.int64, *first: Any) -> Callable[[Any], None]:
    """Registers the decorated body for `function`. `result` is a type, or finds one.

    For an operator, `first` is the class of the first operand's type.
    """

    def register(body: Callable[[Call], Any]) -> None:
        @infer_global(function)
        class Typing(AbstractTemplate):
            def generic(self, kinds: Any, keywords: Any) -> Any:
                returned = result if isinstance(result, types.Type) else result(*kinds)
                return None if returned is None else returned(*kinds)

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = body(Call(context, builder, signature, arguments))
            return context.get_dummy_value() if signature.return_type == types.none else value

        lower_builtin(function, *first, types.VarArg(types.Any))(lower)

    return register


@lowers(operator.getitem, lambda base, _: base.loaded if isinstance(base, Pointer) else None, Pointer)
def _load(call: Call) -> Any:
    if call.pointer.access == "relaxed":
        value = call.builder.load_atomic(call.address(), "monotonic", call.pointer.dtype.bitwidth // 8)
    else:
        value = call.builder.load(call.address())
    return call.context.cast(call.builder, value, call.pointer.dtype, call.pointer.loaded)


@lowers(operator.setitem, lambda base, *_: types.none if isinstance(base, Pointer) else None, Pointer)
def _store(call: Call) -> None:
    given = call.signature.args[2]
    given = given if isinstance(given, types.Float) else types.int64
    value = call.context.cast(call.builder, call.arguments[2], given, call.pointer.dtype)
    if call.pointer.access == "relaxed":
        call.builder.store_atomic(value, call.address(), "monotonic", call.pointer.dtype.bitwidth // 8)
    else:
        call.builder.store(value, call.address())


@lowers(language.load_word)
def _load_word(call: Call) -> Any:
    builder = call.builder
    if call.pointer.access != "cuda":
        return builder.load(call.address(WORD), align=call.pointer.dtype.bitwidth // 8)
    address = call.address(BYTE)
    past = builder.and_(builder.ptrtoint(address, WORD), WORD(7))
    first = builder.bitcast(builder.gep(address, [builder.neg(past)]), WORD.as_pointer())
    low, high = builder.load(first, align=8), builder.load(builder.gep(first, [WORD(1)]), align=8)
    return call.llvm("llvm.fshr.i64", WORD, high, low, builder.shl(past, WORD(3)))


@lowers(language.store_word, types.none)
def _store_word(call: Call) -> None:
    alignment = call.pointer.dtype.bitwidth // 8
    call.builder.store(call.arguments[2], call.address(WORD), align=alignment)


@lowers(language.block_has)
def _block_has(call: Call) -> Any:
    bits = call.builder.and_(call.block(), call.splat(call.arguments[2]))
    return call.builder.bitcast(call.builder.icmp_unsigned("!=", bits, bits.type(None)), WORD)


@lowers(language.block_between)
def _block_between(call: Call) -> Any:
    builder, (low, high) = call.builder, call.arguments[2:]
    above = builder.sub(call.block(), call.splat(low))
    inside = builder.icmp_unsigned("<=", above, call.splat(builder.sub(high, low)))
    return builder.bitcast(inside, WORD)


def _least(count: int, call: Call) -> Any:
    values = call.builder.load(call.address(ir.VectorType(INT, count)), align=4)
    return call.builder.sext(call.llvm(f"llvm.vector.reduce.smin.v{count}i32", INT, values), WORD)


lowers(language.least_of_16)(functools.partial(_least, 16))
lowers(language.least_of_64)(functools.partial(_least, 64))


@lowers(language.choose)
def _choose(call: Call) -> Any:
    condition = call.builder.icmp_unsigned("!=", call.arguments[0], WORD(0))
    chosen = call.builder.select(condition, *call.arguments[1:])
    chosen.set_metadata("unpredictable", call.builder.module.add_metadata([]))
    return chosen


@lowers(language.lowest_bit)
def _lowest_bit(call: Call) -> Any:
    return call.builder.cttz(call.arguments[0], cgutils.false_bit)


@lowers(language.highest_bit)
def _highest_bit(call: Call) -> Any:
    return call.builder.sub(WORD(63), call.builder.ctlz(call.arguments[0], cgutils.false_bit))


@lowers(language.count_bits)
def _count_bits(call: Call) -> Any:
    return call.builder.ctpop(call.arguments[0])


@lowers(language.without_lowest_bit)
def _without_lowest_bit(call: Call) -> Any:
    return call.builder.and_(call.arguments[0], call.builder.sub(call.arguments[0], WORD(1)))


@lowers(language.shift_right)
def _shift_right(call: Call) -> Any:
    return call.builder.lshr(*call.arguments)


@lowers(language.int32)
def _int32(call: Call) -> Any:
    return call.builder.sext(call.builder.trunc(call.arguments[0], INT), WORD)


@lowers(language.wrapping_add)
def _wrapping_add(call: Call) -> Any:
    return call.builder.add(*call.arguments)


@lowers(language.wrapping_mul)
def _wrapping_mul(call: Call) -> Any:
    return call.builder.mul(*call.arguments)


@lowers(language.round_to_float32, types.float64)
def _round_to_float32(call: Call) -> Any:
    narrow = call.builder.fptrunc(call.arguments[0], ir.FloatType())
    return call.builder.fpext(narrow, ir.DoubleType())


@lowers(language.prefetch, types.none)
def _prefetch(call: Call) -> None:
    call.llvm("llvm.prefetch.p0", ir.VoidType(), call.address(BYTE), INT(0), INT(3), INT(1))


@lowers(language.atomic_add)
def _atomic_add(call: Call) -> Any:
    amount = call.context.cast(call.builder, call.arguments[2], types.int64, call.pointer.dtype)
    before = call.builder.atomic_rmw("add", call.address(), amount, "monotonic")
    return call.context.cast(call.builder, before, call.pointer.dtype, types.int64)


def _host_pointer(address: Any, width: Any) -> Pointer | None:
    if not isinstance(width, types.IntegerLiteral):
        return None
    kinds = {1: types.uint8, 2: types.uint16, 4: types.int32, 8: types.int64}
    return Pointer(kinds[width.literal_value])


@lowers(language.host_memory, _host_pointer)
def _host_memory(call: Call) -> Any:
    return call.returned_pointer(call.builder.inttoptr(call.arguments[0], BYTE.as_pointer()))


@lowers(language.local_ints, Pointer(types.int32))
def _local_ints(call: Call) -> Any:
    with call.builder.goto_entry_block():
        memory = call.builder.alloca(ir.ArrayType(INT, language.LOCAL_INTS))
    memory.align = 64
    return call.returned_pointer(memory)
