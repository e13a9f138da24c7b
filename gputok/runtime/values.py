"""What a kernel's values are while it is being compiled, and the arithmetic on them.

| In the kernel | Here |
|---|---|
| a bool, an int or a float | an LLVM `i1`, `i64` or `double`; or Python's own number, if it is a constant |
| `Lanes` | an LLVM vector |
| a tensor | a `Pointer` |
| a tuple or a NamedTuple | the same tuple, of such values. So reading a field emits nothing |
| a module, a function, None | itself |
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from llvmlite import ir

from gputok.runtime import language
from gputok.runtime.host import Processor
from gputok.runtime.signature import FAULTS, SINK

BOOL, BYTE, INT, WORD, FLOAT = *map(ir.IntType, (1, 8, 32, 64)), ir.DoubleType()
_NUMBERS = [BOOL, WORD, FLOAT]  # Each can hold those before it.

Value: TypeAlias = Any  # A row of the table above.
Kind: TypeAlias = Hashable  # A value's type: see `kind_of`.
Access = Literal["plain", "checked", "cuda", "relaxed"]


@dataclass(frozen=True)
class Pointer:
    """A raw pointer.

    A "checked" one also knows its length, and reports to a meter. A "cuda" one makes only aligned
    accesses, and a "relaxed" one only atomic ones.
    """

    dtype: torch.dtype
    access: Access
    parts: tuple[Value, ...]  # The address. If it is checked, also the length and the meter's address.


def element_type(dtype: torch.dtype) -> ir.Type:
    if dtype.is_floating_point:
        return {4: ir.FloatType(), 8: FLOAT}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


# Kinds.


class _TupleKind(NamedTuple):
    cls: type
    fields: tuple[Kind, ...]


def is_constant(value: Value) -> bool:
    return isinstance(value, int | float)


def kind_of(value: Value) -> Kind:
    """The value with an LLVM type in the place of each number. A function is compiled once for each."""
    if isinstance(value, ir.Value):
        return value.type
    if is_constant(value):
        return BOOL if isinstance(value, bool) else WORD if isinstance(value, int) else FLOAT
    if isinstance(value, tuple):
        return _TupleKind(type(value), tuple(map(kind_of, value)))
    if isinstance(value, Pointer):
        return Pointer(value.dtype, value.access, tuple(map(kind_of, value.parts)))
    return value


def common_kind(kinds: Sequence[Kind]) -> Kind:
    """The kind that can hold each of these. It raises `TypeError` if there is none."""
    first = kinds[0]
    if all(kind == first for kind in kinds[1:]):
        return first
    if all(kind in _NUMBERS for kind in kinds):
        return max(kinds, key=_NUMBERS.index)
    tuples = [kind for kind in kinds if isinstance(kind, _TupleKind)]
    if len(tuples) == len(kinds) and len({(kind.cls, len(kind.fields)) for kind in tuples}) == 1:
        return _TupleKind(tuples[0].cls, tuple(map(common_kind, zip(*(kind.fields for kind in tuples)))))
    raise TypeError("These values have different types.")


def new_value(kind: Kind, make: Callable[[ir.Type], Value]) -> Value:
    """A value of this kind, whose scalars come from `make`."""
    if isinstance(kind, ir.Type):
        return make(kind)
    if isinstance(kind, _TupleKind):
        return tuple.__new__(kind.cls, [new_value(field, make) for field in kind.fields])
    if isinstance(kind, Pointer):
        return Pointer(kind.dtype, kind.access, tuple(map(make, kind.parts)))
    return kind


def scalars(value: Value) -> Iterator[Value]:
    """The numbers, vectors and addresses in a value, in the order in which `new_value` makes them."""
    if isinstance(value, ir.Value | int | float):
        yield value
    elif isinstance(value, tuple):
        for field in value:
            yield from scalars(field)
    elif isinstance(value, Pointer):
        yield from value.parts


# Arithmetic. It is Python's, but that ints have 64 bits and may not overflow, and that `x // 0` is 0.


def convert(builder: ir.IRBuilder, value: Value, to: ir.Type) -> ir.Value:
    """A scalar as an LLVM value of this type. A number stands for itself in each lane of a vector."""
    if isinstance(value, ir.Value) and value.type == to:
        return value
    if kind_of(value) not in _NUMBERS:
        raise TypeError(f"Expected a number, not {value!r:.60}.")
    if isinstance(to, ir.VectorType):
        lane = builder.trunc(convert(builder, value, WORD), to.element)
        first = builder.insert_element(to(None), lane, INT(0))
        return builder.shuffle_vector(first, to(None), ir.VectorType(INT, to.count)(None))
    if to == BOOL:
        return BOOL(bool(value)) if is_constant(value) else compare(builder, operator.ne, value, 0)
    if is_constant(value):
        return FLOAT(float(value)) if to == FLOAT else WORD(_signed(int(value)))
    if value.type == BOOL:
        return builder.uitofp(value, FLOAT) if to == FLOAT else builder.zext(value, WORD)
    return builder.sitofp(value, FLOAT) if to == FLOAT else builder.fptosi(value, WORD)


def _signed(number: int) -> int:
    """A constant may be written as its 64 bits: 0xFFFFFFFFFFFFFFFF is -1."""
    if not -(1 << 63) <= number < 1 << 64:
        raise TypeError(f"The constant {number} does not fit in 64 bits.")
    return number - (1 << 64) if number >= 1 << 63 else number


_COMPARISONS = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
_ON_BITS = {operator.and_: "and_", operator.or_: "or_", operator.xor: "xor"}
_SHIFTS = {operator.lshift: "shl", operator.rshift: "ashr"}
_ON_NUMBERS = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
Operator: TypeAlias = Any  # A function of the module `operator`.


def compare(builder: ir.IRBuilder, relation: Operator, left: Value, right: Value) -> Value:
    if is_constant(left) and is_constant(right):
        return relation(*(_signed(side) if isinstance(side, int) else side for side in (left, right)))
    kind = common_kind([kind_of(left), kind_of(right), WORD])
    operands = convert(builder, left, kind), convert(builder, right, kind)
    if kind != FLOAT:
        return builder.icmp_signed(_COMPARISONS[relation], *operands)
    on_floats = builder.fcmp_unordered if relation is operator.ne else builder.fcmp_ordered
    return on_floats(_COMPARISONS[relation], *operands)


def calculate(builder: ir.IRBuilder, operation: Operator, left: Value, right: Value) -> Value:
    if is_constant(left) and is_constant(right):
        return operation(left, right)
    kinds = [kind_of(left), kind_of(right)]
    if operation in _ON_BITS:
        vectors = [kind for kind in kinds if isinstance(kind, ir.VectorType)]
        kind = vectors[0] if vectors else common_kind(kinds)
    else:
        kind = common_kind([*kinds, FLOAT if operation is operator.truediv else WORD])
    operands = convert(builder, left, kind), convert(builder, right, kind)
    if operation is operator.truediv:
        return builder.fdiv(*operands)
    if operation in _ON_NUMBERS:
        name = _ON_NUMBERS[operation]
        if kind == FLOAT:
            return getattr(builder, f"f{name}")(*operands)
        return getattr(builder, name)(*operands, flags=["nsw"])
    if kind == FLOAT:
        raise TypeError(f"{operation.__name__} takes no floats in a kernel.")
    if operation in (operator.floordiv, operator.mod):
        return _divide(builder, *operands)[operation is operator.mod]
    return getattr(builder, (_ON_BITS | _SHIFTS)[operation])(*operands)


def _divide(builder: ir.IRBuilder, number: ir.Value, divisor: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The quotient, rounded down, and the remainder. Nothing traps, though a CPU would for 0 and -1."""
    if isinstance(divisor, ir.Constant) and divisor.constant > 0 and divisor.constant.bit_count() == 1:
        bits = divisor.constant.bit_length() - 1
        return builder.ashr(number, WORD(bits)), builder.and_(number, WORD(divisor.constant - 1))
    would_trap = builder.icmp_unsigned("<=", builder.add(divisor, WORD(1)), WORD(1))
    safe = builder.select(would_trap, WORD(1), divisor)
    quotient = builder.select(would_trap, builder.mul(number, divisor), builder.sdiv(number, safe))
    remainder = builder.srem(number, safe)
    signs_differ = builder.icmp_signed("<", builder.xor(remainder, divisor), WORD(0))
    rounded_up = builder.and_(builder.icmp_signed("!=", remainder, WORD(0)), signs_differ)
    return (
        builder.sub(quotient, builder.zext(rounded_up, WORD)),
        builder.select(rounded_up, builder.add(remainder, divisor), remainder),
    )


