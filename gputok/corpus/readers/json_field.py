"""Takes one field's strings out of a block of JSON Lines, in one pass.

With Arrow's parser, or msgspec's, reading took over half as long as tokenizing. This checks all of the
syntax, but explains nothing: at the first line that is not plainly good it gives up, and Python's `json`
reads the block. So it may refuse too much, but never too little.

Positions are in `data`, and a function that moves along it returns the next position, or FAILED. No
value can hold a line's end, and the block is padded with those, so nothing reads past the end.
"""

import functools
import string
from typing import NamedTuple

import numpy as np
import torch

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    EACH_BYTE,
    I16,
    I64,
    LANES,
    U8,
    device,
    load_lanes,
    load_word,
    low_bits,
    lowest_bit,
    set_lanes,
    store_lanes,
    store_word,
    translate,
)
from gputok.stages.utf8 import encode, faults_in_word
from gputok.structures.tensors import byte_table, ends_of, table

PADDING = b"\n" * (2 * LANES)
FAILED = -1

_QUOTE, _BACKSLASH, _COLON, _COMMA, _NEWLINE, _SPACE, _TAB, _RETURN = b'"\\:,\n \t\r'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"{}[]"
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E = b"-+.09eE"
_TRUE, _FALSE, _NULL, _NAN, _INFINITY, _UNICODE_ESCAPE = (
    int.from_bytes(word, "little") for word in (b"true", b"false", b"null", b"NaN", b"Infinity", b"\\u")
)
_ESCAPES = dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t'))
_MOST_DEPTH = 60  # A bit of one word for each level.
_SHORTEST_RECORD = len(b'{"":""}\n')
_STRETCH = 512  # Bytes that are checked for UTF-8 together, unless all are ASCII.


class _Tables(NamedTuple):
    """Each has an entry for every byte."""

    stops: U8  # Whether it ends a plain run in a string.
    escapes: U8  # What it means after a backslash, or 0.
    digits: I16  # Its value in hexadecimal, or -1.


class _FieldPath(NamedTuple):
    """The names that lead to the field, end to end."""

    names: U8
    starts: I64
    depth: int


@device
def _is_utf8(data: U8, size: int) -> bool:
    """It reads up to eight bytes of the padding, which end any character that was left open."""
    faults = faults_in_word(0, load_word(data, 0))
    for start in range(8, size + 1, _STRETCH):
        words, seen = (min(_STRETCH, size + 1 - start) + 7) >> 3, load_word(data, start - 8)
        for k in range(words):
            seen |= load_word(data, start + 8 * k)
        for k in range(words if seen & ~(0x7F * EACH_BYTE) else 0):
            faults |= faults_in_word(load_word(data, start + 8 * k - 8), load_word(data, start + 8 * k))
    return faults == 0


@device
def _after_spaces(data: U8, at: int) -> int:
    while data[at] == _SPACE or data[at] == _TAB or data[at] == _RETURN:
        at += 1
    return at


@device
def _escaped_unit(data: U8, at: int, tables: _Tables) -> int:
    """The value of a \\uXXXX, or a negative number if there is none."""
    high = (tables.digits[data[at + 2]] << 12) | (tables.digits[data[at + 3]] << 8)
    value = high | (tables.digits[data[at + 4]] << 4) | tables.digits[data[at + 5]]
    return value if (load_word(data, at) & 0xFFFF) == _UNICODE_ESCAPE else -1


@device
def _copy_string(data: U8, at: int, tables: _Tables, out: U8, end: int) -> tuple[int, int]:
    """From after its opening quote. It is written at `end`, and the new end is returned too."""
    while True:
        if data[at] != _BACKSLASH:
            lanes = load_lanes(data, at)
            store_lanes(out, end, lanes)
            stops = set_lanes(translate(tables.stops, lanes))
            if stops == 0:
                at, end = at + LANES, end + LANES
                continue
            at, end = at + lowest_bit(stops), end + lowest_bit(stops)
            if data[at] != _BACKSLASH:
                return (at + 1 if data[at] == _QUOTE else FAILED), end
        if tables.escapes[data[at + 1]]:
            out[end] = tables.escapes[data[at + 1]]
            at, end = at + 2, end + 1
            continue
        code = _escaped_unit(data, at, tables)
        if (code >> 11) == (0xD800 >> 11):
            at += 6
            second = _escaped_unit(data, at, tables)
            is_pair = code < 0xDC00 <= second < 0xE000
            code = 0x10000 + ((code & 0x3FF) << 10) + (second & 0x3FF) if is_pair else -1
        if code < 0:
            return FAILED, end
        word, size = encode(code)
        store_word(out, end, word)
        at, end = at + 6, end + size
        if data[at] == _SPACE:  # Between escaped words, it is not worth a vector.
            out[end] = _SPACE
            at, end = at + 1, end + 1


@device
def _after_digits(data: U8, start: int) -> int:
    at = start
    while _ZERO <= data[at] <= _NINE:
        at += 1
    return at if at > start else FAILED


