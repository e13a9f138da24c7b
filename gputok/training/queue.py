"""The pairs that may be merged next, in a heap: the commonest first, then the one with smaller ids.

    entry:  | count | left, right | start | stop |      its places are `places[start:stop]`

Most pairs are too rare ever to be merged, so the heap has a fixed size. When it fills, its worse
half is dropped, and the best of those becomes the floor: a pair must beat that to get in. Whatever
is missing from the heap is thus worse than all that is in it.
"""

from typing import NamedTuple

from gputok.runtime.language import I64, device, outlined

COUNT, PAIR, START, STOP, ENTRY = range(5)
SIZE, FLOOR_COUNT, FLOOR_PAIR, QUEUE_WORDS = range(4)  # The words of a queue's state.
NO_PAIR = -1  # As the floor's pair: no pair with the floor's count beats it.


@device
def pair_of(left: int, right: int) -> int:
    return (left << 32) | right


@device
def halves_of(pair: int) -> tuple[int, int]:
    return pair >> 32, pair & 0xFFFFFFFF


@device
def _beats(count: int, pair: int, other_count: int, other_pair: int) -> bool:
    """Without a branch, which could not be predicted: a smaller pair is worth one more."""
    return count + (pair < other_pair) > other_count


class PairQueue(NamedTuple):
    entries: I64  # [capacity, ENTRY]
    state: I64
    capacity: int  # At least 2.

    @device
    def get(self, index: int) -> tuple[int, int, int, int]:
        entries, at = self.entries, ENTRY * index
        return entries[at + COUNT], entries[at + PAIR], entries[at + START], entries[at + STOP]

    @device
    def put(self, index: int, entry: tuple[int, int, int, int]) -> None:
        entries, at = self.entries, ENTRY * index
        entries[at + COUNT], entries[at + PAIR], entries[at + START], entries[at + STOP] = entry

    @device
    def is_beaten(self, index: int, entry: tuple[int, int, int, int]) -> bool:
        held = self.get(index)
        return _beats(entry[COUNT], entry[PAIR], held[COUNT], held[PAIR])

    @device
    def admits(self, count: int, pair: int) -> bool:
        return _beats(count, pair, self.state[FLOOR_COUNT], self.state[FLOOR_PAIR])

    @outlined
    def push(self, entry: tuple[int, int, int, int]) -> None:
        """The entry must be one that the queue admits."""
        at = self.state[SIZE]
        while at and self.is_beaten((at - 1) >> 1, entry):
            self.put(at, self.get((at - 1) >> 1))
            at = (at - 1) >> 1
        self.put(at, entry)
        self.state[SIZE] += 1
        if self.state[SIZE] == self.capacity:
            self.drop_worse_half()

    @outlined
    def pop(self) -> tuple[int, int, int, int]:
        size = self.state[SIZE] = self.state[SIZE] - 1
        best, last, at = self.get(0), self.get(size), 0
        while 2 * at + 1 < size:
            child = 2 * at + 1
            child += self.is_beaten(child, self.get(min(child + 1, size - 1)))
            if self.is_beaten(child, last):
                break
            self.put(at, self.get(child))
            at = child
        self.put(at, last)
        return best

    @outlined
    def drop_worse_half(self) -> None:
        """Sorts the better half into the space that taking it out frees. A sorted list is a heap."""
        kept = self.capacity // 2
        for k in range(kept):
            self.put(self.capacity - 1 - k, self.pop())
        self.state[FLOOR_COUNT], self.state[FLOOR_PAIR] = self.entries[COUNT], self.entries[PAIR]
        for k in range(kept):
            self.put(k, self.get(self.capacity - 1 - k))
        self.state[SIZE] = kept