def negative(builder: ir.IRBuilder, value: Value) -> Value:
    if is_constant(value):
        return -value
    return builder.fneg(value) if kind_of(value) == FLOAT else builder.neg(convert(builder, value, WORD))


def select(builder: ir.IRBuilder, condition: Value, if_true: Value, if_false: Value) -> Value:
    """A conditional without a branch."""
    condition, pairs = convert(builder, condition, BOOL), zip(scalars(if_true), scalars(if_false))
    return new_value(
        common_kind([kind_of(if_true), kind_of(if_false)]),
        lambda kind: builder.select(condition, *(convert(builder, side, kind) for side in next(pairs))),
    )


def _best(beats: Operator, builder: ir.IRBuilder, first: Value, second: Value, *others: Value) -> Value:
    for value in (second, *others):
        first = select(builder, compare(builder, beats, value, first), value, first)
    return first


def _absolute(builder: ir.IRBuilder, value: Value) -> Value:
    if kind_of(value) == FLOAT:
        return call_llvm(builder, "llvm.fabs.f64", FLOAT, convert(builder, value, FLOAT))
    return call_llvm(builder, "llvm.abs.i64", WORD, convert(builder, value, WORD), BOOL(False))


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments
    )


# The builtins that a kernel may call. Each takes the builder first.
BUILTINS: dict[Callable[..., object], Callable[..., Value]] = {
    min: functools.partial(_best, operator.lt),
    max: functools.partial(_best, operator.gt),
    abs: _absolute,
    bool: functools.partial(convert, to=BOOL),
    int: functools.partial(convert, to=WORD),
    float: functools.partial(convert, to=FLOAT),
    len: lambda _, values: len(values),
    divmod: lambda builder, *operands: _divide(builder, *(convert(builder, each, WORD) for each in operands)),
}


