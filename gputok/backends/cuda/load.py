"""Copies a `Text` into a stream, and checks everything that later kernels take on trust."""

from typing import NamedTuple

from gputok.backends.cuda.state import MODE, PEAK, ROWS
from gputok.backends.cuda.tiles import STRETCH, THREADS, TILE
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    EACH_BYTE,
    I64,
    U8,
    device,
    int32,
    load_word,
    shift_right,
    wrapping_add,
    wrapping_mul,
)
from gputok.runtime.warp import WARP, atomic_max, relaxed, store_vector
from gputok.stages import utf8
from gputok.stages.stream import (
    EXTENTS,
    INVALID_OFFSETS,
    INVALID_TEXT,
    ORIGIN,
    ROW,
    ROW_BYTE,
    STATUS,
    TRUSTED,
    Stream,
)

_BEHIND = 3  # Bytes before a tile that can belong to its first character.


class TextRows(NamedTuple):
    data: U8
    offsets: I64  # Not yet checked.
    trusted: U8  # If `has_trust`: 1 for each byte of `data` that a chat template wrote.
    last: int  # The index of the last offset, which is the number of rows.
    size: int
    has_trust: int
    specials: int  # How special tokens are treated.

    @device
    def marker(self, row: int) -> int:
        """Where a row's ROW byte goes. Bad offsets give junk."""
        return wrapping_add(wrapping_add(self.offsets[row], ~self.offsets[0]), row + 1)

    @device
    def is_sound(self, row: int) -> bool:
        first, start, end = self.offsets[0], self.offsets[row], self.offsets[min(row + 1, self.last)]
        return (first >= 0) & (first <= start) & (start <= end) & (end <= self.size)

    @device
    def row_at(self, position: int) -> int:
        low, high = 0, self.last
        while low < high:
            middle = (low + high + 1) >> 1
            low, high = (middle, high) if self.marker(middle) <= position else (low, middle - 1)
        return low


@Kernel
def find_slices(item: int, rows: TextRows, weight: int, most: int, bounds: I64) -> None:
    """Cuts a batch into the fewest slices of about one size that each have about `weight` at most.

    `bounds` is [most + 1, 2]: each slice's first row and first byte. Spare ones are empty.
    """
    if item > most:
        return
    total = rows.marker(rows.last) if rows.is_sound(rows.last) else 0
    count = (total + weight - 1) // weight
    row = rows.last if item >= count else rows.row_at(total * item // count)
    row = row if item else 0
    bounds[2 * item], bounds[2 * item + 1] = row, rows.offsets[row]


@Kernel
def start_run(item: int, rows: TextRows, stream: Stream, counters: I64, count: int) -> None:
    """One block sets the state up, and clears the counters."""
    for word in range(item, count, THREADS):
        counters[word] = 0
    if item == 0:
        length = rows.marker(rows.last) + 1 if rows.is_sound(rows.last) else 0
        stream.state[STATUS], stream.state[EXTENTS] = 0 if length else INVALID_OFFSETS, 0
        stream.state[MODE], stream.state[ROWS], stream.state[PEAK] = rows.specials, rows.last, length
        stream.set_length(length)


@Kernel
def load_text(item: int, rows: TextRows, stream: Stream) -> None:
    at, length = item * TILE, stream.state[PEAK]
    if length > stream.capacity:
        return
    for row in range(item, rows.last + 1 if length else 0, -(-stream.capacity // TILE)):
        if not rows.is_sound(row):
            _fail(stream, INVALID_OFFSETS)
    if stream.has_origins and (at & -STRETCH) < length:
        for part in range(0, STRETCH, 4 * WARP):  # Neighbouring lanes write neighbouring words.
            first = (at & -STRETCH) + part + 4 * (item & (WARP - 1))
            store_vector(stream.origin, first, ((first + 1) << 32) | first, ((first + 3) << 32) | (first + 2))
    if at >= length:
        return
    row = rows.row_at(max(at - _BEHIND, 0))
    if not rows.is_sound(row):
        return
    source, end = wrapping_add(at - row - 1, rows.offsets[0]), rows.offsets[min(row + 1, rows.last)]
    if max(rows.offsets[row] + _BEHIND, 16) <= source <= min(end, rows.size - 8) - TILE:
        is_valid = _load_within_row(rows, source, stream, at)
    else:
        is_valid = _load_across_rows(rows, row, stream, at)
    if not is_valid:
        _fail(stream, INVALID_TEXT)


@device
def _fail(stream: Stream, status: int) -> None:
    atomic_max(stream.state, STATUS, status)  # Bad offsets outrank the bad text that they may cause.
    relaxed(stream.size)[0] = 0


@device
def _load_within_row(rows: TextRows, source: int, stream: Stream, at: int) -> bool:
    """For a tile with room around it, in its row and in `data`, to be read in whole words."""
    before, low, high = (
        load_word(rows.data, source - 8),
        load_word(rows.data, source),
        load_word(rows.data, source + 8),
    )
    low_marks = high_marks = 0
    if rows.has_trust:
        low_marks = (load_word(rows.trusted, source) & EACH_BYTE) * TRUSTED
        high_marks = (load_word(rows.trusted, source + 8) & EACH_BYTE) * TRUSTED
    store_vector(stream.text, at, low, high)
    store_vector(stream.marks, at, low_marks, high_marks)
    return _is_valid(before, low, high)


@device
def _load_across_rows(rows: TextRows, row: int, stream: Stream, at: int) -> bool:
    """A byte at a time, each shifted in at the top. For the check, a ROW byte counts as ASCII."""
    before = low = high = low_marks = high_marks = 0
    marker, first, end = rows.marker(row), rows.offsets[row], rows.offsets[min(row + 1, rows.last)]
    for position in range(at - _BEHIND, at + TILE):
        if position - marker > end - first and row < rows.last and rows.is_sound(row + 1):
            row, marker, first = row + 1, position, end
            end = rows.offsets[min(row + 1, rows.last)]
        byte, mark, source = 0, ROW * (position == marker), first + position - marker - 1
        if first <= source < end:
            byte, mark = rows.data[source], ORIGIN * (source == first)
            if rows.has_trust:
                mark |= TRUSTED * (rows.trusted[source] & 1)
        before, low = shift_right(before, 8) | (low << 56), shift_right(low, 8) | (high << 56)
        low_marks, high = shift_right(low_marks, 8) | (high_marks << 56), shift_right(high, 8) | (byte << 56)
        high_marks = shift_right(high_marks, 8) | (int32(mark) << 56)
    store_vector(stream.text, at, low | _row_bytes(low_marks), high | _row_bytes(high_marks))
    store_vector(stream.marks, at, low_marks, high_marks)
    return _is_valid(before, low, high)


@device
def _row_bytes(marks: int) -> int:
    """So far only a ROW has the lowest bit of a mark."""
    return wrapping_mul(marks & EACH_BYTE, ROW_BYTE)


@device
def _is_valid(before: int, low: int, high: int) -> bool:
    before &= -1 << (64 - 8 * _BEHIND)
    if ((before | low | high) & ~(0x7F * EACH_BYTE)) == 0:
        return True
    return (utf8.faults_in_word(before, low) | utf8.faults_in_word(low, high)) == 0
