"""A value for every code point, in two levels so that alike blocks are stored once."""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, U8, device
from gputok.structures.tensors import table
from gputok.unicode.charset import CODE_POINTS, CharSet

_BITS = 7
_SIZE = 1 << _BITS


class CharTable(NamedTuple):
    blocks: I32  # Where each run of 128 code points starts in `values`.
    values: I32  # The first 128 are those of ASCII.

    @device
    def get(self, code: int) -> int:
        return self.values[self.blocks[code >> _BITS] + (code & _SIZE - 1)]

    def expanded(self) -> np.ndarray:
        """The value of every code point."""
        return self.values.numpy().reshape(-1, _SIZE)[self.blocks.numpy() >> _BITS].ravel()


def build_char_table(values: np.ndarray) -> CharTable:
    distinct: dict[bytes, int] = {}
    rows = values.astype(np.int32).reshape(-1, _SIZE)
    blocks = [distinct.setdefault(row.tobytes(), len(distinct) * _SIZE) for row in rows]
    return CharTable(table(blocks), table(np.frombuffer(b"".join(distinct), np.int32)))


class Utf8Table(NamedTuple):
    """The same for characters beyond ASCII, read straight from their bytes with no decoding."""

    blocks: I32  # By the low six bits of the first two bytes: where the values for the third start.
    values: I32
    astral: CharTable  # For characters of four bytes.

    @device
    def at(self, text: U8, at: int) -> int:
        lead, second, third = text[at], text[at + 1] & 0x3F, text[at + 2] & 0x3F
        if lead >= 0xF0:
            return self.astral.get(((lead & 7) << 18) | (second << 12) | (third << 6) | (text[at + 3] & 0x3F))
        return self.values[self.blocks[((lead & 0x3F) << 6) | second] + third]


def build_utf8_table(values: np.ndarray) -> Utf8Table:
    """A character of two bytes has its value in all the places of a block, whatever byte follows it."""
    distinct: dict[bytes, int] = {}
    rows = np.append(values[:0x800].repeat(64), values[:0x10000]).astype(np.int32).reshape(-1, 64)
    blocks = [distinct.setdefault(row.tobytes(), len(distinct) * 64) for row in rows]
    astral = build_char_table(np.where(np.arange(CODE_POINTS) < 0x10000, 0, values))
    return Utf8Table(table(blocks), table(np.frombuffer(b"".join(distinct), np.int32)), astral)


def membership(chars: CharSet) -> np.ndarray:
    """1 for each code point in the set, and 0 for the others."""
    runs = np.diff([0, *chars.edges, CODE_POINTS])
    return np.repeat(np.arange(len(runs), dtype=np.int32) % 2, runs)
