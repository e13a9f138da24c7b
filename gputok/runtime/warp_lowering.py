"""A body for each intrinsic of `warp`, in the terms of LLVM's PTX back end."""

import functools

import torch
from llvmlite import ir

from gputok.runtime import warp
from gputok.runtime.values import INT, WORD, Call, Pointer, element_type, lowers

_SHARED_SPACE = 3
_ALL_LANES = INT(-1)
_VECTOR = ir.VectorType(WORD, 2)


def _shared(dtype: torch.dtype, call: Call) -> Pointer:
    module, kind = call.builder.module, ir.ArrayType(element_type(dtype), call.constant(0))
    memory = ir.GlobalVariable(module, kind, module.get_unique_name("block_memory"), _SHARED_SPACE)
    memory.linkage, memory.initializer, memory.align = "internal", kind(ir.Undefined), 16
    return call.new_pointer(call.builder.addrspacecast(memory, kind.as_pointer()), dtype, "cuda")


lowers(warp.shared_i16)(functools.partial(_shared, torch.uint16))
lowers(warp.shared_i32)(functools.partial(_shared, torch.int32))
lowers(warp.shared_i64)(functools.partial(_shared, torch.int64))
lowers(warp.shared_f64)(functools.partial(_shared, torch.float64))


@lowers(warp.barrier)
def _barrier(call: Call) -> None:
    call.llvm("llvm.nvvm.barrier0", ir.VoidType())


@lowers(warp.warp_barrier)
def _warp_barrier(call: Call) -> None:
    call.llvm("llvm.nvvm.bar.warp.sync", ir.VoidType(), _ALL_LANES)


@lowers(warp.ballot)
def _ballot(call: Call) -> ir.Value:
    condition = call.builder.icmp_unsigned("!=", call.arguments[0], WORD(0))
    return call.builder.zext(call.llvm("llvm.nvvm.vote.ballot.sync", INT, _ALL_LANES, condition), WORD)


@lowers(warp.shuffle)
def _shuffle(call: Call) -> ir.Value:
    value, lane = (call.builder.trunc(argument, INT) for argument in call.arguments)
    found = call.llvm("llvm.nvvm.shfl.sync.idx.i32", INT, _ALL_LANES, value, lane, INT(warp.WARP - 1))
    return call.builder.sext(found, WORD)


@lowers(warp.load_vector)
def _load_vector(call: Call) -> tuple[ir.Value, ...]:
    vector = call.builder.load(call.address(_VECTOR), align=16)
    return tuple(call.builder.extract_element(vector, INT(k)) for k in range(2))


@lowers(warp.store_vector)
def _store_vector(call: Call) -> None:
    vector = _VECTOR(None)
    for k, word in enumerate(call.arguments[2:]):
        vector = call.builder.insert_element(vector, word, INT(k))
    call.builder.store(vector, call.address(_VECTOR), align=16)


@lowers(warp.least_of_4)
def _least_of_4(call: Call) -> ir.Value:
    values = call.builder.load(call.address(ir.VectorType(INT, 4)), align=16)
    return call.builder.sext(call.llvm("llvm.vector.reduce.smin.v4i32", INT, values), WORD)


@lowers(warp.relaxed)
def _relaxed(call: Call) -> Pointer:
    return Pointer(call.pointer.dtype, "relaxed", call.pointer.parts)


@lowers(warp.atomic_max)
def _atomic_max(call: Call) -> ir.Value:
    return call.builder.atomic_rmw("max", call.address(), call.arguments[2], "monotonic")
