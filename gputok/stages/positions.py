"""Finds where each token lies in its original text, and which word it is part of.

The model tells where each token ends in the stream, and the stream's origins lead from there to the
text as it was loaded. Two indexes with a bit for each byte then turn places into counts:

    loaded text   ff  n  c3 a9  ␣  t  o  o        final stream   ff  n  e  ␣  t  o  o
    characters    1   1  1  0   1  1  1  1        words          1   1  0  0  1  0  0

Each token is located by itself, so a back end can divide them as it likes.
"""

from typing import NamedTuple

import torch

from gputok.runtime.language import BLOCK, I32, I64, count_bits, device, highest_bit, shift_right
from gputok.stages.added import END_TRIM, EXTENT_WORDS, FIRST_ORIGIN, LAST_ORIGIN, START_TRIM, AddedTokens
from gputok.stages.stream import ADDED, Stream
from gputok.structures.tensors import Allocator


class BitIndex(NamedTuple):
    """A bit for each byte of a stream."""

    cells: I64  # [block, 2]: the bits of BLOCK bytes, and how many are set before them.

    @device
    def fill(self, block: int, bits: int, before: int) -> None:
        self.cells[2 * (block >> 6)], self.cells[2 * (block >> 6) + 1] = bits, before

    @device
    def count_through(self, at: int) -> int:
        """The bits that are set up to a byte, its own included."""
        return self.cells[2 * (at >> 6) + 1] + count_bits(self.bits_through(at))

    @device
    def last_between(self, low: int, at: int) -> int:
        """The last byte from `low` to `at` whose bit is set, or `low`."""
        block, bits = at & -BLOCK, self.bits_through(at)
        while (bits == 0) & (block > low):
            block -= BLOCK
            bits = self.cells[2 * (block >> 6)]
        return max(block + highest_bit(bits), low)

    @device
    def bits_through(self, at: int) -> int:
        return self.cells[2 * (at >> 6)] & shift_right(-1, ~at & (BLOCK - 1))


def new_bit_index(buffer: Allocator, capacity: int) -> BitIndex:
    return BitIndex(buffer(2 * (capacity // BLOCK + 1), torch.int64))


@device
def word_starts(starts: int, skipped: int, events: int, follows_skip: int) -> int:
    """The bits of the index of words, from those of the marks START, SKIP and EVENT.

    A row's marker and an added token each count as a word. `follows_skip` is for the byte before.
    """
    return ((starts | (skipped << 1) | follows_skip) & ~skipped) | events


class Blanks(NamedTuple):
    """For a post-processor that trims offsets: the blanks at each token's start, and at its end."""

    counts: I32  # [id, 2]. Ids beyond it have its last row.
    size: int  # Zero if nothing is trimmed.
    # The string of Unigram's unknown token is the text that it matched, blanks and all. Otherwise -1.
    verbatim_id: int


class Positions(NamedTuple):
    """A run's result, for each token."""

    offsets: I32  # [token, 2], before any trimming.
    word_ids: I32
    blanks: I32  # [token, 2], or [1, 2] if nothing is trimmed.


def new_positions(buffer: Allocator, capacity: int, blanks: Blanks) -> Positions:
    offsets, counts = (
        buffer(2 * size, torch.int32).view(-1, 2) for size in (capacity, capacity if blanks.size else 1)
    )
    return Positions(offsets, buffer(capacity, torch.int32), counts)


class Locator(NamedTuple):
    stream: Stream  # As the model read it.
    chars: BitIndex  # Of the stream as it was loaded: the bytes that start a character, and ROW bytes.
    words: BitIndex
    extents: I32  # [added token, EXTENT_WORDS]
    added: AddedTokens
    blanks: Blanks

    @device
    def counts_before(self, marker: int) -> tuple[int, int]:
        """The characters and the words before the text of the row whose ROW byte is at `marker`."""
        return self.chars.count_through(self.stream.origin[marker]), self.words.count_through(marker)

    @device
    def locate(
        self, found: Positions, index: int, token: int, low: int, end: int, before: tuple[int, int]
    ) -> None:
        """Fills in the token at `index`, which ends at `end`. `before` is its row's `counts_before`.

        It starts where its word does, or at `low` if that is later: the last end before its own. Tokens
        that end together so share their span. An added token ends just after its EVENT byte.
        """
        stream, blanks = self.stream, self.blanks
        start, is_added = self.words.last_between(low, end - 1), stream.marks[end - 1] & ADDED != 0
        first, last = stream.origin[start], stream.origin[end - 1]
        extent = EXTENT_WORDS * last
        if is_added:
            first, last = self.extents[extent + FIRST_ORIGIN], self.extents[extent + LAST_ORIGIN]
        left, right = (
            self.chars.count_through(first) - before[0] - 1,
            self.chars.count_through(last) - before[0],
        )
        found.offsets[2 * index], found.offsets[2 * index + 1] = left, right
        found.word_ids[index] = self.words.count_through(end - 1) - before[1] - 1
        if blanks.size:
            row = 2 * min(token, blanks.size - 1)
            leading, trailing = blanks.counts[row], blanks.counts[row + 1]
            if is_added:
                leading, trailing = self.extents[extent + START_TRIM], self.extents[extent + END_TRIM]
            elif token == blanks.verbatim_id:
                leading, trailing = self.added.trims(stream.text, start, end)
            found.blanks[2 * index], found.blanks[2 * index + 1] = leading, trailing
