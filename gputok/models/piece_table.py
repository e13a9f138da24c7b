"""Short pieces and their ids: most of any text is found here, and never reaches the model.

    entry:  | bytes 0-7 | bytes 8-14, size | id, id | id, id and count |     two to a cache line

It is filled by encoding the vocabulary's own tokens, so it is only ever a shortcut. CUDA reads
that table. Each CPU thread has a copy that goes on learning, and forgets the older of a pair.
"""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, I64, U8, device, load_word, shift_right, wrapping_mul
from gputok.structures.tensors import table, zeros

MAX_BYTES, MAX_IDS = 15, 4
ENTRY = 4
_TOP_BYTE = 56
_PAYLOAD = (1 << _TOP_BYTE) - 1
NO_KEY = -1  # As a second word.


@device
def nth_id(first: int, second: int, number: int) -> int:
    """One of the ids that `PieceTable.probe` returned."""
    return (first if number < 2 else second) >> 32 * (number & 1) & 0xFFFFFFFF


@device
def unpack_ids(third: int, fourth: int) -> tuple[int, int, int]:
    """From an entry's last two words: the count of ids, and the ids, two to a word."""
    return fourth >> _TOP_BYTE, third, fourth & _PAYLOAD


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
    def probe(self, line: int, low: int, high: int) -> tuple[int, int, int]:
        """The count of ids, or 0 for a miss, and the ids, two to a word."""
        entries = self.entries
        entry = line + ENTRY * ((entries[line] ^ low) | (entries[line + 1] ^ high) != 0)
        found = (entries[entry] ^ low) | (entries[entry + 1] ^ high) == 0
        count, first, second = unpack_ids(entries[entry + 2], entries[entry + 3])
        return count * found, first, second

    @device
    def learn(self, low: int, high: int, ids: I32, at: int, count: int) -> None:
        entries, line = self.entries, self.line(low, high)
        if entries[line] == low and entries[line + 1] == high:
            return
        for k in range(line, line + ENTRY):
            entries[k + ENTRY] = entries[k]
        entries[line], entries[line + 1], entries[line + 2] = low, high, load_word(ids, at)
        entries[line + 3] = load_word(ids, at + 2) & _PAYLOAD | count << _TOP_BYTE

    def copy(self) -> "PieceTable":
        return self._replace(entries=table(self.entries.numpy(), np.int64))


def new_piece_table(lines: int) -> PieceTable:
    """An empty table of at least so many cache lines."""
    bits = max(lines - 1, 1).bit_length()
    masks = np.uint8(0xFF) * (np.arange(16) < np.arange(MAX_BYTES + 2)[:, None] % 16)
    return PieceTable(zeros(2 * ENTRY << bits), 64 - bits, table(masks.view(np.int64), np.int64))
