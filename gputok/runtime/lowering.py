"""A body for each intrinsic of the kernel language.

Each is target-neutral LLVM IR, so that it serves the CPU and CUDA.
"""

import functools
import operator

import torch
from llvmlite import ir

from gputok.runtime import language
from gputok.runtime.values import BOOL, BYTE, FLOAT, INT, WORD, Call, Pointer, lowers


@lowers(operator.getitem)
def _load(call: Call) -> ir.Value:
    if call.pointer.access == "relaxed":
        return call.loaded(call.builder.load_atomic(call.address(), "monotonic", call.pointer.dtype.itemsize))
    return call.loaded(call.builder.load(call.address()))


@lowers(operator.setitem)
def _store(call: Call) -> None:
    value = call.stored(call.arguments[2])
    if call.pointer.access == "relaxed":
        call.builder.store_atomic(value, call.address(), "monotonic", call.pointer.dtype.itemsize)
    else:
        call.builder.store(value, call.address())


@lowers(language.load_word)
def _load_word(call: Call) -> ir.Value:
    builder = call.builder
    if call.pointer.access != "cuda":
        return builder.load(call.address(WORD), align=call.pointer.dtype.itemsize)
    address = call.address(BYTE)
    past = builder.and_(builder.ptrtoint(address, WORD), WORD(7))
    first = builder.bitcast(builder.gep(address, [builder.neg(past)]), WORD.as_pointer())
    low, high = builder.load(first, align=8), builder.load(builder.gep(first, [WORD(1)]), align=8)
    return call.llvm("llvm.fshr.i64", WORD, high, low, builder.shl(past, WORD(3)))


@lowers(language.store_word)
def _store_word(call: Call) -> None:
    alignment = call.pointer.dtype.itemsize
    call.builder.store(call.arguments[2], call.address(WORD), align=alignment)


@lowers(language.block_has)
def _block_has(call: Call) -> ir.Value:
    bits = call.builder.and_(call.block(), call.splat(call.arguments[2]))
    return call.builder.bitcast(call.builder.icmp_unsigned("!=", bits, bits.type(None)), WORD)


@lowers(language.block_between)
def _block_between(call: Call) -> ir.Value:
    builder, (low, high) = call.builder, call.arguments[2:]
    above = builder.sub(call.block(), call.splat(low))
    inside = builder.icmp_unsigned("<=", above, call.splat(builder.sub(high, low)))
    return builder.bitcast(inside, WORD)


def _least(count: int, call: Call) -> ir.Value:
    values = call.builder.load(call.address(ir.VectorType(INT, count)), align=4)
    return call.builder.sext(call.llvm(f"llvm.vector.reduce.smin.v{count}i32", INT, values), WORD)


lowers(language.least_of_16)(functools.partial(_least, 16))
lowers(language.least_of_64)(functools.partial(_least, 64))


@lowers(language.choose)
def _choose(call: Call) -> ir.Value:
    condition = call.builder.icmp_unsigned("!=", call.arguments[0], WORD(0))
    chosen = call.builder.select(condition, *call.arguments[1:])
    chosen.set_metadata("unpredictable", call.builder.module.add_metadata([]))
    return chosen


@lowers(language.lowest_bit)
def _lowest_bit(call: Call) -> ir.Value:
    return call.builder.cttz(call.arguments[0], BOOL(False))


@lowers(language.highest_bit)
def _highest_bit(call: Call) -> ir.Value:
    return call.builder.sub(WORD(63), call.builder.ctlz(call.arguments[0], BOOL(False)))


@lowers(language.count_bits)
def _count_bits(call: Call) -> ir.Value:
    return call.builder.ctpop(call.arguments[0])


@lowers(language.without_lowest_bit)
def _without_lowest_bit(call: Call) -> ir.Value:
    return call.builder.and_(call.arguments[0], call.builder.sub(call.arguments[0], WORD(1)))


@lowers(language.shift_right)
def _shift_right(call: Call) -> ir.Value:
    return call.builder.lshr(*call.arguments)


@lowers(language.int32)
def _int32(call: Call) -> ir.Value:
    return call.builder.sext(call.builder.trunc(call.arguments[0], INT), WORD)


@lowers(language.wrapping_add)
def _wrapping_add(call: Call) -> ir.Value:
    return call.builder.add(*call.arguments)


@lowers(language.wrapping_mul)
def _wrapping_mul(call: Call) -> ir.Value:
    return call.builder.mul(*call.arguments)


@lowers(language.round_to_float32)
def _round_to_float32(call: Call) -> ir.Value:
    narrow = call.builder.fptrunc(call.arguments[0], ir.FloatType())
    return call.builder.fpext(narrow, FLOAT)


@lowers(language.prefetch)
def _prefetch(call: Call) -> None:
    call.llvm("llvm.prefetch.p0", ir.VoidType(), call.address(BYTE), INT(0), INT(3), INT(1))


@lowers(language.atomic_add)
def _atomic_add(call: Call) -> ir.Value:
    amount = call.stored(call.arguments[2])
    return call.loaded(call.builder.atomic_rmw("add", call.address(), amount, "monotonic"))


@lowers(language.load_shared)
def _load_shared(call: Call) -> ir.Value:
    return call.builder.load_atomic(call.address(), "monotonic", 8)


@lowers(language.store_shared)
def _store_shared(call: Call) -> None:
    call.builder.store_atomic(call.arguments[2], call.address(), "monotonic", 8)


@lowers(language.compare_exchange)
def _compare_exchange(call: Call) -> ir.Value:
    result = call.builder.cmpxchg(call.address(), *call.arguments[2:], "acquire", "monotonic")
    return call.builder.extract_value(result, 1)


@lowers(language.load_fence)
def _load_fence(call: Call) -> None:
    call.builder.fence("acquire")


@lowers(language.store_fence)
def _store_fence(call: Call) -> None:
    call.builder.fence("release")


@lowers(language.call_kernel)
def _call_kernel(call: Call) -> None:
    (function, block), pointer = call.arguments, BYTE.as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [pointer]).as_pointer()
    call.builder.call(call.builder.inttoptr(function, kind), [call.builder.inttoptr(block, pointer)])


@lowers(language.host_memory)
def _host_memory(call: Call) -> Pointer:
    dtype = {1: torch.uint8, 2: torch.uint16, 4: torch.int32, 8: torch.int64}[call.constant(1)]
    return call.new_pointer(call.builder.inttoptr(call.arguments[0], BYTE.as_pointer()), dtype)


@lowers(language.local_ints)
def _local_ints(call: Call) -> Pointer:
    with call.builder.goto_entry_block():
        memory = call.builder.alloca(ir.ArrayType(INT, language.LOCAL_INTS))
    memory.align = 64
    return call.new_pointer(memory, torch.int32)
