"""BPE dropout, with the distribution that tokenizers gives.

Candidate merges wait in a heap. One that is skipped is set aside until another is let through, and
that other may be out of date, so a skipped merge can get a second chance with nothing merged.

    cells:  | the heap | the candidates set aside |        each `rank << 32 | position`
"""

from typing import NamedTuple

from gputok.models.bpe import Bpe
from gputok.models.merging import NO_MERGE, gather_linked, join_linked, link_up
from gputok.models.model import Scratch
from gputok.models.randomness import STRENGTH, first_state, scramble
from gputok.runtime.language import I64, device, outlined, shift_right
from gputok.stages.stream import Stream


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
    bpe: Bpe
    settings: I64
    cells: I64  # Two for each byte: a merge takes one candidate and makes at most two.

    @device
    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        count = self.bpe.alphabet.to_symbols(stream.text, start, stop, scratch, base)
        count = self.merge(scratch, base, count, first_state(self.settings, stream, start))
        return self.bpe.alphabet.finish(stream.text, start, scratch, base, count)

    @outlined
    def merge(self, scratch: Scratch, base: int, count: int, seed: int) -> int:
        heap, size, aside = Heap(self.cells, 2 * base), 0, 0
        link_up(scratch, base, count)
        for at in range(count):
            size = self.offer(heap, size, scratch, base, at, count)
        while size:
            size, seed = heap.set_least_aside(size), scramble(seed)
            if shift_right(seed, 32) < self.settings[STRENGTH]:
                aside += 1
                continue
            key = heap.cells[heap.base + size]
            while aside:
                size, aside = heap.push(size, heap.cells[heap.base + size + 1]), aside - 1
            at = key & 0xFFFFFFFF
            if scratch.ranks[base + at] == key >> 32:
                previous, right = join_linked(self.bpe.merges, scratch, base, at)
                scratch.ranks[base + right] = NO_MERGE
                size = self.offer(heap, size, scratch, base, at, count)
                size = self.offer(heap, size, scratch, base, previous, count) if at else size
        return gather_linked(scratch, base, count)

    @device
    def offer(self, heap: Heap, size: int, scratch: Scratch, base: int, at: int, count: int) -> int:
        rank = scratch.ranks[base + at] = self.bpe.merges.rank_after(scratch, base, at, count)
        return heap.push(size, rank << 32 | at) if rank < NO_MERGE else size
