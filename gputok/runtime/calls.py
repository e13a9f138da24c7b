"""Calls between device functions, in Numba.

`njit` would turn every helper into machine code, again for each constant that it is called with,
which is most of its compile time. Here a helper is only lowered to IR, once for each set of
argument types, and a kernel's helpers are linked and optimised together.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import lower_builtin

from gputok.runtime import numba_internals
from gputok.runtime.language import DEVICE_FUNCTIONS
from gputok.runtime.numba_internals import Lowered

_NUMBERS = types.boolean, types.int64, types.float64
_templates: dict[Callable[..., Any], type] = {}


@functools.cache
def lowered(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Lowered:
    return numba_internals.lower(function, kinds, inline=not hasattr(function, "is_outlined"))


def linked(entry: Lowered) -> str:
    """The IR of a function and of all that it calls."""
    module = llvm.parse_assembly("")
    for part in map(llvm.parse_assembly, entry.modules()):
        module.triple, module.data_layout = part.triple, part.data_layout
        for value in (*part.functions, *part.global_variables):
            if not value.is_declaration and value.linkage == llvm.Linkage.external:
                value.linkage = "weak_odr"  # Numba's own helpers come with copies of theirs.
        module.link_in(part)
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
        return lowered(function, tuple(signature.args)).call(context, builder, arguments)

    if not is_method:
        infer_global(function, types.Function(Typing))
    return Typing


@infer_getattr
class _Methods(AttributeTemplate):
    key = types.BaseNamedTuple

    def generic_resolve(self, owner: Any, name: str) -> Any:
        template = _templates.get(getattr(owner.instance_class, name, None))  # type: ignore[arg-type]
        return template and types.BoundFunction(template, owner)


def intrinsic(result_of: Callable[..., Any], emit: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels to call, whose IR comes from `emit(context, builder, signature, arguments)`.

    `result_of` takes the types of its arguments, and gives that of its result, or None to refuse them.
    """

    def function(*arguments: Any) -> Any: ...

    class Typing(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, kinds: Any, keywords: Any) -> Any:
            kinds = tuple(map(types.unliteral, kinds))
            result = result_of(*kinds)
            return None if result is None else result(*kinds)

    lower_builtin(function, types.VarArg(types.Any))(emit)
    infer_global(function, types.Function(Typing))
    return function


def _widest(*kinds: Any) -> Any:
    """The type that can hold each of two or more numbers."""
    if len(kinds) < 2 or not set(kinds) <= {*_NUMBERS}:
        return None
    return max(kinds, key=_NUMBERS.index)


def _emit_best(beats: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Converts the arguments to the result's type, and selects the first that no other `beats`."""
    result = signature.return_type
    best, *others = (context.cast(builder, *given, result) for given in zip(arguments, signature.args))
    for value in others:
        compare = context.get_function(beats, types.boolean(result, result))
        best = builder.select(compare(builder, (value, best)), value, best)
    return best


# Numba has these in Python, and would compile them the slow way, once for each set of types.
numba_internals.SUBSTITUTES.update(
    {
        min: intrinsic(_widest, functools.partial(_emit_best, operator.lt)),
        max: intrinsic(_widest, functools.partial(_emit_best, operator.gt)),
        int: intrinsic(lambda _: types.int64, functools.partial(_emit_best, None)),
        float: intrinsic(lambda _: types.float64, functools.partial(_emit_best, None)),
    }
)
