"""Compiles a kernel: `frontend` gives its IR, an entry is put around it, and LLVM does the rest."""

import itertools
from collections.abc import Callable

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from gputok.runtime import frontend, host, lanes, lowering, warp_lowering  # noqa: F401  For their intrinsics.
from gputok.runtime import signature as layout
from gputok.runtime.host import Processor
from gputok.runtime.signature import HEADER, METER, Signature
from gputok.runtime.values import WORD, Access, Pointer, Value, element_type

HOST_ENTRY = """
declare void @body(ptr, i64)
define void @{name}(ptr %block) {{
entry:
  {header}
  br label %test
test:
  %k = phi i64 [%word{FIRST}, %entry], [%following, %run]
  %more = icmp slt i64 %k, %word{STOP}
  br i1 %more, label %run, label %chain
run:
  call void @body(ptr %block, i64 %k)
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
declare void @body(ptr, i64)
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
define ptx_kernel void @{name}({parameters}) convergent "no-builtins" {{
  %block = alloca [{words} x i64]
  {stores}
  %group32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %size32 = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  %thread32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %first = mul nuw nsw i32 %group32, %size32
  %item32 = add nuw nsw i32 %first, %thread32
  %item = zext i32 %item32 to i64
  call void @body(ptr %block, i64 %item)
  ret void
}}
"""


def machine_code(
    function: Callable[..., None], signature: Signature, target: Processor, checked: bool
) -> bytes:
    """For a CPU, an object file whose only symbol is the kernel's name. For `GPU`, PTX."""
    name, machine = function.__name__, host.target_machine(target)
    access: Access = "cuda" if target.is_gpu else "checked" if checked else "plain"
    entry = _cuda_entry(name, signature) if target.is_gpu else _host_entry(name)
    module = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{entry}')
    body = _body(function, signature, target, access)
    body.data_layout = module.data_layout  # It gives each load its alignment, as the text is parsed.
    module.triple = body.triple = machine.triple
    module.link_in(llvm.parse_assembly(str(body)))
    module.get_function("body").linkage = "internal"
    module.verify()
    _optimize(module, machine, target)
    return machine.emit_assembly(module).encode() if target.is_gpu else machine.emit_object(module)


def _host_entry(name: str) -> str:
    header = "\n".join(
        f"%at{k} = getelementptr i64, ptr %block, i64 {k}\n%word{k} = load i64, ptr %at{k}"
        for k in range(METER)
    )
    return HOST_ENTRY.format(name=name, header=header, **vars(layout))


def _cuda_entry(name: str, signature: Signature) -> str:
    """It takes each flattened argument. Each thread of the grid is an item."""
    kinds = ["i64" if leaf is int else "ptr" for leaf in layout.leaves(signature)]
    return CUDA_ENTRY.format(
        name=name,
        parameters=", ".join(f"{kind} %p{k}" for k, kind in enumerate(kinds)),
        words=HEADER + len(kinds),
        stores="\n".join(
            f"%at{k} = getelementptr i64, ptr %block, i64 {HEADER + k}\nstore {kind} %p{k}, ptr %at{k}"
            for k, kind in enumerate(kinds)
        ),
    )


def _body(
    function: Callable[..., None], signature: Signature, target: Processor, access: Access
) -> ir.Module:
    """IR that defines `body(block, item)`, which reads the arguments from the block and calls the kernel."""
    module = frontend.Module(target)
    body = ir.Function(module.ir, ir.FunctionType(ir.VoidType(), [WORD.as_pointer(), WORD]), "body")
    body.attributes.update(["alwaysinline", "convergent"] if target.is_gpu else ["alwaysinline"])
    builder, (block, item), positions = (
        ir.IRBuilder(body.append_basic_block()),
        body.args,
        itertools.count(HEADER),
    )

    def word(position: int, kind: ir.Type) -> ir.Value:
        return builder.load(builder.bitcast(builder.gep(block, [WORD(position)]), kind.as_pointer()))

    def read(field: Signature) -> Value:
        if field is int:
            return word(next(positions), WORD)
        if not isinstance(field, torch.dtype):
            return tuple.__new__(field[0], map(read, field[1:]))
        parts = [word(next(positions), element_type(field).as_pointer())]
        if access == "checked":
            parts += [word(next(positions), WORD), word(METER, WORD.as_pointer())]
        return Pointer(field, access, tuple(parts))

    module.call(builder, function, item, *read(signature))
    builder.ret_void()
    return module.ir


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, target: Processor) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.loop_unrolling = not target.is_gpu, True
    if not target.is_gpu:  # Dropping unused phis, and inlining first, saves a quarter of the time.
        first = llvm.create_new_module_pass_manager()
        first.add_simplify_cfg_pass()
        first.add_aggressive_dce_pass()
        first.add_always_inliner_pass()
        first.add_global_dead_code_eliminate_pass()
        first.run(module, llvm.create_pass_builder(machine, options))
    passes = llvm.create_pass_builder(machine, options)
    if target.is_gpu:  # A GPU's registers have 32 bits. Told so, LLVM narrows what it can.
        module.data_layout = module.data_layout.replace("n16:32:64", "n16:32")
    passes.getModulePassManager().run(module, passes)
    module.data_layout = str(machine.target_data)
