"""Teaches Numba the intrinsics of `warp`, in the terms of LLVM's PTX back end."""

import functools
from typing import Any

from llvmlite import ir
from numba import types

from gputok.runtime import warp
from gputok.runtime.lowering import INT, WORD, Call, Pointer, lowers

_SHARED_SPACE = 3
_ALL_LANES = INT(-1)
_VECTOR = ir.VectorType(WORD, 2)


def _shared_pointer(dtype: Any, count: Any) -> Pointer | None:
    return Pointer(dtype, "cuda") if isinstance(count, types.IntegerLiteral) else None


def _shared(call: Call) -> Any:
    module, element = call.builder.module, call.context.get_value_type(call.signature.return_type.dtype)
    kind = ir.ArrayType(element, call.signature.args[0].literal_value)
    memory = ir.GlobalVariable(module, kind, module.get_unique_name("block_memory"), _SHARED_SPACE)
    memory.linkage, memory.initializer, memory.align = "internal", kind(ir.Undefined), 16
    return call.returned_pointer(call.builder.addrspacecast(memory, kind.as_pointer()))


for _function, _dtype in (
    (warp.shared_i16, types.uint16),
    (warp.shared_i32, types.int32),
    (warp.shared_i64, types.int64),
    (warp.shared_f64, types.float64),
):
    lowers(_function, functools.partial(_shared_pointer, _dtype))(_shared)


@lowers(warp.barrier, types.none)
def _barrier(call: Call) -> None:
    call.llvm("llvm.nvvm.barrier0", ir.VoidType())


@lowers(warp.warp_barrier, types.none)
def _warp_barrier(call: Call) -> None:
    call.llvm("llvm.nvvm.bar.warp.sync", ir.VoidType(), _ALL_LANES)


@lowers(warp.ballot)
def _ballot(call: Call) -> Any:
    condition = call.builder.icmp_unsigned("!=", call.arguments[0], WORD(0))
    return call.builder.zext(call.llvm("llvm.nvvm.vote.ballot.sync", INT, _ALL_LANES, condition), WORD)


@lowers(warp.shuffle)
def _shuffle(call: Call) -> Any:
    value, lane = (call.builder.trunc(argument, INT) for argument in call.arguments)
    found = call.llvm("llvm.nvvm.shfl.sync.idx.i32", INT, _ALL_LANES, value, lane, INT(warp.WARP - 1))
    return call.builder.sext(found, WORD)


@lowers(warp.load_vector, types.UniTuple(types.int64, 2))
def _load_vector(call: Call) -> Any:
    vector = call.builder.load(call.address(_VECTOR), align=16)
    words = [call.builder.extract_element(vector, INT(k)) for k in range(2)]
    return call.context.make_tuple(call.builder, call.signature.return_type, words)


@lowers(warp.store_vector, types.none)
def _store_vector(call: Call) -> None:
    vector = _VECTOR(None)
    for k, word in enumerate(call.arguments[2:]):
        vector = call.builder.insert_element(vector, word, INT(k))
    call.builder.store(vector, call.address(_VECTOR), align=16)


@lowers(warp.least_of_4)
def _least_of_4(call: Call) -> Any:
    values = call.builder.load(call.address(ir.VectorType(INT, 4)), align=16)
    return call.builder.sext(call.llvm("llvm.vector.reduce.smin.v4i32", INT, values), WORD)


@lowers(warp.relaxed, lambda pointer: Pointer(pointer.dtype, "relaxed"))
def _relaxed(call: Call) -> Any:
    return call.returned_pointer(call.builder.extract_value(call.arguments[0], 0))


@lowers(warp.atomic_max)
def _atomic_max(call: Call) -> Any:
    return call.builder.atomic_rmw("max", call.address(), call.arguments[2], "monotonic")
