"""Where tokens wait until they are compacted: in a slot for each byte of their own piece.

text    ff  u  n  a  f  f  a  b  l  e  ff
slots   R   17 92 40 -  -  -  -  -  -  R
"""

from typing import NamedTuple

from gputok.backends.cuda.state import LONGEST, ROWS, TOTAL
from gputok.backends.cuda.sums import Sums
from gputok.backends.cuda.tiles import BLOCK_BYTES, STRETCH, THREADS, TILE
from gputok.models.model import Scratch
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, U8, count_bits, device, int32
from gputok.runtime.warp import WARP, atomic_max, ballot, load_vector, shuffle, warp_prefix
from gputok.stages.stream import Stream

EMPTY, ROW_SLOT = -1, -2


class Slots(NamedTuple):
    ids: I32
    ends: I32  # If `has_ends`: where each token ends in the stream.
    provisional: U8  # If `has_provisional`: 1 at the start of each piece whose result is provisional.
    has_ends: int
    has_provisional: int

    @device
    def put(self, at: int, token: int, end: int) -> None:
        self.ids[at] = token
        if self.has_ends:
            self.ends[at] = end

    @device
    def place(self, at: int, scratch: Scratch, base: int, count: int) -> None:
        """Stores a piece's tokens from `at` on. `count` is as a model returned it."""
        if count < 0:
            self.provisional[at] = 1
        for k in range(abs(count)):
            self.ids[at + k] = scratch.ids[base + k]
        for k in range(abs(count) if self.has_ends else 0):
            self.ends[at + k] = scratch.ends[base + k]

    @device
    def erase(self, start: int, stop: int) -> None:
        for at in range(start, stop):
            self.ids[at] = EMPTY


class SliceOutput(NamedTuple):
    ids: I32
    offsets: I64  # Where each row's ids start, and the last one's end.
    ends: I32  # If the slots have them.
    markers: I32  # Likewise: where each row's ROW byte is.


@Kernel
def count_tokens(item: int, stream: Stream, ids: I32, sums: Sums, starts: I64) -> None:
    """A count is `rows << 32 | tokens`. Leaves in `starts` the count before each stretch in its block."""
    if (item & -THREADS) * TILE >= stream.length():
        return
    stretch, lane, count = item // WARP, item & (WARP - 1), 0
    for part in range(0, STRETCH, 4 * WARP):
        for word in load_vector(ids, stretch * STRETCH + part + 4 * lane):
            count += _count_of(int32(word)) + _count_of(word >> 32)
    count = warp_prefix(count, lane)
    before = sums.add(item, ((count >> 16) << 32) | (count & 0xFFFF))
    if lane == 0:
        starts[stretch] = before


@device
def _count_of(slot: int) -> int:
    return int32((slot >= 0) + ((slot == ROW_SLOT) << 16))


@Kernel
def compact(item: int, stream: Stream, slots: Slots, sums: Sums, starts: I64, output: SliceOutput) -> None:
    if item // THREADS * BLOCK_BYTES >= stream.length():
        return
    stretch, lane = item // WARP, item & (WARP - 1)
    before, lower_lanes = sums.before_block(item) + starts[stretch], ~(-1 << lane)
    row, out = before >> 32, int32(before)
    for part in range(0, STRETCH, WARP):
        at = stretch * STRETCH + part + lane
        token = slots.ids[at]
        tokens, rows = ballot(token >= 0), ballot(token == ROW_SLOT)
        place = int32(out + count_bits(tokens & lower_lanes))
        if token >= 0:
            output.ids[place] = token
            if slots.has_ends:
                output.ends[place] = slots.ends[at]
        if rows:
            if token == ROW_SLOT:
                own = row + count_bits(rows & lower_lanes)
                output.offsets[own] = place
                if slots.has_ends:
                    output.markers[own] = at
            row += count_bits(rows)
        out = int32(out + count_bits(tokens))


@Kernel
def summarise(item: int, stream: Stream, offsets: I64) -> None:
    """Notes the count of tokens, and the longest row, for the host to read."""
    rows = stream.state[ROWS] if stream.length() else 0
    if item == 0 and rows:
        stream.state[TOTAL] = offsets[rows]
    longest = offsets[item + 1] - offsets[item] if item < rows else 0
    for step in range(5):
        longest = max(longest, shuffle(longest, item ^ (1 << step)))
    if (item & (WARP - 1)) == 0 and longest:
        atomic_max(stream.state, LONGEST, longest)
