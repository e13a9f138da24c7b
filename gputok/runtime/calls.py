"""Calls between device functions, in Numba.

`njit` would turn every helper into machine code, again for each constant that it is called with,
which is most of its compile time. Here a helper is only lowered to IR, once for each set of
argument types, and a kernel's helpers are linked and optimised together.
"""

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core import compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.target_extension import target_override
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import lower_builtin

from gputok.runtime.language import DEVICE_FUNCTIONS

_templates: dict[Callable[..., Any], type] = {}


@functools.cache
def lowered(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline = not hasattr(function, "is_outlined")
    flags.error_model, flags.nrt = "numpy", False
    contexts = cpu_target.typing_context, cpu_target.target_context
    with global_compiler_lock, target_override("cpu"):
        library = contexts[1].codegen().create_library(function.__qualname__)
        # Numba would optimise the IR and make machine code of it for this CPU, whatever the target.
        library.finalize = library._optimize_functions = lambda *_: None
        return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, library)


def linked(entry: Any) -> str:
    """The IR of a function and of all that it calls."""
    module, needed = llvm.parse_assembly(""), [entry.library]
    for library in needed:
        part = llvm.parse_assembly(library.get_llvm_str())
        module.triple, module.data_layout = part.triple, part.data_layout
        for value in (*part.functions, *part.global_variables):
            if not value.is_declaration and value.linkage == llvm.Linkage.external:
                value.linkage = "weak_odr"  # Numba's own helpers come with copies of theirs.
        module.link_in(part)
        needed += [other for other in dict.fromkeys(library._linking_libraries) if other not in needed]
    return str(module)


def register_device_functions() -> None:
    """Makes everything decorated with `device` so far known to Numba."""
    for function in DEVICE_FUNCTIONS[len(_templates) :]:
        _templates[function] = _register(function)


def _register(function: Callable[..., Any]) -> type:
    is_method = "." in function.__qualname__

    class Typing(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, kinds: Any, keywords: Any) -> Any:
            kinds = (self.this, *kinds) if is_method else kinds
            signature = lowered(function, tuple(map(types.unliteral, kinds))).signature
            return signature.replace(args=signature.args[1:], recvr=self.this) if is_method else signature

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        callee = lowered(function, tuple(signature.args))
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, callee.signature, arguments)

    if not is_method:
        infer_global(function, types.Function(Typing))
    return Typing


@infer_getattr
class _Methods(AttributeTemplate):
    key = types.BaseNamedTuple

    def generic_resolve(self, owner: Any, name: str) -> Any:
        template = _templates.get(getattr(owner.instance_class, name, None))  # type: ignore[arg-type]
        return template and types.BoundFunction(template, owner)
