"""The CPU's cache of the pieces that are too long for the piece table, or have too many ids.

entry:  | version, size, count | the piece's bytes, in whole words | its tokens |        128 bytes

A token is its id, with where it ends in the piece in its top byte. Threads share the cache as
they share the piece table, by the version.
"""

from typing import NamedTuple

from gputok.models.model import Scratch
from gputok.runtime.language import (
    I32,
    I64,
    U8,
    compare_exchange,
    device,
    load_fence,
    load_shared,
    load_word,
    low_bits,
    prefetch,
    shift_right,
    store_fence,
    store_shared,
    store_word,
    wrapping_add,
    wrapping_mul,
)
from gputok.structures.tensors import zeros

_ENTRY = 16  # Words.
_BITS = 15
MAX_LONG_BYTES = 8 * (_ENTRY - 2)
_HALVES, _END = 0x1_0000_0001, 24
_SIZE, _WRITING = 32, 1 << 40  # In the first word: the size's place, and the version's lowest bit.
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
        first, header = entry, load_shared(self.entries, entry)
        if (header >> _SIZE) & 0xFF != stop - start:
            return 0
        load_fence()
        differences, count = 0, header & 0xFF
        for at in range(start, stop, 8):
            entry += 1
            differences |= load_shared(self.entries, entry) ^ _word(text, at, stop)
        if differences:
            return 0
        for k in range(0, count, 2):
            entry += 1
            tokens = load_shared(self.entries, entry)
            store_word(ids, out + k, tokens & _IDS)
            if keep:
                store_word(ends, out + k, ((tokens >> _END) & _ENDS) + start * _HALVES)
        load_fence()
        return count * (load_shared(self.entries, first) == header)

    @device
    def remember(
        self, entry: int, text: U8, start: int, stop: int, scratch: Scratch, base: int, count: int
    ) -> None:
        first, old = entry, load_shared(self.entries, entry)
        fits, version = (
            ((stop - start + 7) >> 3) + ((count + 1) >> 1) < _ENTRY,
            wrapping_add(old & -_WRITING, _WRITING),
        )
        if fits and not old & _WRITING and compare_exchange(self.entries, first, old, version):
            store_fence()
            for at in range(start, stop, 8):
                entry += 1
                store_shared(self.entries, entry, _word(text, at, stop))
            for k in range(base, base + count, 2):
                entry += 1
                ends = wrapping_add(load_word(scratch.ends, k), -start * _HALVES) & _ENDS
                store_shared(self.entries, entry, (load_word(scratch.ids, k) & _IDS) | (ends << _END))
            store_fence()
            store_shared(
                self.entries, first, wrapping_add(version, _WRITING) | ((stop - start) << _SIZE) | count
            )


def new_long_pieces() -> LongPieces:
    return LongPieces(zeros(_ENTRY << _BITS))
