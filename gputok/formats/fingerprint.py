"""A tokenizer's fingerprint. Manifests and loader states hold it, so it must never change."""

import contextlib
import functools
import hashlib
import json
import logging
import pickle
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from gputok.formats.source import record_of, write
from gputok.spec import Spec


def fingerprint(spec: Spec) -> str:
    """A hash of a spec as it is written, and of the function that could not be."""
    written, normalizer = write(spec), spec.host_function
    record = record_of(written)
    record.pop("implied_specials", None)
    function = _name_and_code(normalizer.function) + _bound_values(normalizer.function) if normalizer else ""
    return hashlib.sha256((json.dumps(record, sort_keys=True) + function).encode() + written.data).hexdigest()


def function_digest(function: Callable[..., object]) -> str:
    """A hash of a function's name, its code and the values that it carries."""
    return hashlib.sha256((_name_and_code(function) + _bound_values(function)).encode()).hexdigest()


def _name_and_code(function: Any) -> str:
    function = getattr(function, "func", function)  # For functools.partial.
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return name + (_code(code) if code else "")


def _code(code: CodeType) -> str:
    def constant(value: Any) -> Any:
        if isinstance(value, frozenset):  # Its order changes from one process to the next.
            return sorted(map(repr, value))
        return _code(value) if isinstance(value, CodeType) else value

    return repr((code.co_code, code.co_names, list(map(constant, code.co_consts))))


def _bound_values(function: Any, within: tuple[int, ...] = ()) -> str:
    """All that a callable carries with it, or "" if that is nothing. Global variables are not its own."""
    within = (*within, id(function))
    if isinstance(function, functools.partial):
        values = [function.args, dict(sorted(function.keywords.items()))]
        return (_describe(values, within) if any(values) else "") + _bound_values(function.func, within)
    if isinstance(function, MethodType):
        return _state(function.__self__, within) + _bound_values(function.__func__, within)
    if not isinstance(function, FunctionType):
        return _state(function, within)
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return _describe(values, within) if values else ""


def _state(value: object, within: tuple[int, ...]) -> str:
    """What pickle would keep of an object, or "" if that is only its class."""
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, AttributeError, RuntimeError, pickle.PickleError):  # Such as a lock or a pattern.
        return _describe(data, within) if (data := _public_data(value)) else ""
    if isinstance(reduced, str):  # It goes by its name, as a cached function does.
        return _describe([reduced, getattr(value, "__wrapped__", None)], within)
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    parts = [
        [a for a in arguments or () if a is not type(value)],
        state,
        *(list(rest or ()) for rest in (items, pairs)),
    ]
    return _describe(parts, within) if state is not None or any(parts) else ""


def _public_data(value: object) -> dict[str, object]:
    found = {name: getattr(value, name, None) for name in dir(value) if not name.startswith("_")}
    return {name: item for name, item in found.items() if isinstance(item, str | bytes | int | float)}


def _describe(value: Any, within: tuple[int, ...]) -> str:
    """A text that is the same in every process. `within` has the ids of the objects that hold the value."""
    if value is None or isinstance(value, str | bytes | int | float):
        return ascii(value)
    if id(value) in within:
        return "..."
    if isinstance(value, type | ModuleType | logging.Logger):
        return getattr(value, "__name__", "logger")
    inside = (*within, id(value))
    if isinstance(value, np.ndarray | torch.Tensor):
        return _describe(value.tolist(), inside)
    if type(value) in (list, tuple, set, frozenset, dict):
        items = [_describe(item, inside) for item in (value.items() if type(value) is dict else value)]
        ordered = sorted(items) if isinstance(value, set | frozenset) else items
        return f"{type(value).__name__}({', '.join(ordered)})"
    return _name_and_code(value) + _bound_values(value, within)
