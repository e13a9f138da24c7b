"""A batch in host memory, read where it lies: Python's strings are never copied or encoded.

    entry:  | address | count of units | width | weight of all rows up to and including this |

The width is 1, 2 or 4 for a string's code units, as CPython stores them, or UTF8 for bytes. A
row's weight is its count plus one, for its ROW byte.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok.errors import InvalidTypeError
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, host_memory
from gputok.structures.tensors import CPU

ADDRESS, COUNT, WIDTH, WEIGHT, ENTRY = range(5)
ASCII, UTF8 = 0, -1

# CPython's layout: a tuple's items, and a string's type, length, flags and compact data.
_ITEMS = tuple.__basicsize__
_TYPE, _LENGTH, _FLAGS = object.__basicsize__ - 8, object.__basicsize__, object.__basicsize__ + 16
_ASCII_DATA, _OTHER_DATA = sys.getsizeof("") - 1, sys.getsizeof("\xe9\xe9".upper()) - 3
_KIND_SHIFT = 8 if "t" in getattr(sys, "abiflags", "") and sys.version_info >= (3, 14) else 2
_COMPACT, _IS_ASCII = 8, 16


class HostRows(NamedTuple):
    table: torch.Tensor  # [rows, ENTRY], flat.
    size: int
    weight: int
    owner: Any  # Keeps the memory alive.
    trust: int = 0  # For a rendered chat: how far from each byte lies the flag that says it is trusted.

    def entries(self) -> np.ndarray:
        return self.table.numpy()[: ENTRY * self.size].reshape(-1, ENTRY)

    def with_entries(self, entries: np.ndarray) -> "HostRows":
        """Other rows, or parts of rows, in the same memory."""
        return rows_of_entries(entries, self.owner)._replace(trust=self.trust)


def rows_of_entries(entries: np.ndarray, owner: Any) -> HostRows:
    """Takes over an array of entries, and works out their weights."""
    np.cumsum(entries[:, COUNT] + 1, out=entries[:, WEIGHT])
    weight = int(entries[-1, WEIGHT]) if len(entries) else 0
    return HostRows(torch.from_numpy(entries.ravel()), len(entries), weight, owner)


def rows_of_bytes(data: torch.Tensor, offsets: np.ndarray) -> HostRows:
    """The offsets must have been checked."""
    entries = np.empty((len(offsets) - 1, ENTRY), np.int64)
    entries[:, ADDRESS] = offsets[:-1] + data.data_ptr()
    entries[:, COUNT], entries[:, WIDTH] = np.diff(offsets), UTF8
    return rows_of_entries(entries, data)


def rows_of_strings(texts: Sequence[Any]) -> HostRows:
    items = tuple(texts)
    table = torch.empty(ENTRY * len(items) + 1, dtype=torch.int64, device=CPU)
    describe_strings(id(items), len(items), id(str), table)
    weight = ctypes.c_int64.from_address(table.data_ptr() + 8 * ENTRY * len(items)).value
    if weight >= 0:
        return HostRows(table, len(items), weight, items)
    for row, item in enumerate(items):
        if not isinstance(item, str):
            raise InvalidTypeError(f"Row {row} is {type(item).__name__}, not str: {item!r:.60}")
    # A subclass, such as NumPy's, keeps its text elsewhere. Joining makes a plain string of it.
    return rows_of_strings(["".join((item, "")) for item in items])


@Kernel
def describe_strings(item: int, strings: int, count: int, str_type: int, table: I64) -> None:
    """Fills the table, and puts the total weight after it: or -1, unless all are plain strings."""
    items, weight = host_memory(strings + _ITEMS, 8), 0
    table[ENTRY * count] = -1
    for row in range(count):
        string = items[row]
        if host_memory(string + _TYPE, 8)[0] != str_type:
            return
        flags, length = (
            host_memory(string + _FLAGS, 4)[0] >> _KIND_SHIFT,
            host_memory(string + _LENGTH, 8)[0],
        )
        if not flags & _COMPACT:
            return
        weight += length + 1
        table[ENTRY * row + ADDRESS] = string + (_ASCII_DATA if flags & _IS_ASCII else _OTHER_DATA)
        table[ENTRY * row + WIDTH] = ASCII if flags & _IS_ASCII else flags & 7
        table[ENTRY * row + COUNT], table[ENTRY * row + WEIGHT] = length, weight
    table[ENTRY * count] = weight
