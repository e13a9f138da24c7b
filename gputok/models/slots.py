"""Where the staged schedule keeps tokens until they are compacted: in their piece's own bytes.

    text    ff  u  n  a  f  f  a  b  l  e  ff
    slots   -   17 92 40 -  -  -  -  -  -  -

Each tile keeps count of its tokens and its ROW bytes, so one prefix sum places them all.
"""

from typing import NamedTuple

import torch

from gputok.models.serial import Output
from gputok.models.work import Work
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, atomic_add, device
from gputok.runtime.schedule import Program
from gputok.stages.stream import ADDED, EVENT, Stream

EMPTY = -1
ONE_ROW = 1 << 32  # Counts are `rows << 32 | tokens`.
SPAN_START, SPAN_END, LEADING, TRAILING, SPAN_WORDS = range(5)


class Slots(NamedTuple):
    ids: I32
    counts: I64
    # If the stream is aligned, [slot, SPAN_WORDS]: the token's bytes, and the blanks at either end.
    # Those are EMPTY where they depend on the id alone.
    spans: I32

    @device
    def place(self, stream: Stream, at: int, work: Work, base: int, count: int) -> None:
        """Stores a piece's tokens from `at` on. Tokens that end together share their span."""
        start = at
        for k in range(count):
            self.ids[at + k] = work.ids[base + k]
            if stream.aligned:
                if k and work.ends[base + k] != work.ends[base + k - 1]:
                    start = work.ends[base + k - 1]
                self.describe(at + k, start, work.ends[base + k], EMPTY, EMPTY)
        while count:
            tile = at // stream.tile
            share = min(count, (tile + 1) * stream.tile - at)
            atomic_add(self.counts, tile, share)
            at, count = at + share, count - share

    @device
    def describe(self, slot: int, start: int, end: int, leading: int, trailing: int) -> None:
        row = SPAN_WORDS * slot
        self.spans[row + SPAN_START], self.spans[row + SPAN_END] = start, end
        self.spans[row + LEADING], self.spans[row + TRAILING] = leading, trailing

    @device
    def erase(self, stream: Stream, start: int, stop: int) -> None:
        for at in range(start, stop):
            if self.ids[at] != EMPTY:
                self.ids[at] = EMPTY
                atomic_add(self.counts, at // stream.tile, -1)


def new_slots(program: Program, stream: Stream) -> Slots:
    return Slots(
        ids=program.buffer(stream.capacity, torch.int32),
        counts=program.shared("counts", stream.tiles, torch.int64),
        spans=program.buffer(SPAN_WORDS * stream.capacity if stream.aligned else 1, torch.int32),
    )


@Kernel
def compact(item: int, stream: Stream, slots: Slots, sums: I64, output: Output) -> None:
    start, stop = stream.bounds(item)
    before = sums[item - 1] if item else 0
    row, out = before >> 32, before & ONE_ROW - 1
    limit = out + (slots.counts[item] & ONE_ROW - 1)
    for at in range(start, stop):
        if stream.marks[at] & (EVENT | ADDED) == EVENT:
            output.offsets[row], row = out, row + 1
        if out < limit:  # Stores every slot, and keeps the full ones, so as not to branch on them.
            output.ids[out] = slots.ids[at]
            out += slots.ids[at] != EMPTY


def add_compact(program: Program, stream: Stream, slots: Slots, output: Output) -> None:
    sums = program.shared("sums", stream.tiles, torch.int64)
    if stream.tiles > 1:
        program.add_prefix_sum(slots.counts, sums)
    program.add(compact, stream.tiles, stream, slots, sums, output)
