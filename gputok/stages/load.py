"""Copies a `Text` into a stream, and checks everything that later kernels take on trust."""

from typing import NamedTuple

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, U8, device
from gputok.stages import utf8
from gputok.stages.stream import (
    INVALID_OFFSETS,
    INVALID_TEXT,
    ORIGIN,
    OVERFLOW,
    ROW,
    ROW_BYTE,
    STATUS,
    TRUSTED,
    Stream,
)


class TextRows(NamedTuple):
    data: U8
    offsets: I64  # Not yet checked.
    trusted: U8  # If `has_trust`: 1 for each byte of `data` that a chat template wrote.
    last: int  # The index of the last offset, which is the number of rows.
    size: int
    has_trust: int

    @device
    def marker(self, row: int) -> int:
        """Where a row's ROW byte goes."""
        return self.offsets[row] - self.offsets[0] + row

    @device
    def is_sound(self, row: int) -> bool:
        following = self.offsets[min(row + 1, self.last)]
        return 0 <= self.offsets[0] <= self.offsets[row] <= following <= self.size

    @device
    def row_at(self, position: int) -> int:
        low, high = 0, self.last
        while low < high:
            middle = low + high + 1 >> 1
            if self.is_sound(middle) and self.marker(middle) <= position:
                low = middle
            else:
                high = middle - 1
        return low


@Kernel
def load_text(item: int, rows: TextRows, stream: Stream) -> None:
    start = item * stream.tile
    for row in range(start, min(start + stream.tile, rows.last + 1)):
        if not rows.is_sound(row):
            stream.state[STATUS] = INVALID_OFFSETS
    if not rows.is_sound(rows.last):
        return
    length = rows.marker(rows.last) + 1
    if length > stream.capacity:
        stream.state[STATUS] = OVERFLOW
        return
    if item == 0:
        stream.size[0] = length
    stop = min(start + stream.tile, length)
    row = rows.row_at(start) if start < stop else rows.last + 1
    while row <= rows.last and rows.is_sound(row) and rows.marker(row) < stop:
        _load_row(rows, row, stream, start, stop)
        row += 1
    if stream.aligned:
        for at in range(start, stop):
            stream.origin[at] = at


@device
def _load_row(rows: TextRows, row: int, stream: Stream, start: int, stop: int) -> None:
    """Loads what lies in [start, stop) of a row and its ROW byte."""
    marker, first, end = rows.marker(row), rows.offsets[row], rows.offsets[min(row + 1, rows.last)]
    if marker >= start:
        stream.text[marker], stream.marks[marker] = ROW_BYTE, ROW
    shift = marker + 1 - first
    low, high = max(first, start - shift), min(end, stop - shift)
    if low >= high:
        return
    for at in range(low, high):
        stream.text[at + shift] = rows.data[at]
        stream.marks[at + shift] = TRUSTED * (rows.has_trust != 0 and rows.trusted[at] != 0)
    if low == first:
        stream.marks[marker + 1] |= ORIGIN
    lead = low
    while lead > max(first, low - 3) and utf8.is_continuation(rows.data[lead]):
        lead -= 1
    if not utf8.is_valid(rows.data, lead, high, end):
        stream.state[STATUS] = INVALID_TEXT
