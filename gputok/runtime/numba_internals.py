"""Takes one typed Python function to LLVM IR, with no more of Numba than a kernel needs.

Numba's own pipeline prepares each function for arrays, reference counts and closures, and then
makes machine code of it. Kernels have none of those, and a kernel's functions are optimised
together afterwards, so most of that time would be wasted. This module runs the few steps
that matter by itself.

Those steps are not Numba's public API. All that gputok uses beyond Numba's extension API is in
this file, and `_check` names whatever a new version has moved.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numba

from gputok.errors import DeviceError

_LEANED_ON = """
    bytecode.ByteCode
    bytecode.FunctionIdentity.from_function
    callconv.create_error_model
    codegen.CodeLibrary.create_ir_module
    compiler.Flags
    compiler.StateDict
    compiler_lock.global_compiler_lock
    cpu.CPUContext.load_additional_registries
    cpu.CPUContext.post_lowering
    funcdesc.PythonFunctionDescriptor.from_specialized_function
    interpreter.Interpreter.interpret
    ir_utils.build_definitions
    lowering.Lower
    registry.cpu_target
    rewrites.static_getitem.RewriteConstGetitems
    ssa.reconstruct_ssa
    target_extension.target_override
    targetconfig.ConfigStack
    transforms.canonicalize_cfg
    typed_passes.PreLowerStripPhis._strip_phi_nodes
    typed_passes.type_inference_stage
    typing.context.Context.load_additional_registries
    typing.templates.Registry
