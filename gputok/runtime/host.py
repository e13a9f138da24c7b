"""The processors that kernels are compiled for, and the loading of machine code into this process."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm

# What LLVM's "x86-64-v3" may use. Intel's processors have had it all since 2013, and AMD's since 2015.
_X86_64_V3 = "cx16 sahf popcnt sse3 ssse3 sse4.1 sse4.2 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"


class Processor(NamedTuple):
    """A target of the compiler, as LLVM spells it."""

    triple: str  # The architecture and the operating system.
    name: str
    features: str  # Such as "+avx2,-avx512f".

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    @property
    def is_arm(self) -> bool:
        """64-bit ARM, which always has NEON."""
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


# The driver compiles PTX for the oldest supported GPU to code for any later one.
GPU = Processor("nvptx64-nvidia-cuda", "sm_75", "+ptx70")


class HostFunction(NamedTuple):
    call: Callable[[bytes | int], None]  # Takes a block, as bytes or an address, and releases the GIL.
    address: int
    engine: llvm.ExecutionEngine  # Owns the code.


@functools.cache
def processor() -> Processor:
    """This CPU."""
    return Processor(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def portable_processor() -> Processor:
    """A target whose code runs on nearly every machine of this architecture."""
    triple = processor().triple
    if triple.startswith("x86_64"):
        return Processor(triple, "x86-64-v3", ",".join(f"+{feature}" for feature in _X86_64_V3.split()))
    return Processor(triple, "generic", "")


def runnable_processors() -> list[Processor]:
    """The targets whose code this CPU can run, the fastest first."""
    own, portable = processor(), portable_processor()
    has_features = set(portable.features.split(",")) <= {"", *own.features.split(",")}
    return [own, portable] if has_features else [own]


@functools.cache
def _find_target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if triple == GPU.triple:
        llvm.set_option("gputok", "-nvptx-short-ptr")  # Addresses in shared memory take 32 bits.
    return llvm.Target.from_triple(triple)


def target_machine(target: Processor) -> llvm.TargetMachine:
    for_memory = {} if target.is_gpu else {"codemodel": "jitdefault", "jit": True}
    return _find_target(target.triple).create_target_machine(
        target.name, target.features, opt=3, **for_memory
    )


def load(code: bytes, name: str) -> HostFunction:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(processor()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(name)
    return HostFunction(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), address, engine)
