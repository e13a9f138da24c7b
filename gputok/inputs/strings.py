"""Reads Python's strings where CPython keeps them. Nothing else in gputok knows that layout.

    tuple:   | object header | size | ... | address of each item |
    string:  | object header | length | hash | bit fields | ... | code units |

The layout is no part of Python's public API, and a C compiler is free to pack the bit fields
otherwise. So `layout_is_known` tries it on some strings before it is trusted.
"""

import ctypes
import functools
import sys

import torch

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, host_memory
from gputok.structures.tensors import CPU

# The columns of a row's entry, which `rows` describes, and the widths that are not a count of bytes.
ADDRESS, COUNT, WIDTH, WEIGHT, ENTRY = range(5)
ASCII, UTF8 = 0, -1

_ITEMS = tuple.__basicsize__
_TYPE, _LENGTH, _FLAGS = object.__basicsize__ - 8, object.__basicsize__, object.__basicsize__ + 16
_ASCII_DATA, _OTHER_DATA = sys.getsizeof("") - 1, sys.getsizeof("\xe9\xe9".upper()) - 3
_KIND_SHIFT = 8 if "t" in getattr(sys, "abiflags", "") and sys.version_info >= (3, 14) else 2
_KIND, _COMPACT, _IS_ASCII = 7, 8, 16  # The bit fields, after that shift.

_SAMPLES = {"": ASCII, "a": ASCII, "plain text": ASCII, "é": 1, "café": 1, "日本語": 2, "a🙂b": 4}
_CODECS = {ASCII: "ascii", 1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


def describe(strings: tuple[object, ...]) -> tuple[torch.Tensor, int]:
    """An entry for each string, and their total weight: or -1, unless all are plain strings."""
    end = ENTRY * len(strings)
    table = torch.empty(end + 1, dtype=torch.int64, device=CPU)
    describe_strings(id(strings), len(strings), id(str), table)
    return table, ctypes.c_int64.from_address(table.data_ptr() + 8 * end).value


@functools.cache
def layout_is_known() -> bool:
    """Whether `describe` is right about strings of every width. No address is followed untested."""
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return False
    # Copies, since a literal may be interned, which sets other bits. One is interned on purpose.
    strings = (*("".join(list(text)) for text in _SAMPLES), sys.intern("plain text"))
    if list((ctypes.c_uint64 * len(strings)).from_address(id(strings) + _ITEMS)) != list(map(id, strings)):
        return False
    table, weight = describe(strings)
    return weight >= 0 and all(map(_is_entry_of, strings, table[:-1].view(-1, ENTRY).tolist()))


def _is_entry_of(text: str, entry: list[int]) -> bool:
    units = text.encode(_CODECS[_SAMPLES[text]])
    return (
        (entry[COUNT], entry[WIDTH]) == (len(text), _SAMPLES[text])
        and id(text) < entry[ADDRESS] < id(text) + sys.getsizeof(text) - len(units)
        and ctypes.string_at(entry[ADDRESS], len(units)) == units
    )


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
        table[ENTRY * row + WIDTH] = ASCII if flags & _IS_ASCII else flags & _KIND
        table[ENTRY * row + COUNT], table[ENTRY * row + WEIGHT] = length, weight
    table[ENTRY * count] = weight
