"""Merges a very long BPE piece in overlapping windows, so that no GPU thread gets all of it.

                     seam              seam
    piece    ──────────┼─────────────────┼────────────
    windows  ──────────┼───┤         ├───┼────────────
                   ├───┼─────────────────┼───┤

Seams lie on a grid, two margins apart, wherever no piece ends within a margin. A sequence of
tokens is right when each neighbouring pair is, so if the two windows at a seam agree on the token
that covers it, they can be joined there. If they do not, one thread merges the piece again, whole.
"""

from typing import Any, NamedTuple

from gputok.models.slots import Slots
from gputok.models.work import Work
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import BLOCK, I64, device, load_word, lowest_bit
from gputok.stages import utf8
from gputok.stages.stream import SKIP, Stream


@device
def next_edge(stream: Stream, at: int, stop: int) -> int:
    """The first edge in [at, stop), or `stop`. The stream's last byte is always an edge."""
    block = at & -BLOCK
    edges = stream.edges_in(block) & -1 << at - block
    while not edges and block + BLOCK < stop:
        block += BLOCK
        edges = stream.edges_in(block)
    return min(block + lowest_bit(edges), stop)


class Windows(NamedTuple):
    covers: I64  # [seam, 2]: the covering token's `start << 32 | end`, from the left and the right.
    margin: int  # Three times the longest token, in whole blocks; or 0 for no windows.

    @device
    def is_seam(self, stream: Stream, seam: int) -> bool:
        at = 2 * self.margin * seam
        if seam < 1 or at + self.margin >= stream.length() or stream.marks[at] & SKIP:
            return False
        return next_edge(stream, at - self.margin + 1, at + self.margin + 1) > at + self.margin

    @device
    def encode_from(self, model: Any, stream: Stream, start: int, seam: int, work: Work, slots: Slots) -> int:
        """Encodes a piece from its `start`, or from a `seam`, to its end or to the next seam."""
        margin, base, first = self.margin, start, start
        following = (start + 3 * margin - 1) // (2 * margin) + (seam > 0) if margin else 0
        reach = (2 * following + 1) * margin + 1 if margin else stream.capacity
        stop = next_edge(stream, start + 1, reach)
        if margin and (seam or stop == reach):
            base += (following & 1) * stream.capacity  # Neighbours overlap, so they take turns.
        if seam:
            start, first = self.in_step(model, stream, start, work, base), 2 * margin * seam
        end = utf8.char_start(stream.text, stop - 1) if stop == reach else stop
        count = model.encode(stream, start, end, work, base)
        low, high = base, base + abs(count)
        if seam:
            low = self.cover(work, base, start, seam, 1)
        if stop == reach:
            high = self.cover(work, base, start, following, 0)
        slots.place(stream, first, work, low, high - low)
        return count

    @device
    def cover(self, work: Work, at: int, start: int, seam: int, side: int) -> int:
        """Records the token that holds a seam's byte, and returns its place in `work`."""
        while work.ends[at] <= 2 * self.margin * seam:
            at, start = at + 1, work.ends[at]
        self.covers[2 * seam + side] = start << 32 | work.ends[at]
        return at

    @device
    def in_step(self, model: Any, stream: Stream, start: int, work: Work, base: int) -> int:
        """Where a window should start, at or after `start`, to agree with the one before.

        In a run of one character, tokens repeat from wherever the run began. This finds that
        place by galloping and encodes a little there. It is only a guess, which the seam checks.
        """
        text = stream.text
        while utf8.is_continuation(text[start]):
            start += 1
        size = utf8.char_size(text[start])
        if load_word(text, start) != load_word(text, start + size):
            return start
        first = origin = _run_start(stream, start, size)
        while origin - first < self.margin // 3 and not stream.opens_piece(first):
            first = utf8.char_start(text, first - 1)
        stop = next_edge(stream, first + 1, first + 2 * self.margin - 4)
        count = model.encode(stream, first, utf8.char_start(text, stop), work, base)
        for at in range(base + 1, base + count):
            if work.ends[at - 1] >= first + self.margin * 2 // 3:
                offset = (work.ends[at] - start) % (work.ends[at] - work.ends[at - 1])
                return utf8.char_start(text, start + min(offset, self.margin // 3))
        return start

    @device
    def agrees(self, seam: int) -> bool:
        return self.covers[2 * seam] == self.covers[2 * seam + 1]


@device
def _run_start(stream: Stream, at: int, size: int) -> int:
    """Where the character at `at` seems to start repeating, judging by a few samples."""
    word, step, growing = load_word(stream.text, at), size, True
    while step >= size:
        back = at - step
        same = back > 0 and load_word(stream.text, back) == word and not stream.marks[back] & SKIP
        at, growing = back if same else at, growing and same
        step = 2 * step if growing else step >> 1
    return at


@Kernel
def mend_seams(item: int, model: Any, stream: Stream, windows: Windows, work: Work, slots: Slots) -> None:
    """The first seam of a piece at which the windows disagree encodes all of it."""
    if not windows.is_seam(stream, item) or windows.agrees(item):
        return
    seam = item - 1
    while windows.is_seam(stream, seam):
        if not windows.agrees(seam):
            return
        seam -= 1
    start = (2 * seam + 1) * windows.margin
    while not stream.opens_piece(start):
        start -= 1
    stop = next_edge(stream, start + 1, stream.capacity)
    slots.erase(stream, start, stop)
    slots.place(stream, start, work, start, model.encode(stream, start, stop, work, start))
