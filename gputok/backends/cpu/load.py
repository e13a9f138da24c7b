"""Fills a stream from host rows."""

from collections.abc import Sequence

import numpy as np

from gputok.backends.cpu.program import Program
from gputok.backends.cpu.rewrite import LAGS
from gputok.inputs.rows import ADDRESS, ENTRY
from gputok.inputs.transcode import write_row
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, host_memory, store_word
from gputok.stages.stream import INVALID_TEXT, ORIGIN, ROW, ROW_BYTE, STATUS, TRUSTED, Stream, new_stream
from gputok.structures.tensors import ends_of

# The words of a call: the address of the rows' table, which of them to load, and `HostRows.trust`.
TABLE, FIRST_ROW, STOP_ROW, TRUST, CALL_WORDS = range(5)
CURSOR, STATE_WORDS = LAGS + 1, LAGS + 2  # The last word of a run's state is for `RunningUnigram`.


@Kernel
def load_rows(item: int, call: I64, stream: Stream) -> None:
    """The stream must have space for `most_bytes` of the rows."""
    table, at = host_memory(call[TABLE], 8), 0
    stream.size[0] = 0
    for word in range(STATE_WORDS):
        stream.state[word] = 0
    for row in range(call[FIRST_ROW], call[STOP_ROW]):
        stream.text[at] = ROW_BYTE
        end = write_row(table, row, stream.text, at + 1)
        if end < 0:
            stream.state[STATUS] = INVALID_TEXT
            return
        store_word(stream.marks, at, ROW | ORIGIN << 8)
        for block in range(at + 8, end, 64):
            for k in range(0, 64, 8):
                store_word(stream.marks, block + k, 0)
        if call[TRUST]:
            flags = host_memory(table[ENTRY * row + ADDRESS] + call[TRUST], 1)
            for k in range(end - at - 1):
                stream.marks[at + 1 + k] |= TRUSTED * (flags[k] != 0)
        at = end
    stream.text[at], stream.marks[at], stream.size[0] = ROW_BYTE, ROW, at + 1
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
