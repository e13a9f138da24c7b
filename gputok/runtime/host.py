"""Loads machine code into this process. Needs llvmlite, but not Numba."""

import ctypes
import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class HostFunction(NamedTuple):
    call: Any  # Takes a block, as bytes or an address, and releases the GIL.
    address: int
    engine: Any  # Owns the code.


@functools.cache
def processor() -> tuple[str, str]:
    """This CPU's name and features, as LLVM spells them."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=name, features=features, opt=3, codemodel="jitdefault", jit=True)


def load(code: bytes, name: str) -> HostFunction:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(name)
    return HostFunction(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), address, engine)
