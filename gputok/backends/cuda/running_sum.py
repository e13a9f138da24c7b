"""Solves again the Unigram words whose result could depend on sentencepiece's running sum.

Float32 addition is not associative, so one thread walks a text: only a text that has such a word,
and only as far as its last one. The sum advances by the scores of the tokens already found. A word
is solved only if it is provisional, holds unknown characters, or could bring the sum to be re-centred.
"""

from gputok.backends.cuda.long_pieces import NO_CELLS, Arena
from gputok.backends.cuda.slots import EMPTY, Slots
from gputok.backends.cuda.state import ARENA_USED_AGAIN
from gputok.backends.cuda.tiles import TILE, bytes_with, marks_of, next_edge
from gputok.models.unigram import Unigram
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import U8, device, highest_bit, low_bits, lowest_bit, without_lowest_bit
from gputok.runtime.warp import load_vector
from gputok.stages.stream import SKIP, Stream


@Kernel
def follow_sums(item: int, model: Unigram, stream: Stream, slots: Slots, has_edge: U8, arena: Arena) -> None:
    """A thread takes the texts that start in its tile."""
    tile = item * TILE
    if tile >= stream.length():
        return
    skipped = bytes_with(*marks_of(stream, tile), SKIP)
    starts = (
        ((skipped << 1) | (tile > 0 and (stream.marks[tile - 1] & SKIP) != 0)) & ~skipped & low_bits(TILE)
    )
    while starts:
        at, starts = tile + lowest_bit(starts), without_lowest_bit(starts)
        last, total = _last_provisional(stream, slots.provisional, at), 0.0
        while at <= last:
            end = next_edge(stream, has_edge, at + 1, stream.capacity)
            is_sure, after = _advance(model, slots, at, end, total)
            if slots.provisional[at] or not is_sure:
                base = arena.take(stream, ARENA_USED_AGAIN, end - at)
                if base != NO_CELLS:
                    count, after = model.solve(stream.text, at, end, arena.scratch, base, total)
                    slots.erase(at, end)
                    slots.place(stream, at, arena.scratch, base, abs(count))
            at, total = end, after


@device
def _last_provisional(stream: Stream, provisional: U8, at: int) -> int:
    """The last provisional piece of the text that starts at `at`, or 0."""
    tile, last = at & -TILE, 0
    wanted = -1 << (at - tile)
    while True:
        ends = bytes_with(*marks_of(stream, tile), SKIP) & wanted
        flags = bytes_with(*load_vector(provisional, tile), 1) & wanted & low_bits(lowest_bit(ends))
        last = tile + highest_bit(flags) if flags else last
        if ends:
            return last
        tile, wanted = tile + TILE, -1


@device
def _advance(model: Unigram, slots: Slots, at: int, end: int, total: float) -> tuple[bool, float]:
    """Whether adding up a word's tokens gives the sum after it, and that sum."""
    stays_below = model.stays_below_recentring(total, end - at)
    while at < end and slots.ids[at] != EMPTY:
        at, total = at + 1, model.add(total, model.scores[slots.ids[at]])
    return stays_below and total == total, total  # The score of a token that matches nothing is NaN.
