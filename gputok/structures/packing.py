"""Turns tables and specs into bytes, and back. Reading them runs no code.

    | length of the outline | outline, in JSON | the data that it points to |

The outline is a tree. A leaf is a JSON number, string, boolean or null. Any other node is a list
that starts with its kind:

    Trie(tensor([1, 2]), 7)   ["record", "gputok.structures.trie:Trie", {"nodes": ["tensor", 0], "root": 7}]

A record is a NamedTuple or a dataclass of this package, and is rebuilt without calling its class.
A long list is kept by columns. If it is a field of a dataclass, as a vocabulary is, it is unpacked
only when that field is first read.
"""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gputok.garbage import collection_paused
from gputok.structures.tensors import table

VERSION = 1
_LENGTH = 8
_LONG = 256  # Items. A shorter list stays in the outline.
_LEAVES = {type(None), bool, int, float, str}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
_INT32 = np.iinfo(np.int32)
_UNREAD = "unread "  # Before a field's name, it is the key of the function that unpacks that field.


class UnpackableError(Exception):
    """A value is of a type that the format lacks, or names a class that this process lacks."""


def pack(value: Any, known: Sequence[Any] = ()) -> bytes:
    """`known` are objects within the value that are left out, because `unpack` is given them too."""
    packer = _Packer(known)
    with collection_paused():
        root = packer.node(value)
    outline = json.dumps([VERSION, packer.places, root], separators=(",", ":")).encode()
    return b"".join([len(outline).to_bytes(_LENGTH, "little"), outline, *packer.data])


def unpack(packed: bytes | memoryview, known: Sequence[Any] = ()) -> Any:
    """The bytes must be `pack`'s, undamaged."""
    view = memoryview(packed)
    end = _LENGTH + int.from_bytes(view[:_LENGTH], "little")
    with collection_paused():
        version, places, root = json.loads(bytes(view[_LENGTH:end]))
        if version != VERSION:
            raise UnpackableError(f"format {version}")
        return _Unpacker(view[end:], places, known).value(root)


class _Packer:
    def __init__(self, known: Sequence[Any]) -> None:
        self.data: list[bytes] = []
        self.places: list[tuple[int, str, tuple[int, ...]]] = []  # Each array's offset, dtype and shape.
        self._size = 0
        # By id, so that a tensor which two tables share is still shared afterwards.
        self._nodes: dict[int, Any] = {id(value): ["known", number] for number, value in enumerate(known)}

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in _LEAVES:
            return value
        if isinstance(value, np.number | np.bool_):
            return self.node(value.item())
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if kind is torch.Tensor:
            return self._nodes.setdefault(id(value), ["tensor", self._place(value.numpy())])
        if kind is np.ndarray and not value.dtype.hasobject:
            return ["array", self._place(value)]
        if kind is bytes:
            return ["bytes", self._place(np.frombuffer(value, np.uint8))]
        if kind is dict:
            return ["dict", len(value), self._items(list(value)), self._items(list(value.values()))]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, len(value), self._items(list(value))]
        name = f"{kind.__module__}:{kind.__qualname__}"
        if _record_class(name) is not kind:
            raise UnpackableError(name)
        fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
        return ["record", name, {field: self.node(item) for field, item in fields.items()}]

    def _items(self, items: Sequence[Any]) -> Any:
        kinds = set(map(type, items)) if len(items) >= _LONG else set()
        if kinds == {int} and _INT32.min <= min(items) and max(items) <= _INT32.max:
            return ["numbers", self._place(np.array(items, np.int32))]
        if kinds == {float}:
            return ["numbers", self._place(np.array(items, np.float64))]
        if kinds and kinds <= _LEAVES:
            text = json.dumps(items, ensure_ascii=False).encode(errors="surrogatepass")
            return ["json", self._place(np.frombuffer(text, np.uint8))]
        if kinds == {tuple} and items[0] and len(set(map(len, items))) == 1:
            return ["columns", *(self._items([item[k] for item in items]) for k in range(len(items[0])))]
        return ["nodes", *map(self.node, items)]

    def _place(self, array: np.ndarray) -> int:
        self.places.append((self._size, array.dtype.str, array.shape))
        self.data.append(array.tobytes())
        self._size += array.nbytes
        return len(self.places) - 1


class _Unpacker:
    def __init__(self, data: memoryview, places: list[Any], known: Sequence[Any]) -> None:
        self._data, self._places, self._known = data, places, known
        self._tensors: dict[int, torch.Tensor] = {}

    def value(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        match node:
            case ["record", name, fields]:
                return self._record(_record_class(name), fields)
            case ["tensor", place]:
                if place not in self._tensors:  # A copy, in memory as aligned as a built table's.
                    array = self._array(place)
                    self._tensors[place] = table(array, array.dtype.type)[: array.size].view(array.shape)
                return self._tensors[place]
            case ["array", place]:
                return self._array(place).copy()
            case ["bytes", place]:
                return self._array(place).tobytes()
            case ["known", number]:
                return self._known[number]
            case ["dict", _, keys, values]:
                return dict(zip(self._items(keys), self._items(values)))
        return _COLLECTIONS[node[0]](self._items(node[2]))

    def _items(self, node: Any) -> Any:
        kind, *parts = node
        if kind == "numbers":
            return self._array(parts[0]).tolist()
        if kind == "json":
            return json.loads(self._array(parts[0]).tobytes())
        return zip(*map(self._items, parts)) if kind == "columns" else map(self.value, parts)

    def _array(self, place: int) -> np.ndarray:
        offset, dtype, shape = self._places[place]
        return np.frombuffer(self._data, dtype, int(np.prod(shape)), offset).reshape(shape)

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
    if type(node) is not list:
        return False
    return node[0] == "array" or (node[0] in ("dict", *_COLLECTIONS) and node[1] >= _LONG)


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
