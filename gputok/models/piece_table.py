"""Short pieces and their ids: most of any text is found here, and never reaches the model.

    entry:  | bytes 0-7 | bytes 8-14, size | id 0, id 1, all ends | id 2, id 3, version, count |

Two entries fill a cache line. Each id has the low 20 bits of its half of a word, and a piece with a larger
id is not kept. An end is four bits, counted from the piece's start.

It is filled by encoding the vocabulary's own tokens, so it is only ever a shortcut. CUDA reads
that table. The CPU's threads share a copy that goes on learning, and forgets the older of a pair.

They need no lock. A writer first makes the version odd and the count zero, and last makes the version
even again. A reader takes an entry only if its last word is the same before and after reading the rest.
"""

from typing import NamedTuple

import numpy as np

from gputok.models.model import Scratch
from gputok.runtime.language import (
    I64,
    U8,
    compare_exchange,
    device,
    load_fence,
    load_shared,
    load_word,
    shift_right,
    store_fence,
    store_shared,
    wrapping_add,
    wrapping_mul,
)
from gputok.structures.tensors import table, zeros

MAX_BYTES, MAX_IDS = 15, 4
ENTRY = 4
_TOP_BYTE = 56
NO_KEY = -1  # As a second word.
_HALVES = 0x1_0000_0001  # Times a value, it gives a word with that value in both halves.
_ID_BITS, _END_BITS, _COUNT = 20, 4, 61
_IDS, _ENDS = ((1 << _ID_BITS) - 1) * _HALVES, ((1 << _END_BITS) - 1) * _HALVES
_WRITING = 1 << _ID_BITS  # The version's lowest bit.
_VERSION = ((1 << _COUNT) - 1) & ~_IDS


@device
def _next_version(fourth: int) -> int:
    """The carry runs through the id that lies between the version's two parts."""
    return wrapping_add(fourth | ~_VERSION, _WRITING) & _VERSION


@device
def nth_id(first: int, second: int, number: int) -> int:
    """One of the four values in two words from `unpack_ids` or `unpack_ends`."""
    return ((first if number < 2 else second) >> (32 * (number & 1))) & 0xFFFFFFFF


@device
def unpack_ids(third: int, fourth: int) -> tuple[int, int, int]:
    """From an entry's last two words: the count of ids, and the ids, two to a word."""
    return shift_right(fourth, _COUNT), third & _IDS, fourth & _IDS


@device
def unpack_ends(third: int, start: int) -> tuple[int, int]:
    """Where the tokens end, two to a word, for a piece at `start`."""
    first, second = (third >> _ID_BITS) & _ENDS, (third >> (_ID_BITS + _END_BITS)) & _ENDS
    return first + start * _HALVES, second + start * _HALVES


class PieceTable(NamedTuple):
    entries: I64
    shift: int
    masks: I64  # [size, 2]: the bytes of a key's two words that are text.

    @device
    def key(self, text: U8, start: int, size: int) -> tuple[int, int]:
        """A longer piece than MAX_BYTES gets a key that is never stored."""
        size = min(size, MAX_BYTES + 1)
        low, high = load_word(text, start), load_word(text, start + 8)
        return low & self.masks[2 * size], high & self.masks[2 * size + 1] | size << _TOP_BYTE

    @device
    def line(self, low: int, high: int) -> int:
        mixed = wrapping_mul(low, 0x5851F42D4C957F2D) ^ wrapping_mul(high, 0x2545F4914F6CDD1D)
        return 2 * ENTRY * shift_right(mixed, self.shift)

    @device
    def probe(self, line: int, low: int, high: int) -> tuple[int, int]:
        """The entry's last two words. After a miss, their count is 0."""
        entry = line + ENTRY * (self.differences(line, low, high) != 0)
        fourth = load_shared(self.entries, entry + 3)
        load_fence()
        third, differences = load_shared(self.entries, entry + 2), self.differences(entry, low, high)
        load_fence()
        return third, fourth * (differences | (load_shared(self.entries, entry + 3) ^ fourth) == 0)

    @device
    def differences(self, entry: int, low: int, high: int) -> int:
        return (load_shared(self.entries, entry) ^ low) | (load_shared(self.entries, entry + 1) ^ high)

    @device
    def learn(self, text: U8, start: int, stop: int, scratch: Scratch, base: int, count: int) -> None:
        """Keeps a piece of up to MAX_BYTES, whose MAX_IDS or fewer tokens a model has left in `scratch`."""
        entries, (low, high) = self.entries, self.key(text, start, stop - start)
        line, third, fourth, largest = self.line(low, high), 0, count << _COUNT, 0
        for k in range(count):
            token, half = scratch.ids[base + k], 32 * (k & 1)
            third |= (scratch.ends[base + k] - start) << (half + _ID_BITS + _END_BITS * (k >> 1))
            third, fourth = third | ((token * (k < 2)) << half), fourth | ((token * (k >= 2)) << half)
            largest |= token
        first, second = load_shared(entries, line + 3), load_shared(entries, line + ENTRY + 3)
        is_second = (first ^ second) & (2 * _WRITING) != 0  # The two are written in turn.
        entry, old = line + ENTRY * is_second, second if is_second else first
        if largest >> _ID_BITS or old & _WRITING or unpack_ids(*self.probe(line, low, high))[0]:
            return
        if compare_exchange(entries, entry + 3, old, _next_version(old)):
            store_fence()
            store_shared(entries, entry, low)
            store_shared(entries, entry + 1, high)
            store_shared(entries, entry + 2, third)
            store_fence()
            store_shared(entries, entry + 3, fourth | _next_version(_next_version(old)))

    def newest_first(self) -> "PieceTable":
        """Puts the later of each pair first, where CUDA looks first, and makes the other the next to go."""
        lines = self.entries.numpy().reshape(-1, 2, ENTRY)
        is_second = (lines[:, 0, 3] ^ lines[:, 1, 3]) & (2 * _WRITING) == 0
        lines[is_second] = lines[is_second, ::-1]
        lines[:, :, 3] &= ~_VERSION
        lines[:, 0, 3] |= 2 * _WRITING * (lines[:, 0, 3] != 0)
        return self

    def copy(self) -> "PieceTable":
        return self._replace(entries=table(self.entries.numpy(), np.int64))


def new_piece_table(lines: int) -> PieceTable:
    """An empty table of at least so many cache lines."""
    bits = max(lines - 1, 1).bit_length()
    masks = np.uint8(0xFF) * (np.arange(16) < np.arange(MAX_BYTES + 2)[:, None] % 16)
    return PieceTable(zeros(2 * ENTRY << bits), 64 - bits, table(masks.view(np.int64), np.int64))
