"""The text of a batch as it passes from stage to stage: bytes, and a mark for each.

    text    ff  H  i  <  s  >  ␣  x  ff  ff  y  ff
    marks   ROW       ADDED····       ROW ROW    ROW        three rows, the second empty

A ROW byte stands before every row and after the last, so a scan in either direction ends inside
the buffer. Between the ROW bytes the text is valid UTF-8. A piece is a run of bytes without SKIP
and with START on its first at most; each stage takes a piece for a whole text. Marks other than
SKIP sit on the first byte of a character. Buffers have SLACK bytes beyond their capacity, so that
a word or a block can be loaded from any position.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gputok.runtime.language import BLOCK, I32, I64, U8, block_has, device
from gputok.runtime.schedule import Program
from gputok.structures.tensors import ends_of

START = 0x01
SKIP = 0x02  # Not text: a ROW, part of an added token, or a removed delimiter.
EVENT = 0x04  # With SKIP: something is output here, a row's offset or an added token's id.
ORIGIN = 0x08  # Aligned with the first character of the original text.
TRUSTED = 0x10  # Written by a chat template, rather than by a message.
NOTE_A, NOTE_B = 0x20, 0x40  # Left by one stage for the next, which gives them names.
ADDED = 0x80

ROW = START | SKIP | EVENT
ROW_BYTE = 0xFF
ALIGNMENT = ORIGIN | TRUSTED  # Marks that a character passes on to whatever it becomes.
SLACK = 2 * BLOCK

# The words of a run's state, which is zero when the run starts.
STATUS, MISSES, CURSOR, STATE_WORDS = range(4)
OVERFLOW, INVALID_TEXT, INVALID_OFFSETS = 1, 2, 3


class Stream(NamedTuple):
    text: U8
    marks: U8
    # If `aligned`: for each byte, where its character was in the loaded stream. An added token's
    # EVENT byte holds the index of its extent instead.
    origin: I32
    size: I64
    state: I64
    capacity: int
    tile: int
    aligned: int

    @device
    def length(self) -> int:
        """Zero once anything has failed, so that later stages touch nothing."""
        return 0 if self.state[STATUS] else self.size[0]

    @device
    def bounds(self, item: int) -> tuple[int, int]:
        """A tile's bytes. Beyond the end of the text, `start >= stop`."""
        return item * self.tile, min((item + 1) * self.tile, self.length())

    @device
    def opens_piece(self, at: int) -> bool:
        """For a byte of text: is it the first of its piece?"""
        return self.marks[at] & START | self.marks[at - 1] & SKIP != 0

    @device
    def closes_piece(self, end: int) -> bool:
        return self.marks[end] & (START | SKIP) != 0

    @device
    def edges_in(self, block: int) -> int:
        """A bit for each byte of a block at which a piece, an event or a skipped run begins."""
        skipped = block_has(self.marks, block, SKIP)
        carry = block > 0 and self.marks[block - 1] & SKIP != 0
        return block_has(self.marks, block, START | EVENT) | (skipped ^ (skipped << 1 | carry))

    @property
    def tiles(self) -> int:
        return -(-self.capacity // self.tile)


def new_stream(program: Program, capacity: int, state: torch.Tensor, aligned: bool) -> Stream:
    return Stream(
        text=program.buffer(capacity + SLACK, torch.uint8),
        marks=program.buffer(capacity + SLACK, torch.uint8),
        origin=program.buffer(capacity if aligned else 1, torch.int32),
        size=program.buffer(1, torch.int64),
        state=state,
        capacity=capacity,
        tile=program.schedule.tile or capacity,
        aligned=aligned,
    )


def stream_of(program: Program, rows: Sequence[bytes], capacity: int = 0, aligned: bool = False) -> Stream:
    """A CPU stream of bytes that are already known to be good."""
    marker = bytes([ROW_BYTE])
    text = np.frombuffer(marker.join([b"", *rows, b""]), np.uint8)
    state = program.settings(STATE_WORDS)
    stream = new_stream(program, max(capacity, len(text)), state, aligned)
    markers, marks = ends_of([len(row) + 1 for row in rows]), stream.marks.numpy()
    stream.text.numpy()[: len(text)], stream.size[0], marks[: len(text)] = text, len(text), 0
    marks[markers[:-1] + 1] = ORIGIN
    marks[markers] = ROW
    if aligned:
        stream.origin.numpy()[: len(text)] = np.arange(len(text))
    return stream
