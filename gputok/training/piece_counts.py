"""A hash table from each distinct piece to the number of times that it occurs.

    slots     | tag, record |                             0 where empty; at most half are in use
    records   | count | size | text, in whole words |     end to end, in order of arrival

A tag is part of the piece's hash, so a probe seldom reads any record but the one that it wants.
"""

from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.program import Launcher
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    I64,
    U8,
    Ints,
    device,
    load_word,
    low_bits,
    prefetch,
    shift_right,
    store_word,
    wrapping_mul,
)

_COUNT, _SIZE, _TEXT = range(3)  # The words of a record.
_PIECES, _WORDS, _BYTES = range(3)  # What a table holds so far.
_RECORD_BITS = 40
_TAG_MASK = (1 << 23) - 1
_AHEAD = 16  # Pieces whose slots are being fetched while one is added.
_SPREAD = 0x2545F4914F6CDD1D


class Pieces(NamedTuple):
    """Piece k is `symbols[offsets[k] : offsets[k + 1]]`, and occurs `counts[k]` times."""

    symbols: Ints  # Bytes of UTF-8, or int32 ids.
    offsets: I64
    counts: I64


@device
def record_words(size: int) -> int:
    return _TEXT + (size + 7 >> 3)


@device
def _word_of(text: U8, at: int, stop: int) -> int:
    """Eight bytes of text, with zeros for those from `stop` on."""
    return load_word(text, at) & low_bits(8 * (stop - at))


@device
def _hash(text: U8, start: int, stop: int) -> int:
    hashed = wrapping_mul(_word_of(text, start, stop) ^ stop - start << 56, _SPREAD)
    at = start + 8
    while at < stop:
        hashed = wrapping_mul(hashed ^ shift_right(hashed, 29) ^ _word_of(text, at, stop), _SPREAD)
        at += 8
    return hashed


class CountTable(NamedTuple):
    slots: I64
    records: I64
    record_bytes: U8  # The same memory as `records`.
    held: I64  # _PIECES, _WORDS and _BYTES.
    slot_bits: int
    most_words: int

    @device
    def has_room(self, pieces: int, words: int) -> bool:
        has_slots = 2 * (self.held[_PIECES] + pieces) <= 1 << self.slot_bits
        return has_slots and self.held[_WORDS] + words <= self.most_words

    @device
    def first_slot(self, hashed: int) -> int:
        return shift_right(hashed, 64 - self.slot_bits)

    @device
    def text_of(self, record: int) -> tuple[int, int]:
        """Where it starts and stops in `record_bytes`."""
        return 8 * (record + _TEXT), 8 * (record + _TEXT) + self.records[record + _SIZE]

    @device
    def add(self, text: U8, start: int, stop: int, count: int) -> bool:
        """False if the piece is new and there is no room for it."""
        hashed = _hash(text, start, stop)
        slot, tag = self.first_slot(hashed), hashed >> 16 & _TAG_MASK | 1
        while self.slots[slot]:
            record = self.slots[slot] & low_bits(_RECORD_BITS)
            if self.slots[slot] >> _RECORD_BITS == tag and self.holds(record, text, start, stop):
                self.records[record + _COUNT] += count
                return True
            slot = slot + 1 & (1 << self.slot_bits) - 1
        if not self.has_room(1, record_words(stop - start)):
            return False
        self.slots[slot] = tag << _RECORD_BITS | self.append(text, start, stop, count)
        return True

    @device
    def holds(self, record: int, text: U8, start: int, stop: int) -> bool:
        if self.records[record + _SIZE] != stop - start:
            return False
        word = record + _TEXT
        while start < stop and self.records[word] == _word_of(text, start, stop):
            start, word = start + 8, word + 1
        return start >= stop

    @device
    def append(self, text: U8, start: int, stop: int, count: int) -> int:
        record, size = self.held[_WORDS], stop - start
        self.records[record + _COUNT], self.records[record + _SIZE] = count, size
        for word in range(size + 7 >> 3):
            self.records[record + _TEXT + word] = _word_of(text, start + 8 * word, stop)
        self.held[_PIECES] += 1
        self.held[_WORDS] += record_words(size)
        self.held[_BYTES] += size
        return record


@Kernel
def add_counts(item: int, source: CountTable, target: CountTable) -> None:
    """The target must have room for all of the source."""
    record = ahead = 0
    for step in range(-_AHEAD, source.held[_PIECES]):
        if ahead < source.held[_WORDS]:
            start, stop = source.text_of(ahead)
            prefetch(target.slots, target.first_slot(_hash(source.record_bytes, start, stop)))
            ahead += record_words(stop - start)
        if step >= 0:
            start, stop = source.text_of(record)
            target.add(source.record_bytes, start, stop, source.records[record + _COUNT])
            record += record_words(stop - start)


@Kernel
def list_pieces(item: int, table: CountTable, pieces: Pieces) -> None:
    record = at = pieces.offsets[0] = 0
    for piece in range(table.held[_PIECES]):
        size = table.records[record + _SIZE]
        for word in range(size + 7 >> 3):
            store_word(pieces.symbols, at + 8 * word, table.records[record + _TEXT + word])
        pieces.counts[piece], pieces.offsets[piece + 1] = table.records[record + _COUNT], at + size
        record, at = record + record_words(size), at + size


class PieceCounts:
    """Owns a table, and replaces it with a larger one when asked for room."""

    def __init__(self, launcher: Launcher, pieces: int = 1, words: int = 1) -> None:
        self._launcher = launcher
        self.table = self._new_table(pieces, words)

    def __len__(self) -> int:
        return int(self.table.held[_PIECES])

    def _new_table(self, pieces: int, words: int) -> CountTable:
        bits, records = (2 * pieces - 1).bit_length(), self._launcher.empty(words, torch.int64)
        slots, held = (torch.from_numpy(np.zeros(size, np.int64)) for size in (1 << bits, 3))
        return CountTable(slots, records, records.view(torch.uint8), held, bits, words)

    def reserve(self, pieces: int, words: int) -> None:
        """Makes room for so many more pieces, whose records take so many words."""
        old = self.table
        if not old.has_room(pieces, words):
            held = old.held.tolist()
            # Records that are not yet written take no memory, so there may as well be plenty.
            self.table = self._new_table(
                held[_PIECES] + pieces, max(4 * (held[_WORDS] + words), old.most_words)
            )
            self._launcher.launch(add_counts, 1, old, self.table)

    def take_from(self, other: "PieceCounts") -> None:
        """Adds the other's counts to these, and empties it."""
        self.reserve(len(other), int(other.table.held[_WORDS]))
        self._launcher.launch(add_counts, 1, other.table, self.table)
        other.table.slots.numpy()[:] = other.table.held.numpy()[:] = 0

    def pieces(self) -> Pieces:
        """Their bytes have eight spare ones after them, so that a word can be loaded from any."""
        pieces = Pieces(
            self._launcher.empty(int(self.table.held[_BYTES]) + 8, torch.uint8),
            self._launcher.empty(len(self) + 1, torch.int64),
            self._launcher.empty(len(self), torch.int64),
        )
        self._launcher.launch(list_pieces, 1, self.table, pieces)
        return pieces
