"""The text of a batch as it passes from stage to stage: bytes, and a mark for each.

    text    ff  H  i  <  s  >  ␣  x  ff  ff  y  ff
    marks   ROW       ADDED····       ROW ROW    ROW        three rows, the second empty

A ROW byte stands before every row and after the last, so a scan in either direction ends inside
the buffer. Between the ROW bytes the text is valid UTF-8. A piece is a run of bytes without SKIP
and with START on its first at most; each stage takes a piece for a whole text. Marks other than
SKIP sit on the first byte of a character. Buffers have SLACK bytes beyond their capacity, so that
a word or a block can be loaded from any position.
"""

from typing import NamedTuple

import torch

from gputok.runtime.language import BLOCK, I32, I64, U8, device
from gputok.structures.tensors import Allocator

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

# The first words of a run's state: its status, and how many extents of added tokens it has noted. A back
# end may keep others after them.
STATUS, EXTENTS = 0, 1
OVERFLOW, INVALID_TEXT, INVALID_OFFSETS = 1, 2, 3  # What can go wrong.


class Stream(NamedTuple):
    text: U8
    marks: U8
    # If `has_origins`: for each byte, where its character was in the loaded stream. An added token's
    # EVENT byte holds the index of its extent instead.
    origin: I32
    size: I64  # One word. A stage that fails leaves it at zero, so that later stages touch nothing.
    state: I64
    capacity: int
    has_origins: int

    @device
    def length(self) -> int:
        return self.size[0]

    @device
    def set_length(self, length: int) -> None:
        """Fails the run if the text has outgrown the buffers."""
        self.size[0] = length if length <= self.capacity else 0
        if length > self.capacity:
            self.state[STATUS] = OVERFLOW

    @device
    def opens_piece(self, at: int) -> bool:
        """For a byte of text: is it the first of its piece?"""
        return self.marks[at] & START | self.marks[at - 1] & SKIP != 0

    @device
    def piece_end(self, at: int, stop: int) -> int:
        """Where the piece that holds the byte at `at` ends, or `stop` if that comes first."""
        at += 1
        while at < stop and not self.marks[at] & (START | SKIP):
            at += 1
        return at

    @device
    def inherited(self, at: int) -> int:
        """The marks that a character passes on to the first of those that replace it."""
        return self.marks[at] & (ALIGNMENT | START)


def new_stream(buffer: Allocator, capacity: int, state: torch.Tensor, has_origins: bool) -> Stream:
    return Stream(
        text=buffer(capacity + SLACK, torch.uint8),
        marks=buffer(capacity + SLACK, torch.uint8),
        origin=buffer(capacity + SLACK if has_origins else 1, torch.int32),
        size=buffer(1, torch.int64),
        state=state,
        capacity=capacity,
        has_origins=has_origins,
    )
