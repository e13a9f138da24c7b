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
    return (unit >> 10) << ((unit & (1 << 9)) >> 6)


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


class Charsmap(NamedTuple):
    darts: Darts
    growth: float  # The most that one byte can become.
    plain: frozenset[int]  # ASCII bytes that are no key and are followed by no ASCII in any.
    inner: frozenset[int]  # Bytes that occur in a key after its first.


def read_darts(data: bytes) -> Charsmap:
    """Parses a charsmap and checks every unit that a lookup can reach."""
    size = int.from_bytes(data[:4], "little")
    if not data:
        empty = Darts(table([0], np.int64), 0, byte_table(b""), table([0]), 0)
        return Charsmap(empty, 1, frozenset(range(128)), frozenset())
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
    keyed = labels[levels[0][before_ascii | (units[levels[0]] & _ENDS_KEY != 0)]]
    darts = Darts(
        table(units, np.int64), len(units), byte_table(texts.tobytes()), table(ends), len(levels) - 1
    )
    plain = frozenset(range(128)) - frozenset(keyed.tolist())
    return Charsmap(darts, growth, plain, frozenset(labels[inner].tolist()))


class KeyStarts(NamedTuple):
    """How a charsmap's keys begin."""

    firsts: np.ndarray  # The code points that start a key of several characters.
    seconds: np.ndarray  # Those that come second in one.
    replaced: dict[int, str]  # What each character that is a key by itself becomes.


def key_starts(darts: Darts) -> KeyStarts:
    units, texts, ends = darts.units.numpy(), darts.replacements.numpy().tobytes(), darts.ends.numpy()
    _, codes, nodes = _next_chars(units, _offset(units[:1]))
    bases, is_key = nodes ^ _offset(units[nodes]), units[nodes] & _ENDS_KEY != 0
    distinct = np.unique(bases)
    parents, seconds, _ = _next_chars(units, distinct)
    starts = units[bases[is_key]] & ~_VALUE
    places = zip(codes[is_key].tolist(), starts.tolist(), ends[starts].tolist())
    replaced = {code: texts[start:end].decode() for code, start, end in places}
    return KeyStarts(codes[np.isin(bases, distinct[parents])], np.unique(seconds), replaced)


def _next_chars(units: np.ndarray, bases: np.ndarray) -> tuple[np.ndarray, ...]:
    """Every character that leads on from one of the bases: which base, its code point, and its last unit."""

    def children(bases: np.ndarray, low: int, high: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        places = bases[:, None] ^ np.arange(low, high)
        is_child = (places < len(units)) & (units.take(places, mode="clip") & _LABEL == np.arange(low, high))
        rows, columns = np.nonzero(is_child)
        return rows, columns, places[rows, columns]

    found = []
    for tail, (low, high) in enumerate(((0x00, 0x80), (0xC0, 0xE0), (0xE0, 0xF0), (0xF0, 0xF8))):
        parents, codes, nodes = children(bases, low, high)
        for _ in range(tail):
            rows, bits, nodes = children(nodes ^ _offset(units[nodes]), 0x80, 0xC0)
            parents, codes = parents[rows], (codes[rows] << 6) | bits
        is_char = (codes >= (1, 0x80, 0x800, 0x10000)[tail]) & (codes < CODE_POINTS)
        found.append((parents[is_char], codes[is_char], nodes[is_char]))
    return tuple(map(np.concatenate, zip(*found)))
