"""One kernel source to LLVM IR, and that same IR to machine code or to PTX."""

import functools
import re
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import types

from gputok.errors import DeviceError
from gputok.runtime import calls, host, lanes, warp_lowering  # noqa: F401  Importing those registers them.
from gputok.runtime import signature as layout
from gputok.runtime.lowering import WORD, Access, Pointer
from gputok.runtime.numba_internals import OUTLINED_TAG
from gputok.runtime.signature import HEADER, METER, Signature

# The driver compiles PTX for the oldest supported GPU to code for any later one.
PTX_TRIPLE, PTX_GPU, PTX_VERSION = "nvptx64-nvidia-cuda", "sm_75", "+ptx70"

HOST_ENTRY = """
declare i32 @body(ptr, ptr, ptr, i64)
define void @{name}(ptr %block) {{
entry:
  %unused = alloca ptr
  {header}
  br label %test
test:
  %k = phi i64 [%word{FIRST}, %entry], [%following, %run]
  %more = icmp slt i64 %k, %word{STOP}
  br i1 %more, label %run, label %chain
run:
  call i32 @body(ptr %unused, ptr %unused, ptr %block, i64 %k)
  %following = add i64 %k, 1
  br label %test
chain:
  %last = icmp eq i64 %word{NEXT_FUNCTION}, 0
  br i1 %last, label %done, label %next
next:
  %function = inttoptr i64 %word{NEXT_FUNCTION} to ptr
  %arguments = inttoptr i64 %word{NEXT_BLOCK} to ptr
  tail call void %function(ptr %arguments)
  br label %done
done:
  ret void
}}
"""

# Each argument is a parameter of its own, so that loads through it stay `ld.global`. Without
# builtins no loop becomes a memset, which PTX would do a byte at a time.
CUDA_ENTRY = """
declare i32 @body(ptr, ptr, ptr, i64)
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
define ptx_kernel void @{name}({parameters}) convergent "no-builtins" {{
  %unused = alloca ptr
  %block = alloca [{words} x i64]
  {stores}
  %group32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %size32 = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  %thread32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %first = mul nuw nsw i32 %group32, %size32
  %item32 = add nuw nsw i32 %first, %thread32
  %item = zext i32 %item32 to i64
  call i32 @body(ptr %unused, ptr %unused, ptr %block, i64 %item)
  ret void
}}
"""


def object_code(
    function: Callable[..., None], signature: Signature, checked: bool, cpu: host.Processor
) -> bytes:
    """An object file for a CPU of this architecture, whose only symbol is the kernel's name."""
    header = "\n".join(
        f"%at{k} = getelementptr i64, ptr %block, i64 {k}\n%word{k} = load i64, ptr %at{k}"
        for k in range(METER)
    )
    entry = HOST_ENTRY.format(name=function.__name__, header=header, **vars(layout))
    machine = host.target_machine(cpu)
    body = _body(function, signature, "checked" if checked else "plain")
    return bytes(machine.emit_object(_link(entry, body, function.__name__, machine)))


