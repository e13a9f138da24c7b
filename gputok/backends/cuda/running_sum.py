"""Solves again the Unigram words whose result could depend on sentencepiece's running sum.

A warp walks a text: only a text that has a provisional word, and only as far as its last one. The sum
advances by the scores of the tokens already found. A word is solved only if it is provisional, holds
unknown characters, or could bring the sum to be re-centred.

Float32 addition is not associative. But between two powers of two it rounds alike, except for ties, so
what some words add to the sum hardly ever depends on the sum. Each lane therefore takes the words
of a tile from a guess, and the lanes correct their guesses until each starts where the one before ends.
"""

from typing import NamedTuple

from gputok.backends.cuda.long_pieces import NO_CELLS, Arena
from gputok.backends.cuda.slots import EMPTY, Slots
from gputok.backends.cuda.state import ARENA_USED_AGAIN
from gputok.backends.cuda.tiles import STRETCH, THREADS, TILE, bytes_with, edges_of, marks_of, next_edge
from gputok.models.unigram import Unigram
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import F64, U8, device, highest_bit, low_bits, lowest_bit, without_lowest_bit
from gputok.runtime.warp import WARP, ballot, load_vector, shared_f64, shuffle, warp_barrier
from gputok.stages.stream import SKIP, Stream

_NONE = -1


class SumCells(NamedTuple):
    """A lane's part of the arena, which serves again for any word that fits it."""

    base: int
    size: int


class Walk(NamedTuple):
    model: Unigram
    stream: Stream
    slots: Slots
    has_edge: U8
    arena: Arena
    entries: F64  # By thread of the block: the sum before its words, and the sum after them.
    exits: F64

    @device
    def follow_stretch(
        self, tile: int, words: int, total: float, thread: int, cells: SumCells
    ) -> tuple[float, SumCells]:
        """The whole warp calls this. `words` has a bit for each that starts in the lane's tile."""
        first, entry, after = thread & -WARP, total, total
        provisional = bytes_with(*load_vector(self.slots.provisional, tile), 1) & words if words else 0
        solved, is_stale = 0, True
        for turn in range(WARP + 1):  # After the first, each turn puts at least one more lane right.
            if is_stale:
                wanted = solved | (provisional if turn else 0)
                after, solved, cells = self.follow_words(tile, words, wanted, entry, cells)
            warp_barrier()
            self.entries[thread], self.exits[thread] = entry, after
            warp_barrier()
            is_stale = (provisional & ~solved) != 0
            if not ballot(is_stale or entry != (self.exits[thread - 1] if thread > first else total)):
                break
            guess = total
            for other in range(first, thread):
                before, found = self.entries[other], self.exits[other]
                guess = found if guess == before else self.model.add(guess, found - before)
            entry, is_stale = guess, is_stale or guess != entry
        return self.exits[first + WARP - 1], cells

    @device
    def follow_words(
        self, tile: int, words: int, solved: int, total: float, cells: SumCells
    ) -> tuple[float, int, SumCells]:
        """Solves the words in `solved`, and adds any others that need it. Also returns the sum after all."""
        stream, slots, scratch = self.stream, self.slots, self.arena.scratch
        while words:
            at, words = tile + lowest_bit(words), without_lowest_bit(words)
            end = (
                tile + lowest_bit(words)
                if words
                else next_edge(stream, self.has_edge, at + 1, stream.capacity)
            )
            is_sure, after = self.add_tokens(at, end, total)
            if (solved >> (at - tile)) & 1 or not is_sure:
                solved |= 1 << (at - tile)
                if end - at > cells.size:
                    cells = SumCells(self.arena.take(stream, ARENA_USED_AGAIN, end - at), end - at)
                after = total
                if cells.base != NO_CELLS:
                    count, after = self.model.solve(stream.text, at, end, scratch, cells.base, total)
                    slots.erase(at, end)
                    slots.place(at, scratch, cells.base, abs(count))
            total = after
        return total, solved, cells

    @device
    def add_tokens(self, at: int, end: int, total: float) -> tuple[bool, float]:
        """Whether adding up a word's tokens gives the sum after it, and that sum."""
        model, ids = self.model, self.slots.ids
        stays_below = model.stays_below_recentring(total, end - at)
        while at < end and ids[at] != EMPTY:
            at, total = at + 1, model.add(total, model.scores[ids[at]])
        return stays_below and total == total, total  # The score of a token that matches nothing is NaN.


@Kernel
def follow_sums(item: int, model: Unigram, stream: Stream, slots: Slots, has_edge: U8, arena: Arena) -> None:
    """A warp takes the texts that start in its stretch, one after another."""
    own, lane = item * TILE, item & (WARP - 1)
    if (own & -STRETCH) >= stream.length():
        return
    walk = Walk(model, stream, slots, has_edge, arena, shared_f64(THREADS), shared_f64(THREADS))
    skipped, cells = bytes_with(*marks_of(stream, own), SKIP), SumCells(0, 0)
    follows_skip = 0 < own < stream.length() and (stream.marks[own - 1] & SKIP) != 0
    starts = ((skipped << 1) | follows_skip) & ~skipped & low_bits(TILE)
    while True:
        leader = lowest_bit(ballot(starts != 0))
        if leader >= WARP:
            return
        first = shuffle(own + lowest_bit(starts), leader)
        starts = without_lowest_bit(starts) if lane == leader else starts
        last, total = _last_provisional(stream, slots.provisional, first, lane), 0.0
        for start in range(first & -TILE, last + 1, STRETCH):
            tile = start + lane * TILE
            words = edges_of(stream, tile) if tile <= last else 0
            words &= low_bits(last + 1 - tile) & ~low_bits(first - tile)
            total, cells = walk.follow_stretch(tile, words, total, item & (THREADS - 1), cells)


@device
def _last_provisional(stream: Stream, provisional: U8, first: int, lane: int) -> int:
    """The whole warp calls this: the last provisional word of the text that starts at `first`, or _NONE."""
    tile, last = (first & -TILE) + lane * TILE, _NONE
    while True:
        ends, flags = 1, 0
        if tile < stream.length():
            ends = bytes_with(*marks_of(stream, tile), SKIP) & ~low_bits(first - tile)
            flags = bytes_with(*load_vector(provisional, tile), 1) & ~low_bits(first - tile)
        flags, ending = flags & low_bits(lowest_bit(ends)), ballot(ends != 0)
        flagged = ballot(flags != 0) & low_bits(lowest_bit(ending) + 1)
        if flagged:
            last = shuffle(tile + highest_bit(flags), highest_bit(flagged))
        if ending:
            return last
        tile += STRETCH
