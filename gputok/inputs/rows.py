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

from gputok.compile.cuts import Cuts
from gputok.errors import InvalidTypeError
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, device, host_memory
from gputok.runtime.schedule import CPU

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

    def entries(self) -> np.ndarray:
        return self.table.numpy()[: ENTRY * self.size].reshape(-1, ENTRY)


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


@device
def _unit(table: I64, entry: int, index: int) -> int:
    address, width = table[entry + ADDRESS], table[entry + WIDTH]
    if width < 2:
        return host_memory(address, 1)[index]
    return host_memory(address, 2)[index] if width == 2 else host_memory(address, 4)[index]


@device
def _is_among(letters: int, unit: int) -> bool:
    return 0 <= unit - 0x61 < 26 and letters >> unit - 0x61 & 1 != 0


@device
def _nearest_cut(table: I64, entry: int, cuts: Cuts, at: int, step: int, reach: int) -> int:
    """Goes along a row, by `step`, to a cut's space; or gives -1 if none is within reach."""
    stop = at + step * reach
    while at != stop and 0 < at < table[entry + COUNT] - 2:
        if (
            _unit(table, entry, at) == 0x20
            and _is_among(cuts.before, _unit(table, entry, at - 1))
            and _is_among(cuts.after, _unit(table, entry, at + 1))
            and _is_among(-1, _unit(table, entry, at + 2))
        ):
            return at
        at += step
    return -1


@Kernel
def seek_cuts(item: int, table: I64, cuts: Cuts, row: int, places: I64, count: int, reach: int) -> None:
    """Moves each place in the row on to its nearest cut."""
    for k in range(count):
        places[k] = _nearest_cut(table, ENTRY * row, cuts, places[k], 1, reach)


@Kernel
def shorten_rows(
    item: int, table: I64, count: int, cuts: Cuts, units: int, reach: int, keep_end: int, out: I64
) -> None:
    """Fills `out` with the new table, its total weight, how many rows were cut, and which."""
    weight, listed = 0, 0
    for row in range(count):
        entry = ENTRY * row
        start, stop, width = 0, table[entry + COUNT], table[entry + WIDTH]
        if stop > units + units // 4:
            cut = _nearest_cut(
                table, entry, cuts, stop - units if keep_end else units, 1 - 2 * keep_end, reach
            )
            if cut > 0:
                start, stop = (cut - 1, stop) if keep_end else (0, cut)
                out[ENTRY * count + 2 + listed], listed = row, listed + 1
        weight += stop - start + 1
        out[entry + ADDRESS], out[entry + WIDTH] = table[entry + ADDRESS] + start * max(width, 1), width
        out[entry + COUNT], out[entry + WEIGHT] = stop - start, weight
    out[ENTRY * count], out[ENTRY * count + 1] = weight, listed


def narrowed(entries: np.ndarray, starts: Any, stops: Any) -> np.ndarray:
    """Entries for the units [start, stop) of each row."""
    parts = entries.copy()
    parts[:, ADDRESS] += starts * np.maximum(entries[:, WIDTH], 1)
    parts[:, COUNT] = stops - starts
    return parts


def first_unit(rows: HostRows, row: int) -> int:
    """The first character of a row, which must be ASCII."""
    return ctypes.c_uint8.from_address(int(rows.entries()[row, ADDRESS])).value