# Intrinsics: the functions of the language whose bodies are LLVM IR.


class Call:
    """One call of an intrinsic. Its integer arguments are widened to 64 bits."""

    def __init__(self, builder: ir.IRBuilder, processor: Processor, arguments: Sequence[Value]) -> None:
        self.builder, self.processor = builder, processor
        self.arguments = [
            convert(builder, value, common_kind([kind_of(value), WORD]))
            if kind_of(value) in _NUMBERS
            else value
            for value in arguments
        ]

    @property
    def pointer(self) -> Pointer:
        if not isinstance(self.arguments[0], Pointer):
            raise TypeError(f"Expected a tensor, not {self.arguments[0]!r:.60}.")
        return self.arguments[0]

    def constant(self, position: int) -> int:
        if not isinstance(self.arguments[position], ir.Constant):
            raise TypeError(f"Argument {position} must be a constant.")
        return self.arguments[position].constant

    def address(self, kind: ir.Type | None = None, index: ir.Value | None = None) -> ir.Value:
        """Where a value of `kind` is accessed: at `arguments[0][index]`, by default `arguments[1]`."""
        builder, pointer, index = self.builder, self.pointer, index or self.arguments[1]
        kind = kind or element_type(pointer.dtype)
        address = builder.bitcast(builder.gep(pointer.parts[0], [index]), kind.as_pointer())
        if pointer.access != "checked":
            return address
        _, count, meter = pointer.parts
        outside = builder.or_(
            builder.icmp_signed("<", index, WORD(0)),
            builder.icmp_signed(">", index, builder.sub(count, WORD(_size(kind) // pointer.dtype.itemsize))),
        )
        faults = builder.gep(meter, [WORD(FAULTS)])
        builder.store(builder.add(builder.load(faults), builder.zext(outside, WORD)), faults)
        sink = builder.bitcast(builder.gep(meter, [WORD(SINK)]), kind.as_pointer())
        return builder.select(outside, sink, address)

    def loaded(self, element: ir.Value) -> ir.Value:
        """An element of `pointer` as an int or a float."""
        if self.pointer.dtype.is_floating_point:
            return self.builder.fpext(element, FLOAT)
        return (self.builder.sext if self.pointer.dtype.is_signed else self.builder.zext)(element, WORD)

    def stored(self, number: ir.Value) -> ir.Value:
        """An int or a float as an element of `pointer`."""
        element = element_type(self.pointer.dtype)
        if self.pointer.dtype.is_floating_point:
            return self.builder.fptrunc(convert(self.builder, number, FLOAT), element)
        return self.builder.trunc(convert(self.builder, number, WORD), element)

    def llvm(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        return call_llvm(self.builder, name, result, *arguments)

    def new_pointer(self, address: ir.Value, dtype: torch.dtype, access: Access = "plain") -> Pointer:
        return Pointer(dtype, access, (self.builder.bitcast(address, element_type(dtype).as_pointer()),))

    def block(self) -> ir.Value:
        return self.builder.load(self.address(ir.VectorType(BYTE, language.BLOCK)), align=16)

    def splat(self, value: ir.Value, size: int = language.BLOCK) -> ir.Value:
        """A vector that holds the low byte of `value` in every lane."""
        return convert(self.builder, value, ir.VectorType(BYTE, size))


def _size(kind: ir.Type) -> int:
    """In bytes."""
    if isinstance(kind, ir.VectorType):
        return kind.count * _size(kind.element)
    return kind.width // 8 if isinstance(kind, ir.IntType) else 8 if kind == FLOAT else 4


Body = Callable[[Call], Value]
INTRINSICS: dict[Callable[..., object], Body] = {}


def lowers(function: Callable[..., object]) -> Callable[[Body], Body]:
    """Registers the decorated body for an intrinsic, or for `operator.getitem` or `setitem` on a pointer."""

    def register(body: Body) -> Body:
        INTRINSICS[function] = body
        return body

    return register
