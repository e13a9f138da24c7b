"""Encodes the pieces that are too long for shared memory, a thread to each, in an arena of cells.

A very long BPE piece is merged in overlapping windows, so that no thread gets all of it:

                     seam              seam
    piece    ──────────┼─────────────────┼────────────
    windows  ──────────┼───┤         ├───┼────────────
                   ├───┼─────────────────┼───┤

Seams lie on a grid, two margins apart, wherever no piece ends within a margin. A sequence of
tokens is right when each neighbouring pair is, so if the two windows at a seam agree on the token
that covers it, they can be joined there. If they do not, one thread merges the piece again, whole.
"""

from typing import NamedTuple

from gputok.backends.cuda.queues import LARGEST_CLASS, Queues
from gputok.backends.cuda.slots import EMPTY, Slots
from gputok.backends.cuda.state import ARENA_USED, ARENA_USED_AGAIN, SIZE_CLASSES
from gputok.backends.cuda.tiles import next_edge
from gputok.models.model import Model, Scratch
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, U8, atomic_add, device, load_word
from gputok.runtime.warp import relaxed
from gputok.stages import utf8
from gputok.stages.stream import OVERFLOW, SKIP, STATUS, Stream

NO_CELLS = -1


class Arena(NamedTuple):
    scratch: Scratch
    cells: int

    @device
    def take(self, stream: Stream, counter: int, size: int) -> int:
        """The first of `size` cells. If they have run out, fails the run and returns NO_CELLS."""
        base = atomic_add(stream.state, counter, size)
        if base + size <= self.cells:
            return base
        relaxed(stream.state)[STATUS] = OVERFLOW
        return NO_CELLS


def margin_for(longest_token: int) -> int:
    """Three tokens, and enough that a piece with a seam is too long for shared memory. 0 for no windows."""
    return max(3 * longest_token, LARGEST_CLASS // 2) if longest_token else 0


class Windows(NamedTuple):
    has_edge: U8  # For `next_edge`.
    covers: I64  # [seam, 2]: the covering token's `start << 32 | end`, from the left and the right.
    margin: int

    @device
    def is_seam(self, stream: Stream, seam: int) -> bool:
        at, margin = 2 * self.margin * seam, self.margin
        if seam < 1 or at + margin >= stream.length() or stream.marks[at] & SKIP:
            return False
        return next_edge(stream, self.has_edge, at - margin + 1, at + margin + 1) > at + margin

    @device
    def encode_from(
        self, model: Model, stream: Stream, start: int, seam: int, arena: Arena, slots: Slots
    ) -> None:
        """Encodes a piece from its `start`, or from a `seam`, to its end or to the next seam."""
        margin, first, scratch = self.margin, start, arena.scratch
        following = (start + 3 * margin - 1) // (2 * margin) + (seam > 0) if margin else 0
        reach = (2 * following + 1) * margin + 1 if margin else stream.capacity
        stop = next_edge(stream, self.has_edge, start + 1, reach)
        base = arena.take(stream, ARENA_USED, stop - start)
        if base == NO_CELLS:
            return
        if seam:
            start, first = self.in_step(model, stream, start, scratch, base), 2 * margin * seam
        end = utf8.char_start(stream.text, stop - 1) if stop == reach else stop
        count, low = model.encode(stream, start, end, scratch, base), base
        if seam:
            low = self.cover(scratch, base, start, seam, 1)
        if stop == reach:
            count = self.cover(scratch, base, start, following, 0) - base
        slots.place(first, scratch, low, count - (low - base))

    @device
    def cover(self, scratch: Scratch, at: int, start: int, seam: int, side: int) -> int:
        """Records the token that holds a seam's byte, and returns its place in `scratch`."""
        while scratch.ends[at] <= 2 * self.margin * seam:
            at, start = at + 1, scratch.ends[at]
        self.covers[2 * seam + side] = (start << 32) | scratch.ends[at]
        return at

    @device
    def in_step(self, model: Model, stream: Stream, start: int, scratch: Scratch, base: int) -> int:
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
        stop = next_edge(stream, self.has_edge, first + 1, first + 2 * self.margin - 4)
        count = model.encode(stream, first, utf8.char_start(text, stop), scratch, base)
        for at in range(base + 1, base + count):
            if scratch.ends[at - 1] >= first + self.margin * 2 // 3:
                offset = (scratch.ends[at] - start) % (scratch.ends[at] - scratch.ends[at - 1])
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
def encode_long(
    item: int,
    model: Model,
    stream: Stream,
    slots: Slots,
    queues: Queues,
    windows: Windows,
    arena: Arena,
    threads: int,
) -> None:
    """The threads take turns at the tasks: the seams, and then the pieces from the longest class down."""
    has_seams = windows.margin and queues.length(stream.state, SIZE_CLASSES - 1)
    task, size_class = item, SIZE_CLASSES
    tasks = stream.length() // (2 * windows.margin) + 1 if has_seams else 0
    while size_class >= queues.short_classes:
        if task >= tasks:
            task, size_class = task - tasks, size_class - 1
            tasks = queues.length(stream.state, max(size_class, 0))
            continue
        seam, start = task, (2 * task - 1) * windows.margin
        if size_class < SIZE_CLASSES:
            seam, start = 0, queues.piece(size_class, task)
            slots.ids[start] = EMPTY
        if size_class < SIZE_CLASSES or windows.is_seam(stream, seam):
            windows.encode_from(model, stream, start, seam, arena, slots)
        task += threads


@Kernel
def mend_seams(
    item: int, model: Model, stream: Stream, slots: Slots, queues: Queues, windows: Windows, arena: Arena
) -> None:
    """The first seam of a piece at which the windows disagree encodes all of it."""
    if not queues.length(stream.state, SIZE_CLASSES - 1) or stream.state[ARENA_USED] > arena.cells:
        return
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
    stop = next_edge(stream, windows.has_edge, start + 1, stream.capacity)
    base = arena.take(stream, ARENA_USED_AGAIN, stop - start)
    if base != NO_CELLS:
        slots.erase(start, stop)
        slots.place(start, arena.scratch, base, model.encode(stream, start, stop, arena.scratch, base))
