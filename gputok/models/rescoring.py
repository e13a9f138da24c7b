"""Solves again the Unigram words whose result could depend on sentencepiece's running sum.

Only a text that has such a word is walked, and only as far as its last one. The sum advances by
the scores of the tokens already found; a word is solved only if it is doubtful, holds unknown
characters, or could take the sum past the point at which sentencepiece re-centres it.
"""

from typing import NamedTuple

from gputok.models.piece_table import PieceTable, nth_id
from gputok.models.slots import EMPTY, Slots
from gputok.models.staged import Misses
from gputok.models.unigram import RECENTRE_AT, Unigram
from gputok.models.windows import next_edge
from gputok.models.work import Work
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    F64,
    block_has,
    device,
    highest_bit,
    low_bits,
    lowest_bit,
    without_lowest_bit,
)
from gputok.stages.stream import CURSOR, SKIP, Stream

_NAN = float("nan")


@Kernel
def rescore(item: int, model: Unigram, stream: Stream, misses: Misses, work: Work, slots: Slots) -> None:
    """A tile takes the texts that start in it."""
    start, stop = stream.bounds(item)
    for block in range(start, stop, BLOCK):
        skipped = block_has(stream.marks, block, SKIP) & low_bits(min(stop, stream.length() - 1) - block)
        while skipped:
            at, skipped = block + lowest_bit(skipped) + 1, without_lowest_bit(skipped)
            last, total = _last_doubt(stream, misses, at), 0.0
            while at <= last:
                end = next_edge(stream, at + 1, stream.capacity)
                sure, after = _advance(model, stream, slots, at, end, total)
                if misses.doubtful[at] or not sure:
                    count, after, _ = model.solve(stream.text, at, end, work, at, total)
                    slots.erase(stream, at, end)
                    slots.place(stream, at, work, at, count)
                at, total = end, after


@device
def _last_doubt(stream: Stream, misses: Misses, at: int) -> int:
    """The last doubtful piece of the text that starts at `at`, or 0."""
    block, last = at & -BLOCK, 0
    wanted = -1 << at - block
    while True:
        ends = block_has(stream.marks, block, SKIP) & wanted
        doubts = block_has(misses.doubtful, block, 1) & wanted & low_bits(lowest_bit(ends))
        last = block + highest_bit(doubts) if doubts else last
        if ends:
            return last
        block, wanted = block + BLOCK, -1


@device
def _is_far_from_recentring(model: Unigram, size: int, total: float) -> bool:
    return abs(total) + size * model.scores[model.unknown_score + 1] < RECENTRE_AT


@device
def _advance(
    model: Unigram, stream: Stream, slots: Slots, at: int, end: int, total: float
) -> tuple[bool, float]:
    """Whether adding up a word's tokens gives the sum after it, and that sum."""
    is_far = _is_far_from_recentring(model, end - at, total)
    while at < end and slots.ids[at] != EMPTY:
        at, total = at + 1, model.add(total, model.scores[slots.ids[at]])
    return is_far and total == total, total  # The score of a token that matches nothing is NaN.


class RunningUnigram(NamedTuple):
    """The same for the CPU schedule: at a doubtful word, it catches the sum up from the last one."""

    unigram: Unigram
    pieces: PieceTable
    spare: Work
    total: F64  # The sum at the position `state[CURSOR]`.

    @device
    def encode(self, stream: Stream, start: int, stop: int, work: Work, base: int) -> int:
        count = self.unigram.encode(stream, start, stop, work, base)
        if count >= 0 or stream.marks[start - 1] & SKIP:
            return count
        at, cursor = start, stream.state[CURSOR]
        while at > cursor and not stream.marks[at - 1] & SKIP:
            at -= 1
        total = self.total[0] if at == cursor else 0.0
        while at < start:
            end = next_edge(stream, at + 1, stream.capacity)
            after = self.known_sum(stream, at, end, total)
            if after != after:
                after = self.unigram.solve(stream.text, at, end, self.spare, 0, total)[1]
            at, total = end, after
        count, total, _ = self.unigram.solve(stream.text, start, stop, work, base, total)
        stream.state[CURSOR], self.total[0] = stop, total
        return -count

    @device
    def known_sum(self, stream: Stream, at: int, end: int, total: float) -> float:
        """The sum after a word, if the piece table settles it; or NaN."""
        model, (low, high) = self.unigram, self.pieces.key(stream.text, at, end - at)
        count, first, second = self.pieces.probe(self.pieces.line(low, high), low, high)
        if count == 0 or not _is_far_from_recentring(model, end - at, total):
            return _NAN
        for k in range(count):
            total = model.add(total, model.scores[nth_id(first, second, k)])
        return total
