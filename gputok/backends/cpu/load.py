"""Fills a stream from host rows."""

from collections.abc import Sequence

import numpy as np

from gputok.backends.cpu.rewrite import LAGS
from gputok.backends.program import Program
from gputok.inputs.rows import ADDRESS, ASCII, COUNT, ENTRY, WIDTH
from gputok.inputs.transcode import write_row
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    I64,
    LANES,
    U8,
    device,
    host_memory,
    load_word,
    shift_right,
    store_lanes,
    store_word,
)
from gputok.stages.stream import (
    INVALID_TEXT,
    ORIGIN,
    OVERFLOW,
    ROW,
    ROW_BYTE,
    STATUS,
    TRUSTED,
    Stream,
    new_stream,
)
from gputok.structures.tensors import ends_of

# The words of a call: the address of the rows' table, which of them are yet to be loaded, and
# `HostRows.trust`. Then the tokens and the rows that are done, the rows before the latest round, and
# the tokens in the longest row.
TABLE, FIRST_ROW, STOP_ROW, TRUST, TOKENS_DONE, ROWS_DONE, ROWS_BEFORE, LONGEST, CALL_WORDS = range(9)
CURSOR, STATE_WORDS = LAGS + 1, LAGS + 2  # The last word of a run's state is for `RunningUnigram`.


@device
def _write_short(address: int, count: int, text: U8, out: int) -> None:
    """Copies up to 16 bytes with no branch. It may read the 8 before them, which are the string's header."""
    data, first = host_memory(address, 1), min(count, 8)
    store_word(text, out, shift_right(load_word(data, first - 8), (64 - 8 * first) & 63))
    store_word(text, out + 8, shift_right(load_word(data, count - 8), (128 - 8 * count) & 63))


@Kernel
def load_rows(item: int, call: I64, stream: Stream, enough: int) -> None:
    """Loads the rows of one round: it stops after the row that brings it to `enough` bytes."""
    table, row, at = host_memory(call[TABLE], 8), call[FIRST_ROW], 0
    stream.size[0] = 0
    for word in range(STATE_WORDS):
        stream.state[word] = 0
    while row < call[STOP_ROW] and at < enough:
        end = at + 1 + table[ENTRY * row + COUNT] * min(max(table[ENTRY * row + WIDTH] + 1, 1), 4)
        if end >= stream.capacity:
            stream.state[STATUS] = OVERFLOW
            return
        stream.text[at] = ROW_BYTE
        if (table[ENTRY * row + WIDTH] == ASCII) & (end - at <= 17):
            _write_short(table[ENTRY * row + ADDRESS], end - at - 1, stream.text, at + 1)
        else:
            end = write_row(table, row, stream.text, at + 1)
        if end < 0:
            stream.state[STATUS] = INVALID_TEXT
            return
        for block in range(at, end + 1, BLOCK):
            store_lanes(stream.marks, block, 0)
            store_lanes(stream.marks, block + LANES, 0)
        stream.marks[at], stream.marks[at + 1] = ROW, ORIGIN
        if call[TRUST]:
            flags = host_memory(table[ENTRY * row + ADDRESS] + call[TRUST], 1)
            for k in range(end - at - 1):
                stream.marks[at + 1 + k] |= TRUSTED * (flags[k] != 0)
        row, at = row + 1, end
    stream.text[at], stream.marks[at], stream.size[0], call[FIRST_ROW] = ROW_BYTE, ROW, at + 1, row
    for k in range(at + 1 if stream.has_origins else 0):
        stream.origin[k] = k


def stream_of(
    program: Program, rows: Sequence[bytes], capacity: int = 0, has_origins: bool = False
) -> Stream:
    """A stream of bytes that are already known to be good."""
    marker = bytes([ROW_BYTE])
    text = np.frombuffer(marker.join([b"", *rows, b""]), np.uint8)
    stream = new_stream(program.buffer, max(capacity, len(text)), program.settings(STATE_WORDS), has_origins)
    markers, marks = ends_of([len(row) + 1 for row in rows]), stream.marks.numpy()
    stream.text.numpy()[: len(text)], stream.size[0], marks[: len(text)] = text, len(text), 0
    marks[markers[:-1] + 1] = ORIGIN
    marks[markers] = ROW
    if has_origins:
        stream.origin.numpy()[: len(text)] = np.arange(len(text))
    return stream
