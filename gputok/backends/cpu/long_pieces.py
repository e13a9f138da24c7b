"""A CPU thread's cache of the pieces that are too long for its piece table, or have too many ids.

entry:  | size, count | the piece's bytes, in whole words | its tokens |        128 bytes

A token is its id, with where it ends in the piece in its top byte.
"""

from typing import NamedTuple

from gputok.models.model import Scratch
from gputok.runtime.language import (
    I32,
    I64,
    U8,
    device,
    load_word,
    low_bits,
    prefetch,
    shift_right,
    store_word,
    wrapping_add,
    wrapping_mul,
)
from gputok.structures.tensors import zeros

_ENTRY = 16  # Words.
_BITS = 15
MAX_LONG_BYTES = 8 * (_ENTRY - 2)
_HALVES, _END = 0x1_0000_0001, 24
_IDS, _ENDS = 0xFFFFFF * _HALVES, 0x7F * _HALVES


@device
def _word(text: U8, at: int, stop: int) -> int:
    return load_word(text, at) & low_bits(8 * (stop - at))


@device
def same_text(text: U8, start: int, stop: int, other: int, other_stop: int) -> bool:
    if stop - start != other_stop - other:
        return False
    while start < stop and _word(text, start, stop) == _word(text, other, other_stop):
        start, other = start + 8, other + 8
    return start >= stop


class LongPieces(NamedTuple):
    entries: I64

    @device
    def entry_for(self, text: U8, start: int, stop: int) -> int:
        mixed = 0
        for at in range(start, min(stop, start + MAX_LONG_BYTES), 8):
            mixed = wrapping_mul(mixed ^ shift_right(mixed, 32) ^ _word(text, at, stop), 0x5851F42D4C957F2D)
        return _ENTRY * shift_right(mixed, 64 - _BITS)

    @device
    def number_of(self, entry: int) -> int:
        return entry // _ENTRY

    @device
    def fetch(self, entry: int) -> None:
        prefetch(self.entries, entry)
        prefetch(self.entries, entry + _ENTRY // 2)

    @device
    def recall(
        self, entry: int, text: U8, start: int, stop: int, ids: I32, ends: I32, out: int, keep: int
    ) -> int:
        """Writes the piece's ids from `out` on, and maybe one more; and if `keep`, their ends.

        Returns their count, or 0.
        """
        header = self.entries[entry]
        if header >> 32 != stop - start:
            return 0
        differences, count = 0, header & 0xFF
        for at in range(start, stop, 8):
            entry += 1
            differences |= self.entries[entry] ^ _word(text, at, stop)
        if differences:
            return 0
        for k in range(0, count, 2):
            entry += 1
            store_word(ids, out + k, self.entries[entry] & _IDS)
            if keep:
                store_word(ends, out + k, ((self.entries[entry] >> _END) & _ENDS) + start * _HALVES)
        return count

    @device
    def remember(
        self, entry: int, text: U8, start: int, stop: int, scratch: Scratch, base: int, count: int
    ) -> None:
        if ((stop - start + 7) >> 3) + ((count + 1) >> 1) < _ENTRY:
            self.entries[entry] = ((stop - start) << 32) | count
            for at in range(start, stop, 8):
                entry += 1
                self.entries[entry] = _word(text, at, stop)
            for k in range(base, base + count, 2):
                entry += 1
                ends = wrapping_add(load_word(scratch.ends, k), -start * _HALVES) & _ENDS
                self.entries[entry] = (load_word(scratch.ids, k) & _IDS) | (ends << _END)


def new_long_pieces() -> LongPieces:
    return LongPieces(zeros(_ENTRY << _BITS))
