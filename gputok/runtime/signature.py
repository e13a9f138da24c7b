"""How a launch's arguments become a block of 64-bit words, and what identifies a build.

    block:  | first | stop | next function | next block | meter | arguments... |

The kernel runs for each item from `first` up to `stop`, then calls the next function of its
program, if any. An int takes one word and a tensor one (its address), or two in a
checked build (its address and its length). NamedTuples are laid out field by field.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeAlias

import numpy as np
import torch

from gputok.runtime.language import DEVICE_FUNCTIONS

FIRST, STOP, NEXT_FUNCTION, NEXT_BLOCK, METER, HEADER = range(6)

# A checked build's meter: the count of accesses out of bounds, and the aligned space that they
# are sent to instead.
FAULTS, SINK, METER_WORDS = 0, 8, 16

# `int`, a tensor's dtype, or (a tuple's class, the signatures of its fields...).
Signature: TypeAlias = Any

_CONSTANTS = int, float, str, NoneType, np.generic, torch.dtype


def flatten(value: tuple[Any, ...], words: list[int], checked: bool = False) -> Signature:
    """Appends the words of a tuple of arguments, and returns its signature."""
    signature: list[Signature] = [type(value)]
    for field in value:
        if isinstance(field, int):
            words.append(field)
            signature.append(int)
        elif isinstance(field, tuple):
            signature.append(flatten(field, words, checked))
        else:
            words.append(field.data_ptr())
            signature.append(field.dtype)
            if checked:
                words.append(field.numel())
    return tuple(signature)


def leaves(signature: Signature) -> Iterator[Any]:
    """`int` or a dtype for each flattened argument."""
    for field in signature[1:]:
        yield from leaves(field) if isinstance(field, tuple) else [field]


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in nested NamedTuples, by dotted name."""
    if isinstance(value, torch.Tensor):
        yield name, value
    for field in getattr(value, "_fields", ()):
        yield from named_tensors(getattr(value, field), f"{name}.{field}")


def moved(value: Any, device: torch.device) -> Any:
    """Nested NamedTuples with every tensor on `device`."""
    if hasattr(value, "_fields"):
        return type(value)(*(moved(field, device) for field in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


def digest(function: Callable[..., None], signature: Signature) -> str:
    """A hash of a kernel's code and of every function, method and constant that it can reach."""
    hasher, on_device = hashlib.sha256(), {function, *DEVICE_FUNCTIONS}
    seen: dict[object, int] = {}

    def visit(value: object, names: tuple[str, ...] = (), depth: int = 2) -> None:
        """`names` are the attributes that code might read of a module or a class: `utf8.encode`."""
        if isinstance(value, tuple):
            hasher.update(b"(%d" % len(value))
            for part in (type(value), *value) if hasattr(value, "_fields") else value:
                visit(part, names, depth)
        elif isinstance(value, functools.partial):
            visit(("partial", value.func, value.args, *value.keywords.items()), names, depth)
        elif isinstance(value, MethodType):
            visit(("method", value.__func__, value.__self__), names, depth)
        elif isinstance(value, BuiltinFunctionType | FunctionType) and value not in on_device:
            visit(value.__qualname__)  # An intrinsic, or a function of the host that only shares a name.
        elif isinstance(value, FunctionType | type):
            hasher.update(b"#%d" % seen.get(value, -1))
            if value not in seen:
                seen[value] = len(seen)
                (visit_class if isinstance(value, type) else visit_function)(value)
        elif isinstance(value, _CONSTANTS):
            hasher.update(repr(value).encode() + b",")
        if isinstance(value, ModuleType | type) and depth:
            visit(tuple(getattr(value, name) for name in names if name in vars(value)), names, depth - 1)

    def visit_function(function: Any) -> None:
        code, scope = function.__code__, function.__globals__
        captured = tuple(cell.cell_contents for cell in function.__closure__ or ())
        given = captured, function.__defaults__, *(function.__kwdefaults__ or {}).items()
        constants = tuple(None if constant is function.__doc__ else constant for constant in code.co_consts)
        hasher.update(code.co_code)
        visit((function.__module__, function.__qualname__, hasattr(function, "is_outlined")))
        visit((code.co_names, code.co_varnames, constants))
        visit((given, *(scope[name] for name in code.co_names if name in scope)), code.co_names)

    def visit_class(cls: Any) -> None:
        visit((cls.__module__, cls.__qualname__, getattr(cls, "_fields", ())))
        visit(tuple(getattr(cls, "_field_defaults", {}).items()))
        for name, member in vars(cls).items():
            if isinstance(member, int | float) or (isinstance(member, FunctionType) and member in on_device):
                visit((name, member) if not name.startswith("__") else ())

    visit((function, signature))
    return hasher.hexdigest()
