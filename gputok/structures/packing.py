"""Turns tables and specs into bytes, and back. Reading them runs no code.

The bytes are a safetensors file of the value's arrays, with one more that holds its outline as
MessagePack. The outline is a tree. A leaf is a number, a string, bytes, a boolean or None. Any other
node is a list that starts with its kind:

    Trie(tensor([1, 2]), 7)   ["record", "gputok.structures.trie:Trie", {"nodes": ["tensor", "0"], "root": 7}]

A record is a NamedTuple or a dataclass of this package, and is rebuilt without calling its class.
A long collection of leaves is a message of its own. If it is a field of a dataclass, as a vocabulary is,
it is decoded only when that field is first read.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import torch

from gputok.garbage import collection_paused
from gputok.structures.tensors import table

_OUTLINE = "outline"
_LONG = 256  # Items.
_LEAVES = {type(None), bool, int, float, str, bytes}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set, frozenset, dict)}
_UNREAD = "unread "  # Before a field's name, it is the key of the function that unpacks that field.


class UnpackableError(Exception):
    """A value is one that the format lacks, or names a class that this process lacks."""


def pack(value: Any, known: Sequence[Any] = ()) -> bytes:
    """`known` are objects within the value that are left out, because `unpack` is given them too."""
    packer = _Packer(known)
    try:
        with collection_paused():
            outline = msgspec.msgpack.encode(packer.node(value))
    except (OverflowError, UnicodeEncodeError) as error:  # Over 64 bits, or a lone surrogate.
        raise UnpackableError(error) from error
    return safetensors.numpy.save(packer.arrays | {_OUTLINE: np.frombuffer(outline, np.uint8)})


def unpack(packed: bytes, known: Sequence[Any] = ()) -> Any:
    """The bytes must be `pack`'s, undamaged."""
    arrays = safetensors.numpy.load(packed)
    with collection_paused():
        return _Unpacker(arrays, known).value(msgspec.msgpack.decode(arrays.pop(_OUTLINE).data))


class _Packer:
    def __init__(self, known: Sequence[Any]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        # By id, so that a tensor which two tables share is still shared afterwards.
        self._nodes: dict[int, Any] = {id(value): ["known", number] for number, value in enumerate(known)}

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in _LEAVES:
            return value
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if kind is torch.Tensor:
            return self._nodes.setdefault(id(value), ["tensor", self._name(value.numpy())])
        if kind is np.ndarray and value.dtype.kind in "biuf":
            return ["array", self._name(value)]
        if kind in _COLLECTIONS.values():
            items = [*value, *value.values()] if kind is dict else value
            if len(value) >= _LONG and set(map(type, items)) <= _LEAVES:
                message = np.frombuffer(msgspec.msgpack.encode(value), np.uint8)
                return ["leaves", kind.__name__, self._name(message)]
            return [kind.__name__, *map(self.node, value.items() if kind is dict else value)]
        name = f"{kind.__module__}:{kind.__qualname__}"
        if _record_class(name) is not kind:
            raise UnpackableError(name)
        fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
        return ["record", name, {field: self.node(item) for field, item in fields.items()}]

    def _name(self, array: np.ndarray) -> str:
        self.arrays[name := str(len(self.arrays))] = np.asarray(array, order="C")
        return name


class _Unpacker:
    def __init__(self, arrays: dict[str, np.ndarray], known: Sequence[Any]) -> None:
        self._arrays, self._known = arrays, known
        self._tensors: dict[str, torch.Tensor] = {}

    def value(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        match node:
            case ["record", name, fields]:
                return self._record(_record_class(name), fields)
            case ["tensor", name]:
                if name not in self._tensors:  # A copy, in memory as aligned as a built table's.
                    array = self._arrays.pop(name)
                    self._tensors[name] = table(array, array.dtype.type)[: array.size].view(array.shape)
                return self._tensors[name]
            case ["array", name]:
                return self._arrays[name]
            case ["known", number]:
                return self._known[number]
            case ["leaves", kind, name]:
                return msgspec.msgpack.decode(self._arrays[name].data, type=_COLLECTIONS[kind])
        return _COLLECTIONS[node[0]](map(self.value, node[1:]))

    def _record(self, kind: Any, fields: dict[str, Any]) -> Any:
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(self.value, fields.values()))
        # A subclass would upset a dataclass that compares its fields, but not one that goes by identity.
        later = (
            {name for name, node in fields.items() if _is_long(node)} if kind.__eq__ is object.__eq__ else ()
        )
        record = object.__new__(_with_lazy_fields(kind) if later else kind)
        for name, node in fields.items():
            if name in later:
                vars(record)[_UNREAD + name] = functools.partial(self.value, node)
            else:
                vars(record)[name] = self.value(node) if type(node) is list else node
        return record


def _is_long(node: Any) -> bool:
    return type(node) is list and (node[0] == "leaves" or len(node) > _LONG)


@functools.cache
def _record_class(name: str) -> type:
    """Only among the modules that this package has imported already."""
    module, _, inside = name.partition(":")
    found: Any = vars(sys.modules[module]).get(inside) if module in sys.modules else None
    is_record = isinstance(found, type) and (dataclasses.is_dataclass(found) or hasattr(found, "_fields"))
    if not is_record or not found.__module__.startswith("gputok."):
        raise UnpackableError(name)
    return found


@dataclasses.dataclass(frozen=True)
class _LazyField:
    """Python asks it only for as long as the record's own dict lacks the field."""

    name: str

    def __get__(self, record: Any, owner: type) -> Any:
        if record is None:
            return self
        read: Callable[[], Any] = vars(record)[_UNREAD + self.name]
        with collection_paused():
            return vars(record).setdefault(self.name, read())


@functools.cache
def _with_lazy_fields(kind: type) -> type:
    return type(kind.__name__, (kind,), {f.name: _LazyField(f.name) for f in dataclasses.fields(kind)})
