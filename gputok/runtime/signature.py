"""How a launch's arguments become a block of 64-bit words, and what identifies a build.

    block:  | first | stop | next function | next block | meter | arguments... |

The kernel runs for each item from `first` up to `stop`, then calls the next function of its
program, if any. An int takes one word and a tensor one (its address), or two in a
checked build (its address and its length). NamedTuples are laid out field by field.
"""

import hashlib
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import torch

from gputok.runtime.language import DEVICE_FUNCTIONS

FIRST, STOP, NEXT_FUNCTION, NEXT_BLOCK, METER, HEADER = range(6)

# A checked build's meter: the count of accesses out of bounds, and the aligned space that they
# are sent to instead.
FAULTS, SINK, METER_WORDS = 0, 8, 16

# `int`, a tensor's dtype, or (a tuple's class, the signatures of its fields...).
Signature: TypeAlias = Any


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
    hasher, seen, on_device = hashlib.sha256(), set(), set(DEVICE_FUNCTIONS)

    def visit(value: Any, scope: dict[str, Any]) -> None:
        if isinstance(value, tuple):
            hasher.update(b"(%d" % len(value))
            for part in value:
                visit(part, scope)
        elif isinstance(value, CodeType):
            hasher.update(value.co_code + repr(value.co_names).encode())
            visit(value.co_consts, scope)
            visit(tuple(_reachable(scope, value.co_names)), scope)
        elif isinstance(value, FunctionType | type):
            hasher.update(f"{value.__module__}.{value.__qualname__}".encode())
            if value not in seen:
                seen.add(value)
                visit(contents(value), getattr(value, "__globals__", {}))
        elif isinstance(value, int | float | torch.dtype):
            hasher.update(repr(value).encode() + b",")

    def contents(value: Any) -> Any:
        if isinstance(value, FunctionType):
            captured = tuple(cell.cell_contents for cell in value.__closure__ or ())
            return value.__code__, value.__defaults__, captured, hasattr(value, "is_outlined")
        hasher.update(repr(getattr(value, "_fields", ())).encode())
        members = vars(value).values()
        return tuple(m for m in members if isinstance(m, FunctionType) and m in on_device)

    visit((function, signature), {})
    return hasher.hexdigest()


def _reachable(scope: dict[str, Any], names: tuple[str, ...], depth: int = 2) -> Iterator[Any]:
    """What code that uses these names can get from a scope, or through a module in it: `utf8.encode`."""
    for value in (scope[name] for name in names if name in scope):
        if not isinstance(value, ModuleType):
            yield value
        elif depth:
            yield from _reachable(vars(value), names, depth - 1)