@device
def _after_atom(data: U8, at: int) -> int:
    """A number or a word. Python also writes and reads NaN and Infinity."""
    word = load_word(data, at)
    if (word & low_bits(32)) == _TRUE or (word & low_bits(32)) == _NULL:
        return at + 4
    if (word & low_bits(40)) == _FALSE:
        return at + 5
    if (word & low_bits(24)) == _NAN:
        return at + 3
    at += data[at] == _MINUS
    if load_word(data, at) == _INFINITY:
        return at + 8
    at = at + 1 if data[at] == _ZERO else _after_digits(data, at)
    if at != FAILED and data[at] == _POINT:
        at = _after_digits(data, at + 1)
    if at != FAILED and (data[at] == _LOWER_E or data[at] == _UPPER_E):
        at = _after_digits(data, at + 1 + (data[at + 1] == _PLUS or data[at + 1] == _MINUS))
    return at


@device
def _is_name(path: _FieldPath, level: int, out: U8, start: int, end: int) -> bool:
    first = path.starts[level]
    if end - start != path.starts[level + 1] - first:
        return False
    for k in range(end - start):
        if out[start + k] != path.names[first + k]:
            return False
    return True


@device
def _closing(objects: int) -> int:
    return _CLOSE_OBJECT if objects & 1 else _CLOSE_LIST


@device
def _read_record(data: U8, at: int, path: _FieldPath, tables: _Tables, out: U8, end: int) -> tuple[int, int]:
    """Adds the field's text to `out`. Keys and other strings are written there too, but not kept.

    Each turn reads one value, with its key if it is in an object. Bit 0 of `objects` says whether it is,
    and the higher bits say so for the levels around it. The outer `on_path` levels lead to the field.
    """
    depth = objects = on_path = names_found = 0
    while True:
        is_wanted = depth == 0
        if objects & 1:
            if data[at] != _QUOTE:
                return FAILED, end
            at, stop = _copy_string(data, at + 1, tables, out, end)
            if at == FAILED or data[_after_spaces(data, at)] != _COLON:
                return FAILED, end
            at = _after_spaces(data, _after_spaces(data, at) + 1)
            is_wanted = depth == on_path and _is_name(path, depth - 1, out, end, stop)
            names_found += is_wanted
            if is_wanted and names_found != depth:  # The key stands twice.
                return FAILED, end
        first = data[at]
        if is_wanted and first != (_QUOTE if depth == path.depth else _OPEN_OBJECT):
            return FAILED, end
        if first == _QUOTE:
            at, stop = _copy_string(data, at + 1, tables, out, end)
            end = stop if is_wanted else end
        elif first == _OPEN_OBJECT or first == _OPEN_LIST:
            if depth == _MOST_DEPTH:
                return FAILED, end
            depth, objects = depth + 1, (objects << 1) | (first == _OPEN_OBJECT)
            on_path, at = on_path + is_wanted, _after_spaces(data, at + 1)
            if data[at] != _closing(objects):
                continue
        else:
            at = _after_atom(data, at)
        if at == FAILED:
            return FAILED, end
        at = _after_spaces(data, at)
        while data[at] == _closing(objects):
            depth, objects, at = depth - 1, objects >> 1, _after_spaces(data, at + 1)
            on_path = min(on_path, depth)
            if depth == 0:
                return (at if names_found == path.depth and data[at] == _NEWLINE else FAILED), end
        if data[at] != _COMMA:
            return FAILED, end
        at = _after_spaces(data, at + 1)


@Kernel
def read_json_field(
    item: int, data: U8, size: int, path: _FieldPath, tables: _Tables, out: U8, ends: I64, count: I64
) -> None:
    """Writes each record's text and where it ends, and then their `count`, which stays FAILED otherwise."""
    if not _is_utf8(data, size):
        return
    at = end = records = 0
    while at < size:
        at = _after_spaces(data, at)
        if data[at] != _NEWLINE:
            at, end = _read_record(data, at, path, tables, out, end)
            if at == FAILED:
                return
            records += 1
            ends[records] = end
        at += 1
    count[0] = records


def field_texts(data: bytearray, field: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The texts end to end, and their offsets; or None if anything is amiss. `data` ends with PADDING."""
    assert data.endswith(PADDING)
    is_nested = "." in field and f'"{field}"'.encode(errors="surrogatepass") not in data
    path = _path(tuple(field.split(".")) if is_nested else (field,))
    out, ends = np.empty(len(data), np.uint8), np.empty(len(data) // _SHORTEST_RECORD + 1, np.int64)
    ends[0], count = 0, np.array([FAILED], np.int64)
    text = torch.from_numpy(np.frombuffer(data, np.uint8))
    read_json_field(
        text, len(data) - len(PADDING), path, _tables(), *map(torch.from_numpy, (out, ends, count))
    )
    return None if count[0] == FAILED else (out[: ends[count[0]]], ends[: count[0] + 1].copy())


@functools.lru_cache(maxsize=8)
def _path(names: tuple[str, ...]) -> _FieldPath:
    spelt = [name.encode(errors="surrogatepass") for name in names]
    return _FieldPath(
        byte_table(b"".join(spelt)), table(ends_of(list(map(len, spelt))), np.int64), len(names)
    )


@functools.cache
def _tables() -> _Tables:
    digits = {ord(digit): int(digit, 16) for digit in string.hexdigits}
    return _Tables(
        stops=table([byte < _SPACE or byte in (_QUOTE, _BACKSLASH) for byte in range(256)], np.uint8),
        escapes=table([_ESCAPES.get(byte, 0) for byte in range(256)], np.uint8),
        digits=table([digits.get(byte, -1) for byte in range(256)], np.int16),
    )
