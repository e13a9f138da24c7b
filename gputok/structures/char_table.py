"""A value for every code point, in two levels so that alike blocks are stored once."""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, device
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


def membership(chars: CharSet) -> np.ndarray:
    """1 for each code point in the set, and 0 for the others."""
    runs = np.diff([0, *chars.edges, CODE_POINTS])
    return np.repeat(np.arange(len(runs), dtype=np.int32) % 2, runs)
