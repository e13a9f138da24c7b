"""An index from each common pair of tokens to the cells where it starts, kept up as pairs merge.

A pair's places are all listed at once, when the newer of its tokens is made. From then on it can
only lose them, to other merges, and nothing is done about that until it comes first in the queue.
Then it is counted again: if it has lost none it is truly the commonest, and otherwise it goes back.
So no table of pairs is needed, and a merge costs only as much as the places where it happens.
"""

from typing import NamedTuple

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, Ints, device, outlined, prefetch
from gputok.training.cells import END, SymbolCells
from gputok.training.queue import NO_PAIR, SIZE, START, PairQueue, halves_of, pair_of

# The words of an index's state: the best pair and its list, which are out of the queue; the token that it
# is to become; and the places in use.
BEST, BEST_START, BEST_STOP, TOKEN, USED, INDEX_WORDS = range(6)
PLACES_PER_TOKEN = 3  # One at first. Each join then uses up a token, and makes at most two.
_WEIGHT, _PLACES, _CURSOR, TALLY = range(4)  # What is noted about each neighbour of a token.
_UNLISTED = -1
_AHEAD = 12  # Places whose cells are being fetched while one is worked on.


class PairIndex(NamedTuple):
    cells: SymbolCells
    queue: PairQueue
    places: Ints  # The pairs' lists, end to end. Each is in ascending order.
    tallies: I64  # [token, TALLY]. Weights and places are zero between calls of `list_pairs`.
    neighbours: I32  # The tokens whose tallies are in use.
    state: I64

    @device
    def place(self, k: int, stop: int) -> int:
        """Place k of a list that is being read in order."""
        self.cells.fetch(self.places[min(k + _AHEAD, stop - 1)])
        return self.places[k]

    @device
    def pair_beside(self, at: int, leftward: bool) -> tuple[int, int]:
        """Where a pair with the token at `at` starts, and its other token, or END if there is none."""
        cells = self.cells
        if not leftward:
            return at, cells.symbols[cells.after(at)]
        previous = cells.before(at)
        # A pair of the token with itself is found rightward.
        return previous, END if cells.symbols[previous] == cells.symbols[at] else cells.symbols[previous]

    @outlined
    def list_pairs(self, token: int, start: int, stop: int, leftward: bool) -> None:
        """Lists and queues a token's pairs with its neighbours on one side. It is at `places[start:stop]`."""
        tallies, used, found = self.tallies, self.state[USED], self.tally_neighbours(start, stop, leftward)
        for k in range(found):
            other = self.neighbours[k]
            tally, pair = TALLY * other, pair_of(other, token) if leftward else pair_of(token, other)
            tallies[tally + _CURSOR] = _UNLISTED
            if self.queue.admits(tallies[tally + _WEIGHT], pair):
                first = tallies[tally + _CURSOR] = self.state[USED]
                self.state[USED] += tallies[tally + _PLACES]
                self.queue.push((tallies[tally + _WEIGHT], pair, first, self.state[USED]))
            tallies[tally + _WEIGHT] = tallies[tally + _PLACES] = 0
        if self.state[USED] > used:
            self.fill_lists(start, stop, leftward)

    @device
    def fill_lists(self, start: int, stop: int, leftward: bool) -> None:
        tallies = self.tallies
        for k in range(start, stop):
            at, other = self.pair_beside(self.place(k, stop), leftward)
            if other != END and tallies[TALLY * other + _CURSOR] != _UNLISTED:
                self.places[tallies[TALLY * other + _CURSOR]] = at
                tallies[TALLY * other + _CURSOR] += 1

    @device
    def tally_neighbours(self, start: int, stop: int, leftward: bool) -> int:
        found = 0
        for k in range(start, stop):
            at, other = self.pair_beside(self.place(k, stop), leftward)
            if other != END:
                self.neighbours[found] = other
                found += self.tallies[TALLY * other + _PLACES] == 0
                self.tallies[TALLY * other + _PLACES] += 1
                self.tallies[TALLY * other + _WEIGHT] += self.cells.weight(at)
        return found

    @device
    def recount(self, pair: int, start: int, stop: int) -> tuple[int, int]:
        """Drops the places that a pair has lost. Returns its count and its list's new end."""
        (left, right), count, kept = halves_of(pair), 0, start
        for k in range(start, stop):
            at = self.place(k, stop)
            if self.cells.has_pair(at, left, right):
                self.places[kept], kept, count = at, kept + 1, count + self.cells.weight(at)
        return count, kept


@Kernel
def count_tokens(item: int, cells: SymbolCells, counts: I64) -> None:
    """Adds up the cells that each token starts in."""
    for at in range(cells.size):
        if 0 <= cells.symbols[at] < END:
            counts[cells.symbols[at]] += 1


@Kernel
def index_pairs(item: int, index: PairIndex, starts: I64, tokens: int) -> None:
    """Sorts the cells by token, into `places` from each token's start on, and lists pairs from those.

    The lists fill `places` from its beginning, so the first start must leave room for any one token's.
    """
    cells, start = index.cells, starts[0]
    for at in range(cells.size):
        if 0 <= cells.symbols[at] < END:
            index.places[starts[cells.symbols[at]]] = at
            starts[cells.symbols[at]] += 1
    for token in range(tokens):
        index.list_pairs(token, start, starts[token], False)
        start = starts[token]


@Kernel
def find_best(item: int, index: PairIndex) -> None:
    """Takes the commonest pair out of the queue, or finds NO_PAIR if the queue runs out."""
    queue, state = index.queue, index.state
    while queue.state[SIZE]:
        queued_count, pair, start, stop = queue.get(0)
        for k in range(start, min(start + _AHEAD, stop)):
            index.cells.fetch(index.places[k])
        queue.pop()
        prefetch(index.places, queue.get(0)[START])
        count, stop = index.recount(pair, start, stop)
        if count == queued_count:
            state[BEST], state[BEST_START], state[BEST_STOP] = pair, start, stop
            return
        if queue.admits(count, pair):
            queue.push((count, pair, start, stop))
    state[BEST] = NO_PAIR


@Kernel
def merge_best(item: int, index: PairIndex) -> None:
    """Joins the best pair everywhere. As in encoding, `a a a` becomes `aa a`."""
    state = index.state
    (left, right), start, stop = halves_of(state[BEST]), state[BEST_START], state[BEST_STOP]
    token, joined = state[TOKEN], start
    for k in range(start, stop):
        at = index.place(k, stop)
        if index.cells.has_pair(at, left, right):
            index.cells.join(at, token)
            index.places[joined], joined = at, joined + 1
    index.list_pairs(token, start, joined, False)
    index.list_pairs(token, start, joined, True)
