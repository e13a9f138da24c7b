"""SentencePiece's charsmap: a double-array trie from text to its replacement.

    | 4 bytes: size of the units | units, 4 bytes each | replacements, each ended by NUL |

A node's children are at `base ^ byte`. A unit holds the byte that leads to it (bits 0-7), whether
a key ends there (bit 8), and `base ^ index` (bits 10-30, shifted left by 8 if bit 9 is set). Where
a key ends, the unit at `base` has bit 31 set and the offset of its replacement below that.
"""

from typing import Any, NamedTuple

import numpy as np

from gputok.errors import FormatError
from gputok.limits import MAX_GROWTH
from gputok.runtime.language import I32, I64, U8, device
from gputok.stages import utf8
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import byte_table, table
from gputok.unicode.charset import CODE_POINTS

_VALUE = 1 << 31
_LABEL, _ENDS_KEY = _VALUE | 0xFF, 1 << 8
_MAX_KEY_BYTES = 256


@device
def _offset(unit: Any) -> Any:
    return unit >> 10 << ((unit & 1 << 9) >> 6)


class Darts(NamedTuple):
    units: I64
    size: int
    replacements: U8
    ends: I32  # For each byte of `replacements`, where its replacement ends.
    longest: int  # Bytes in the longest key.

    @device
    def lookup(self, text: U8, at: int, stop: int, shortest: bool) -> tuple[int, int]:
        """Where the replacement starts and the key ends, for the longest or the shortest key."""
        found, end, base = MISSING, at, _offset(self.units[0])
        while at < stop and text[at] != 0 and base ^ text[at] < self.size:
            index = base ^ text[at]
            unit = self.units[index]
            if unit & _LABEL != text[at]:
                break
            at, base = at + 1, index ^ _offset(unit)
            if unit & _ENDS_KEY and not utf8.is_continuation(text[at]):
                found, end = self.units[base] & ~_VALUE, at
                if shortest:
                    break
        return found, end


class Survey(NamedTuple):
    darts: Darts
    growth: float  # The most that one byte can become.
    plain: frozenset[int]  # ASCII bytes that are no key and are followed by no ASCII in any.
    inner: frozenset[int]  # Bytes that occur in a key after its first.


def read_darts(data: bytes) -> Survey:
    """Parses a charsmap and checks every unit that a lookup can reach."""
    size = int.from_bytes(data[:4], "little")
    if not data:
        empty = Darts(table([0], np.int64), 0, byte_table(b""), table([0]), 0)
        return Survey(empty, 1, frozenset(range(128)), frozenset())
    if size < 4 or size % 4 or 4 + size > len(data):
        raise FormatError("The charsmap is corrupt: its trie does not fit in it.")
    units = np.frombuffer(data, "<u4", size // 4, 4).astype(np.int64)
    texts = np.frombuffer(data[4 + size :] + b"\0", np.uint8)
    try:
        texts.tobytes().decode()
    except UnicodeDecodeError:
        raise FormatError("The charsmap is corrupt: a replacement is not UTF-8.") from None
    index, labels = np.arange(len(units)), units & _LABEL
    nodes = index[(labels > 0) & (labels < 256)]
    parents, bases = nodes ^ labels[nodes], index ^ _offset(units)

    def children(level: np.ndarray) -> np.ndarray:
        return nodes[np.isin(parents, bases[level])]

    levels = [nodes[parents == bases[0]]]
    while len(levels[-1]):
        if len(levels) > _MAX_KEY_BYTES:
            raise FormatError(f"The charsmap is corrupt: a key is over {_MAX_KEY_BYTES} bytes long.")
        levels.append(children(levels[-1]))

    reached, unfinished = np.concatenate(levels), levels[-1]
    for lead in (0xF0, 0xE0, 0xC0):  # The nodes at least 3, 2 and 1 bytes short of a character.
        unfinished = np.concatenate([children(unfinished), reached[labels[reached] >= lead]])
    if (units[unfinished] & _ENDS_KEY).any():
        raise FormatError("The charsmap is corrupt: a key ends inside a character.")

    zeros = np.flatnonzero(texts == 0)
    growth, ends = 1.0, zeros[np.searchsorted(zeros, np.arange(len(texts)))]
    for depth, level in enumerate(levels, 1):
        leaves = bases[level[units[level] & _ENDS_KEY != 0]]
        starts = units[leaves] & ~_VALUE if (leaves < len(units)).all() else np.array([len(texts)])
        if (starts >= len(texts)).any() or (texts[starts] & 0xC0 == 0x80).any():
            raise FormatError("The charsmap is corrupt: a key has no replacement.")
        growth = max(growth, (ends[starts] - starts).max(initial=0) / depth)
    if growth > MAX_GROWTH:
        raise FormatError(f"The charsmap makes text over {MAX_GROWTH} times longer.")

    inner = np.concatenate([levels[0][:0], *levels[1:]])
    before_ascii = np.isin(bases[levels[0]], (inner ^ labels[inner])[labels[inner] < 128])
    busy = labels[levels[0][before_ascii | (units[levels[0]] & _ENDS_KEY != 0)]]
    darts = Darts(
        table(units, np.int64), len(units), byte_table(texts.tobytes()), table(ends), len(levels) - 1
    )
    plain = frozenset(range(128)) - frozenset(busy.tolist())
    return Survey(darts, growth, plain, frozenset(labels[inner].tolist()))


def walk_chars(darts: Darts) -> tuple[np.ndarray, np.ndarray]:
    """For each code point: whether it starts a key, and where its own replacement is, or MISSING."""
    units, codes = darts.units.numpy(), np.arange(CODE_POINTS)
    size = 1 + (codes >= 0x80) + (codes >= 0x800) + (codes >= 0x10000)
    starts, found = np.zeros(CODE_POINTS, bool), np.full(CODE_POINTS, MISSING)
    codes, size, base = codes[1:], size[1:], _offset(units[0])
    for k in range(4):
        bits = codes >> 6 * (size - 1 - k)
        byte = 0x80 | bits & 0x3F if k else np.where(size == 1, codes, 0xF00 >> size & 0xF0 | bits)
        index = np.minimum(base ^ byte, len(units) - 1)
        alive, base = units[index] & _LABEL == byte, index ^ _offset(units[index])
        done, going = alive & (size == k + 1), alive & (size > k + 1)
        keys = done & (units[index] & _ENDS_KEY != 0)
        starts[codes[done]], found[codes[keys]] = True, units[base[keys]] & ~_VALUE
        codes, size, base = codes[going], size[going], base[going]
    return starts, found