"""


def _check(names: list[str]) -> None:
    for name in names:
        try:
            pkgutil.resolve_name(f"numba.core.{name}")
        except (ImportError, AttributeError):
            raise DeviceError(
                f"gputok cannot compile with Numba {numba.__version__}, which lacks numba.core.{name}. "
                "Upgrade gputok, or install an earlier Numba."
            ) from None


_check(_LEANED_ON.split())

from numba.core import (  # noqa: E402
    bytecode,
    callconv,
    codegen,
    compiler,
    cpu,
    funcdesc,
    interpreter,
    ir_utils,
    lowering,
    registry,
    ssa,
    targetconfig,
    transforms,
    typed_passes,
    typing,
)
from numba.core.compiler_lock import global_compiler_lock  # noqa: E402
from numba.core.rewrites.static_getitem import RewriteConstGetitems  # noqa: E402
from numba.core.target_extension import target_override  # noqa: E402

OUTLINED_TAG = "IsOutlined"  # It is in the symbol of each function that is not to be inlined.

# Builtins that kernels get another version of, each with the function that stands for it.
SUBSTITUTES: dict[Any, Any] = {}


class Lowered(NamedTuple):
    signature: Any
    descriptor: Any
    library: "_Library"

    @property
    def symbol(self) -> str:
        return str(self.descriptor.mangled_name)

    def call(self, context: Any, builder: Any, arguments: Any) -> Any:
        """Emits a call to it, in the function that is being lowered."""
        context.add_linking_libs([self.library])
        return context.call_internal_no_propagate(builder, self.descriptor, self.signature, arguments)[1]

    def modules(self) -> list[str]:
        """Its IR, and that of all that it calls."""
        needed = [self.library]
        for library in needed:
            needed += [other for other in getattr(library, "callees", ()) if other not in needed]
        return [library.get_llvm_str() for library in needed]


class _Library(codegen.CodeLibrary):
    """Keeps a function's IR as text, where Numba's own library would optimise and load it."""

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self.callees: dict[Any, None] = {}

    def add_linking_library(self, library: Any) -> None:
        self.callees[library] = None

    def add_ir_module(self, module: Any) -> None:
        self._text = str(module)

    def get_llvm_str(self) -> str:
        return self._text

    def finalize(self, *_: Any) -> None:
        raise NotImplementedError("A device function is never run by itself.")

    get_function = get_asm_str = finalize


class _Typing(typing.Context):
    """Knows numbers, tuples, `range` and `math`. With NumPy, each operator would be tried as a ufunc."""

    def init(self) -> None:
        self._trimmed: dict[Any, Any] = {}
        self._resolved: dict[tuple[Any, ...], Any] = {}

    def load_additional_registries(self) -> None:
        from numba.core.typing import mathdecl

        self.install_registry(mathdecl.registry)

    def install_registry(self, declared: Any) -> None:
        """Leaves out the methods of arrays and strings, the first of which would import all of Numba."""
        trimmed = self._trimmed.setdefault(declared, typing.templates.Registry())
        trimmed.functions, trimmed.globals = declared.functions, declared.globals
        trimmed.attributes[:] = [kind for kind in declared.attributes if not hasattr(kind, "_overload_func")]
        super().install_registry(trimmed)

    def resolve_function_type(self, function: Any, kinds: Any, keywords: Any) -> Any:
        """Remembered, since each `+` would otherwise be weighed against every signature that `+` has."""
        key = function, *kinds, *dict(keywords).items()
        if key not in self._resolved:
            self._resolved[key] = super().resolve_function_type(function, kinds, keywords)
        return self._resolved[key]

    def resolve_value_type(self, value: Any) -> Any:
        return super().resolve_value_type(SUBSTITUTES.get(value, value) if callable(value) else value)


class _Target(cpu.CPUContext):
    """The same for lowering, and without the run-time library that counts references."""

    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, mathimpl, numbers, rangeobj, tupleobj  # noqa: F401

        self.install_registry(mathimpl.registry)

    def post_lowering(self, module: Any, library: Any) -> None:
        pass

    def get_function(self, function: Any, signature: Any, *more: Any, **options: Any) -> Any:
        """Some builtins are written in Python. Numba compiles those the slow way, in its own context."""
        try:
            return super().get_function(function, signature, *more, **options)
        except NotImplementedError:
            if not isinstance(function, numba.types.Function):  # Numba is only trying a shortcut.
                raise
            usual = registry.cpu_target.target_context
            emit = usual.get_function(function, signature)

        def emit_and_link(*arguments: Any) -> Any:
            with usual.push_code_library(self.active_code_library):
                return emit(*arguments)

        return emit_and_link


@functools.cache
def _target() -> Any:
    return _Target(_Typing())


def lower(function: Callable[..., Any], kinds: tuple[Any, ...], inline: bool) -> Lowered:
    """`kinds` are the Numba types of its arguments."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline, flags.error_model, flags.nrt = inline, "numpy", False
    with global_compiler_lock, target_override("cpu"), targetconfig.ConfigStack().enter(flags):
        _target().refresh()
        target = _target().subtarget(error_model=callconv.create_error_model("numpy", _target()))
        code = _in_ssa_form(function)
        typed = typed_passes.type_inference_stage(target.typing_context, target, code, kinds, None)
        code = typed_passes.PreLowerStripPhis()._strip_phi_nodes(code)
        code._definitions = ir_utils.build_definitions(code.blocks)
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code,
            typed.typemap,
            typed.return_type,
            typed.calltypes,
            mangler=target.mangler,
            inline=inline,
            noalias=False,
            abi_tags=[] if inline else [OUTLINED_TAG],
        )
        library = _Library(target.codegen(), function.__qualname__)
        with target.push_code_library(library):
            lowering.Lower(target, library, descriptor, code, metadata={}).lower()
    return Lowered(typed.return_type(*kinds), descriptor, library)


def _in_ssa_form(function: Callable[..., Any]) -> Any:
    """Numba's own IR of a function, in which `row[0]` has a constant index and each name one value."""
    identity = bytecode.FunctionIdentity.from_function(function)
    code = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
    code.blocks = transforms.canonicalize_cfg(code.blocks)
    rewrite = RewriteConstGetitems(compiler.StateDict())
    for label, block in code.blocks.items():
        if rewrite.match(code, block, None, None):
            code.blocks[label] = rewrite.apply()
    code = ssa.reconstruct_ssa(code)
    code._definitions = ir_utils.build_definitions(code.blocks)
    return code
