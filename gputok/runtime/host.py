"""Loads machine code into this process. Needs llvmlite, but not Numba."""

import ctypes
import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm

Processor = tuple[str, str]  # A CPU's name and features, as LLVM spells them.

# What LLVM's "x86-64-v3" may use. Intel's processors have had it all since 2013, and AMD's since 2015.
_X86_64_V3 = "cx16 sahf popcnt sse3 ssse3 sse4.1 sse4.2 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"


class HostFunction(NamedTuple):
    call: Any  # Takes a block, as bytes or an address, and releases the GIL.
    address: int
    engine: Any  # Owns the code.


@functools.cache
def triple() -> str:
    """The architecture and the operating system."""
    return str(llvm.get_process_triple())


@functools.cache
def processor() -> Processor:
    """This CPU."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def portable_processor() -> Processor:
    """A target whose code runs on nearly every machine of this architecture."""
    if triple().startswith("x86_64"):
        return "x86-64-v3", ",".join(f"+{feature}" for feature in _X86_64_V3.split())
    return "generic", ""


def runnable_processors() -> list[Processor]:
    """The targets whose code this CPU can run, the fastest first."""
    own, portable = processor(), portable_processor()
    has_features = set(portable[1].split(",")) <= {"", *own[1].split(",")}
    return [own, portable] if has_features else [own]


def target_machine(target: Processor) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(triple()).create_target_machine(
        cpu=target[0], features=target[1], opt=3, codemodel="jitdefault", jit=True
    )


def load(code: bytes, name: str) -> HostFunction:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(processor()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(name)
    return HostFunction(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), address, engine)
