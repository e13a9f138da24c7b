"""Solves again the Unigram words whose result could depend on sentencepiece's running sum.

Only a text that has such a word is walked, and only as far as its last one. The sum advances by
the scores of the tokens already found; a word is solved only if it is doubtful, holds unknown
characters, or could take the sum past the point at which sentencepiece re-centres it.
"""

from gputok.models.slots import EMPTY, Slots
from gputok.models.staged import Misses
from gputok.models.unigram import RECENTRE_AT, Unigram
from gputok.models.windows import next_edge
from gputok.models.work import Work
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    block_has,
    device,
    highest_bit,
    low_bits,
    lowest_bit,
    without_lowest_bit,
)
from gputok.stages.stream import SKIP, Stream


@Kernel
def rescore(
    item: int, model: Unigram, stream: Stream, misses: Misses, work: Work, slots: Slots
) -> None:
    """A tile takes the texts that start in it."""
    start, stop = stream.bounds(item)
    for block in range(start, stop, BLOCK):
        skipped = block_has(stream.marks, block, SKIP) & low_bits(
            min(stop, stream.length() - 1) - block
        )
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
def _advance(
    model: Unigram, stream: Stream, slots: Slots, at: int, end: int, total: float
) -> tuple[bool, float]:
    """Whether adding up a word's tokens gives the sum after it, and that sum."""
    sure = abs(total) + (end - at) * model.scores[model.unknown_score + 1] < RECENTRE_AT
    while at < end and slots.ids[at] != EMPTY:
        score = model.scores[slots.ids[at]]
        sure &= score == score  # Tokens that the model cannot match have no score.
        at, total = at + 1, model.add(total, score)
    return sure, total
