"""Reads lists of Python's integers where CPython keeps them, which is many times quicker than asking it.

    list:   | object header | size | address of the items' addresses |
    int:    | object header | size and sign | digits of 30 bits ... |

The layout is no part of Python's public API, so `_is_layout_known` tries it before it is trusted. Lists
can change, so the kernel runs without releasing the GIL.
"""

import ctypes
import functools
import sys
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import host_memory, prefetch
from gputok.runtime.signature import flatten

_TYPE, _SIZE, _ITEMS = (object.__basicsize__ + shift for shift in (-8, 0, 8))
_DIGITS = int.__basicsize__
_AHEAD = 16  # Items. The integers are all over memory.
_SAMPLE = [[0, 1, 256, 257, -100], [], [(1 << 30) - 1, -1]]


class ListLayout(NamedTuple):
    list_type: int
    int_type: int
    # The word for size and sign of an int with one digit or none. Small ones may have another.
    zero: int
    small: int
    positive: int
    small_negative: int
    negative: int


def read_id_lists(rows: object) -> tuple[np.ndarray, np.ndarray] | None:
    """Ids and offsets; or None, unless `rows` is a list of lists of plain integers below 2**30 in size."""
    return _read(rows) if type(rows) is list and _is_layout_known() else None


def _read(rows: list[object]) -> tuple[np.ndarray, np.ndarray] | None:
    offsets = array("q", bytes(8 * (len(rows) + 1)))

    def succeeds(output: int, capacity: int) -> bool:
        arguments = id(rows), len(offsets) - 1, offsets.buffer_info()[0], output, capacity
        _kernel()(array("q", (0, 1, 0, 0, 0, *_layout(), *arguments)).tobytes())
        return offsets[0] == 0

    if not succeeds(0, 0):
        return None
    ids = np.empty(offsets[-1], np.int64)
    is_read = succeeds(ids.ctypes.data, len(ids))  # Another thread may have changed the lists meanwhile.
    return (ids[: offsets[-1]], np.frombuffer(offsets, np.int64)) if is_read else None


@functools.cache
def _layout() -> ListLayout:
    tags = (ctypes.c_int64.from_address(id(value) + _SIZE).value for value in (0, 1, 1000, -1, -1000))
    return ListLayout(id(list), id(int), *tags)


def build() -> tuple[Kernel, tuple[object, ...]]:
    """The kernel, and arguments of the types that it gets."""
    return read_lists, (ListLayout(*range(len(ListLayout._fields))), 0, 0, 0, 0, 0)


@functools.cache
def _kernel() -> Callable[[bytes], None]:
    kernel, arguments = build()
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(kernel.on_host(flatten(arguments, [])).address)


@functools.cache
def _is_layout_known() -> bool:
    """No address is followed untested."""
    is_usual = sys.implementation.name == "cpython" and "t" not in getattr(sys, "abiflags", "")
    if not is_usual or ctypes.sizeof(ctypes.c_void_p) != 8 or sys.int_info.sizeof_digit != 4:
        return False
    if list.__basicsize__ != _ITEMS + 16 or ctypes.c_int64.from_address(id(_SAMPLE) + _SIZE).value != 3:
        return False
    found = _read(list(_SAMPLE))
    return found is not None and found[0].tolist() == [index for row in _SAMPLE for index in row]


@Kernel
def read_lists(
    item: int, layout: ListLayout, rows: int, count: int, ends: int, output: int, capacity: int
) -> None:
    """Puts offsets at `ends`, and ids at `output` unless that is 0. A first offset of -1 means failure."""
    offsets, ids, out = host_memory(ends, 8), host_memory(output, 8), 0
    offsets[0] = -1
    if host_memory(rows + _SIZE, 8)[0] != count:
        return
    for number in range(count):
        row = host_memory(host_memory(rows + _ITEMS, 8)[0], 8)[number]
        if host_memory(row + _TYPE, 8)[0] != layout.list_type:
            return
        size, items = host_memory(row + _SIZE, 8)[0], host_memory(host_memory(row + _ITEMS, 8)[0], 8)
        if output and out + size > capacity:
            return
        for k in range(size if output else 0):
            prefetch(host_memory(items[min(k + _AHEAD, size - 1)] + _TYPE, 8), 0)
            value = items[k]
            if host_memory(value + _TYPE, 8)[0] != layout.int_type:
                return
            tag = host_memory(value + _SIZE, 8)[0]
            if (tag == layout.positive) | (tag == layout.small):
                ids[out + k] = host_memory(value + _DIGITS, 4)[0]
            elif tag == layout.negative or tag == layout.small_negative:
                ids[out + k] = -host_memory(value + _DIGITS, 4)[0]
            elif tag == layout.zero:
                ids[out + k] = 0
            else:
                return
        out += size
        offsets[number + 1] = out
    offsets[0] = 0
