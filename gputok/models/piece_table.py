"""Short pieces and their ids: most of any text is found here, and never reaches the model.

    entry:  | bytes 0-7 | bytes 8-14, size | id, id | id, id and count |     two to a cache line

It is filled by encoding the vocabulary's own tokens, so it is only ever a shortcut. CUDA reads
that table. Each CPU thread has a copy that goes on learning, and forgets the older of a pair.
"""

from typing import NamedTuple

import numpy as np
import torch

from gputok.runtime.language import (
    I32,
    I64,
    U8,
    device,
    load_word,
    low_bits,
    shift_right,
    wrapping_mul,
)

MAX_BYTES, MAX_IDS = 15, 4
_ENTRY = 4
_TOP_BYTE = 56
_PAYLOAD = (1 << _TOP_BYTE) - 1


@device
def piece_key(text: U8, start: int, size: int) -> tuple[int, int]:
    """A longer piece than MAX_BYTES gets a key that is never stored."""
    size = min(size, MAX_BYTES + 1)
    low = load_word(text, start) & low_bits(8 * size)
    return low, load_word(text, start + 8) & low_bits(8 * size - 64) & _PAYLOAD | size << _TOP_BYTE


class PieceTable(NamedTuple):
    entries: I64
    shift: int

    @device
    def line(self, low: int, high: int) -> int:
        mixed = wrapping_mul(low, 0x5851F42D4C957F2D) ^ high
        mixed = wrapping_mul(mixed ^ shift_right(mixed, 32), 0x2545F4914F6CDD1D)
        return 2 * _ENTRY * shift_right(mixed, self.shift)

    @device
    def probe(self, line: int, low: int, high: int) -> tuple[int, int, int]:
        """The count of ids, or 0 for a miss, and the ids, two to a word."""
        entries = self.entries
        entry = line + _ENTRY * ((entries[line] ^ low) | (entries[line + 1] ^ high) != 0)
        found = (entries[entry] ^ low) | (entries[entry + 1] ^ high) == 0
        last = entries[entry + 3]
        return (last >> _TOP_BYTE) * found, entries[entry + 2], last & _PAYLOAD

    @device
    def learn(self, line: int, low: int, high: int, ids: I32, count: int) -> None:
        if 0 < count <= MAX_IDS and high >> _TOP_BYTE <= MAX_BYTES:
            entries = self.entries
            for k in range(line, line + _ENTRY):
                entries[k + _ENTRY] = entries[k]
            entries[line], entries[line + 1], entries[line + 2] = low, high, load_word(ids, 0)
            entries[line + 3] = load_word(ids, 2) & _PAYLOAD | count << _TOP_BYTE

    def copy(self) -> "PieceTable":
        twin = new_piece_table(self.entries.numel() // (2 * _ENTRY))
        np.copyto(twin.entries.numpy(), self.entries.numpy())
        return twin


def new_piece_table(lines: int) -> PieceTable:
    """An empty table of at least so many cache lines, in memory that NumPy asks huge pages for."""
    bits = max(lines - 1, 1).bit_length()
    memory = np.zeros(2 * _ENTRY * ((1 << bits) + 1), np.int64)
    first = -memory.ctypes.data % 64 // 8
    return PieceTable(torch.from_numpy(memory[first : first + (2 * _ENTRY << bits)]), 64 - bits)