def ptx(function: Callable[..., None], signature: Signature) -> bytes:
    """PTX whose entry takes each flattened argument. Each thread of the grid is an item."""
    kinds = ["i64" if leaf is int else "ptr" for leaf in layout.leaves(signature)]
    entry = CUDA_ENTRY.format(
        name=function.__name__,
        parameters=", ".join(f"{kind} %p{k}" for k, kind in enumerate(kinds)),
        words=HEADER + len(kinds),
        stores="\n".join(
            f"%at{k} = getelementptr i64, ptr %block, i64 {HEADER + k}\nstore {kind} %p{k}, ptr %at{k}"
            for k, kind in enumerate(kinds)
        ),
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("gputok", "-nvptx-short-ptr")  # Addresses in shared memory take 32 bits.
    target = llvm.Target.from_triple(PTX_TRIPLE)
    machine = target.create_target_machine(cpu=PTX_GPU, features=PTX_VERSION, opt=3)
    module = _link(entry, _body(function, signature, "cuda"), function.__name__, machine)
    return str(machine.emit_assembly(module)).encode()


def _link(entry: str, body: str, name: str, machine: Any) -> Any:
    """The entry and the body as one optimised module, in which all else is internal."""
    if machine.triple == PTX_TRIPLE:
        body = _with_attributes(body, "alwaysinline convergent")  # Any function may hold a barrier.
    else:
        body = _with_attributes(body, "noinline", only=OUTLINED_TAG)
    module, callee = llvm.parse_assembly(entry), llvm.parse_assembly(body)
    for part in (module, callee):
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
    module.link_in(callee)
    for value in (*module.functions, *module.global_variables):
        if value.name != name and not value.is_declaration:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.loop_unrolling = machine.triple != PTX_TRIPLE, True
    if machine.triple != PTX_TRIPLE:  # Simplifying each function first makes kernels about 2% faster.
        for function in module.functions:
            passes = llvm.create_pass_builder(machine, options)
            passes.getFunctionPassManager().run(function, passes)
    passes = llvm.create_pass_builder(machine, options)
    if machine.triple == PTX_TRIPLE:  # A GPU's registers have 32 bits. Told so, LLVM narrows what it can.
        module.data_layout = module.data_layout.replace("n16:32:64", "n16:32")
    passes.getModulePassManager().run(module, passes)
    module.data_layout = str(machine.target_data)
    module.verify()
    undefined = [f.name for f in module.functions if f.is_declaration and "numba" in f.name]
    if undefined:
        raise DeviceError(f"The kernel {name} calls {undefined}. Is this version of Numba supported?")
    return module


def _with_attributes(code: str, attributes: str, only: str = "") -> str:
    """Gives them to each function that the IR defines, or to those with `only` in their names.

    It edits the text, because the llvmlite of Numba 0.65 would put them on the function's result.
    """
    return re.sub(rf"(?m)^(define [^(\n]*{only}.*) \{{$", rf"\1 {attributes} {{", code)


@functools.cache
def _body(function: Callable[..., None], signature: Signature, access: Access) -> str:
    """IR that defines `body(result, exception, block, item)`, in Numba's calling convention."""
    calls.register_device_functions()
    kind = _numba_type(signature, access)
    unpack = calls.intrinsic(
        lambda block: kind,
        lambda context, builder, _, values: _Unpacker(context, builder, values[0]).read(kind),
    )

    def body(block: Any, item: int) -> None:
        function(item, *unpack(block))

    entry = calls.lowered(body, (types.CPointer(types.int64), types.int64))
    return re.sub(f'@"?{re.escape(entry.symbol)}"?\\(', "@body(", calls.linked(entry))


def _numba_type(signature: Signature, access: Access) -> Any:
    if signature is int:
        return types.int64
    if not isinstance(signature, tuple):
        return Pointer(getattr(types, str(signature).removeprefix("torch.")), access)
    fields = [_numba_type(field, access) for field in signature[1:]]
    return types.BaseTuple.from_types(fields, signature[0])


class _Unpacker:
    """Emits the loads that rebuild a kernel's arguments from its block."""

    def __init__(self, context: Any, builder: Any, block: Any) -> None:
        self.context, self.builder, self.block = context, builder, block
        self.position = HEADER - 1

    def word(self, position: int, kind: Any) -> Any:
        address = self.builder.gep(self.block, [WORD(position)])
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()))

    def next_word(self, kind: Any) -> Any:
        self.position += 1
        return self.word(self.position, kind)

    def read(self, kind: Any) -> Any:
        if kind == types.int64:
            return self.next_word(WORD)
        stored = self.context.get_value_type(kind)
        if isinstance(kind, Pointer):
            fields = [self.next_word(stored.elements[0])]
            if kind.checked:
                fields += [self.next_word(WORD), self.word(METER, WORD.as_pointer())]
        else:
            fields = [self.read(field) for field in kind]
        value = stored(None)
        for position, field in enumerate(fields):
            value = self.builder.insert_value(value, field, position)
        return value
