"""BPE dropout, with the distribution that tokenizers gives.

Candidate merges wait in a heap. One that is skipped is set aside until another is let through, and
that other may be out of date, so a skipped merge can get a second chance with nothing merged.

    cells:  | the heap | the candidates set aside |        each `rank << 32 | position`
"""

from typing import NamedTuple

import torch

from gputok.models.bpe import Bpe
from gputok.models.merging import NO_MERGE, gather_linked, join_linked, link_up
from gputok.models.work import Work
from gputok.runtime.language import I64, device, outlined, shift_right, wrapping_mul
from gputok.runtime.schedule import Program
from gputok.stages.stream import Stream

CERTAIN = 1 << 32  # A chance of 1.
CHANCE, SEED, FIRST_BYTE, DROPOUT_WORDS = range(4)


class Heap(NamedTuple):
    cells: I64
    base: int

    @outlined
    def push(self, size: int, key: int) -> int:
        cells, base, at = self.cells, self.base, size
        while at and cells[base + (at - 1 >> 1)] > key:
            cells[base + at], at = cells[base + (at - 1 >> 1)], at - 1 >> 1
        cells[base + at] = key
        return size + 1

    @device
    def set_least_aside(self, size: int) -> int:
        cells, base, size, at = self.cells, self.base, size - 1, 0
        least, last = cells[base], cells[base + size]
        while 2 * at + 1 < size:
            child = 2 * at + 1
            child += child + 1 < size and cells[base + child + 1] < cells[base + child]
            if last <= cells[base + child]:
                break
            cells[base + at], at = cells[base + child], child
        cells[base + at] = last
        cells[base + size] = least
        return size


class BpeDropout(NamedTuple):
    """A piece's random numbers depend only on the seed and on where in the batch it is."""

    bpe: Bpe
    settings: I64
    cells: I64  # Two for each byte: a merge takes one candidate and makes at most two.

    @device
    def encode(self, stream: Stream, start: int, stop: int, work: Work, base: int) -> int:
        place = self.settings[FIRST_BYTE] + stream.origin[start]
        count = self.bpe.alphabet.spell(stream.text, start, stop, work, base)
        count = self.merge(work, base, count, _scramble(self.settings[SEED] ^ _scramble(place)))
        return self.bpe.alphabet.settle(stream.text, start, work, base, count)

    @outlined
    def merge(self, work: Work, base: int, count: int, seed: int) -> int:
        heap, size, aside = Heap(self.cells, 2 * base), 0, 0
        link_up(work, base, count)
        for at in range(count):
            size = self.offer(heap, size, work, base, at, count)
        while size:
            size, seed = heap.set_least_aside(size), _scramble(seed)
            if shift_right(seed, 32) < self.settings[CHANCE]:
                aside += 1
                continue
            key = heap.cells[heap.base + size]
            while aside:
                size, aside = heap.push(size, heap.cells[heap.base + size + 1]), aside - 1
            at = key & 0xFFFFFFFF
            if work.ranks[base + at] == key >> 32:
                previous, right = join_linked(self.bpe.merges, work, base, at)
                work.ranks[base + right] = NO_MERGE
                size = self.offer(heap, size, work, base, at, count)
                size = self.offer(heap, size, work, base, previous, count) if at else size
        return gather_linked(work, base, count)

    @device
    def offer(self, heap: Heap, size: int, work: Work, base: int, at: int, count: int) -> int:
        rank = work.ranks[base + at] = self.bpe.merges.rank_after(work, base, at, count)
        return heap.push(size, rank << 32 | at) if rank < NO_MERGE else size


@device
def _scramble(state: int) -> int:
    """The next state of a random generator; also a good hash."""
    state = wrapping_mul(state ^ shift_right(state, 31) ^ 0x1B03738712FAD5C9, 0x5851F42D4C957F2D)
    return wrapping_mul(state ^ shift_right(state, 29), 0x2545F4914F6CDD1D)


def with_dropout(program: Program, bpe: Bpe, settings: torch.Tensor, capacity: int) -> BpeDropout:
    return BpeDropout(bpe, settings, program.buffer(2 * capacity, torch.int64))
