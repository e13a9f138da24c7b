"""Copies a caller's values into plain data, which is all that a template is given.

Templates come from the Hub, so they must not reach the methods of the caller's objects. And text can
be guarded only where it can be seen, so every container becomes a list, a tuple or a dict.
"""

import collections
import dataclasses
import datetime
import functools
import io
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch

from gputok.errors import InvalidTypeError, InvalidValueError

_MOST_NUMBERS = 4096  # A larger array of numbers is an image or a sound, which templates never read.
_AS_THEY_ARE = type(None), bool, int, float, datetime.date, datetime.timedelta
# How Arrow's arrays, Arrow's scalars, pydantic's models, and NumPy, pandas and torch give their data.
_EXPORTS = "to_pylist", "as_py", "model_dump", "tolist"


class Opaque:
    """Stands for an object that is not data, such as an image. It can be tested and printed."""

    def __init__(self, kind: str, text: str) -> None:
        self._kind, self._text = kind, text

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InvalidTypeError(
            f"It uses an object of type {self._kind}, but templates get plain data only. "
            "Pass strings, numbers, lists and dicts."
        )


def plain(value: Any, change: Callable[[str], str] = str) -> Any:
    """A deep copy that holds none of the caller's objects, with `change` applied to all its text."""
    try:
        return _copy(value, change)
    except RecursionError:
        raise InvalidValueError("A message, a tool or a keyword holds itself, or is too deep.") from None


def becomes_dict(value: object) -> bool:
    """Whether the copy would be a dict. Finding out uses up no iterator."""
    is_record = isinstance(value, Mapping | SimpleNamespace | np.void) or dataclasses.is_dataclass(value)
    return is_record or hasattr(type(value), "model_dump")


def noting(strings: list[str]) -> Callable[[str], str]:
    """A `change` that changes nothing, and appends each string to a list."""

    def note(text: str) -> str:
        strings.append(text)
        return text

    return note


def _copy(value: Any, change: Callable[[str], str]) -> Any:
    kind = type(value)
    if kind is dict:  # The usual case comes first, and takes its strings without a call.
        return {
            change(key) if type(key) is str else _copy(key, change): (
                change(item) if type(item) is str else _copy(item, change)
            )
            for key, item in value.items()
        }
    if isinstance(value, str):
        return change(str.__str__(value))  # A subclass, such as an enum, gives just its characters.
    if kind in _AS_THEY_ARE or (kind is datetime.datetime and value.tzinfo in (None, datetime.UTC)):
        return value
    if isinstance(value, list):
        return [_copy(item, change) for item in value]
    if isinstance(value, Mapping):
        return _copy(dict(value), change)
    if isinstance(value, tuple):
        items = (_copy(item, change) for item in value)
        return _record_type(kind._fields)(*items) if hasattr(kind, "_fields") else tuple(items)
    if isinstance(value, Opaque):
        return Opaque(value._kind, change(value._text))
    data = _data_of(value)
    return Opaque(kind.__name__, change(str(value))) if data is value else _copy(data, change)


@functools.lru_cache(maxsize=64)
def _record_type(fields: tuple[str, ...]) -> Any:
    """A named tuple with none of the methods that the caller's may have."""
    return collections.namedtuple("Record", fields, rename=True)


def _data_of(value: Any) -> Any:
    """What an object holds, one level down, or the object itself if it is not data."""
    if isinstance(value, type | bytes | bytearray | memoryview | io.IOBase) or _is_media(value):
        return value
    if isinstance(value, collections.UserString | os.PathLike):
        return str(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return (
            list(value)
            if isinstance(value, np.ndarray) and value.ndim
            else {name: value[name] for name in value.dtype.names}
        )
    if hasattr(type(value), "iterrows"):  # A pandas DataFrame.
        return value.to_dict("records")
    for name in _EXPORTS:
        if hasattr(type(value), name):
            return getattr(value, name)()
    return list(value) if isinstance(value, Collection | Iterator) else value


def _is_media(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() > _MOST_NUMBERS
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.size > _MOST_NUMBERS
