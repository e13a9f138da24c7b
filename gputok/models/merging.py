"""Merges symbols: always the pair of the lowest rank, and the leftmost of equals.

    l o w e r     (l, o) has rank 0 and (e, r) rank 1
    lo w e r
    lo w er

Merging several pairs at once would not be exact: a merge can make a pair that outranks them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gputok.models.model import Scratch
from gputok.runtime.language import (
    I32,
    I64,
    LOCAL_INTS,
    device,
    highest_bit,
    least_of_16,
    least_of_64,
    local_ints,
    low_bits,
    lowest_bit,
    outlined,
    without_lowest_bit,
)
from gputok.structures.key_index import MISSING, KeyIndex, build_key_index
from gputok.structures.tensors import table

NO_MERGE = (1 << 24) - 1  # Above every rank.
_DEAD = -1
LANE_BITS = 6
SHORT = LOCAL_INTS - 1


class Merges(NamedTuple):
    pairs: KeyIndex  # Of `left << id_bits | right`.
    results: I64  # By pair, plus one: `rank << 32 | merged`.
    id_bits: int  # The greatest number of so many bits is in no pair.

    @device
    def lookup_pair(self, left: int, right: int) -> tuple[int, int]:
        """The rank, or NO_MERGE, and the merged id."""
        return self.result(self.pairs.find(self.key(left, right)))

    @device
    def key(self, left: int, right: int) -> int:
        return left << self.id_bits | min(right, ~(-1 << self.id_bits))

    @device
    def result(self, pair: int) -> tuple[int, int]:
        result = self.results[pair + 1]
        return result >> 32, result & 0xFFFFFFFF

    def listed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each pair's left, right, rank and merged id."""
        slots = self.pairs.slots.numpy()
        keys, index = np.divmod(slots[slots != MISSING], 1 << self.pairs.index_bits)
        return *np.divmod(keys, 1 << self.id_bits), *np.divmod(self.results.numpy()[index + 1], 1 << 32)

    @device
    def merge(self, scratch: Scratch, base: int, count: int) -> int:
        """Merges the `count` symbols in `scratch` from `base` on, and returns how many are left."""
        if count > SHORT:
            return self.merge_long(scratch, base, count)
        return self.merge_short(scratch, base, count) if count > 1 else count

    @device
    def merge_short(self, scratch: Scratch, base: int, count: int) -> int:
        """A bit for each live symbol, and a vector minimum over `rank << 6 | position`."""
        ids, keys, merged = scratch.ids, local_ints(), local_ints()
        for k in range(LOCAL_INTS):
            keys[k] = NO_MERGE << LANE_BITS
        for k in range(count - 1):
            rank, merged[k] = self.lookup_pair(ids[base + k], ids[base + k + 1])
            keys[k] = rank << LANE_BITS | k
        alive = low_bits(count)
        while True:
            best = _least(keys, count)
            if best >= NO_MERGE << LANE_BITS:
                break
            at = best & LOCAL_INTS - 1
            token = merged[at]
            alive, previous, right, following = join_pair(scratch, base, alive, at, token)
            keys[at] = keys[right] = NO_MERGE << LANE_BITS
            if previous >= 0:
                rank, merged[previous] = self.lookup_pair(ids[base + previous], token)
                keys[previous] = rank << LANE_BITS | previous
            if following < count:
                rank, merged[at] = self.lookup_pair(token, ids[base + following])
                keys[at] = rank << LANE_BITS | at
        return gather_live(scratch, base, alive)

    @outlined
    def merge_long(self, scratch: Scratch, base: int, count: int) -> int:
        """O(n log n), by a tournament."""
        tournament = Tournament(scratch, base, count)
        link_up(scratch, base, count)
        for k in range(count):
            scratch.ranks[base + k] = self.rank_after(scratch, base, k, count)
        for node in range(count - 1, 0, -1):
            scratch.keys[base + node] = tournament.contest(node)
        while scratch.keys[base + 1] >> 32 < NO_MERGE:
            at = scratch.keys[base + 1] & 0xFFFFFFFF
            previous, right = join_linked(self, scratch, base, at)
            tournament.update(right, NO_MERGE)
            tournament.update(at, self.rank_after(scratch, base, at, count))
            if at:
                tournament.update(previous, self.rank_after(scratch, base, previous, count))
        return gather_linked(scratch, base, count)

    @outlined
    def rank_after(self, scratch: Scratch, base: int, at: int, count: int) -> int:
        following = scratch.links[base + at]
        if following >= count:
            return NO_MERGE
        return self.lookup_pair(scratch.ids[base + at], scratch.ids[base + following])[0]


@device
def join_pair(scratch: Scratch, base: int, alive: int, at: int, token: int) -> tuple[int, int, int, int]:
    """Returns who is left alive, and the symbols before, absorbed and after: -1 or 64 for none."""
    above = alive & -2 << at
    right = lowest_bit(above)
    scratch.ids[base + at], scratch.ends[base + at] = token, scratch.ends[base + right]
    previous, following = highest_bit(alive & ~(-1 << at)), lowest_bit(without_lowest_bit(above))
    return alive ^ 1 << right, previous, right, following


@device
def gather_live(scratch: Scratch, base: int, alive: int) -> int:
    out = base
    while alive:
        at, alive = base + lowest_bit(alive), without_lowest_bit(alive)
        out = scratch.push(out, scratch.ids[at], scratch.ends[at])
    return out - base


@device
def link_up(scratch: Scratch, base: int, count: int) -> None:
    """A live symbol links to the next, and the last dead cell behind it links back to it."""
    for k in range(count):
        scratch.links[base + k] = k + 1


@device
def join_linked(merges: Merges, scratch: Scratch, base: int, at: int) -> tuple[int, int]:
    """Returns the symbol before, or -1, and the one absorbed."""
    ids, links = scratch.ids, scratch.links
    right = links[base + at]
    following = links[base + right]
    ids[base + at] = merges.lookup_pair(ids[base + at], ids[base + right])[1]
    ids[base + right], scratch.ends[base + at] = _DEAD, scratch.ends[base + right]
    links[base + at], links[base + following - 1] = following, at
    return links[base + at - 1] if at and ids[base + at - 1] == _DEAD else at - 1, right


@device
def gather_linked(scratch: Scratch, base: int, count: int) -> int:
    at, out = 0, base
    while at < count:
        at, out = scratch.links[base + at], scratch.push(out, scratch.ids[base + at], scratch.ends[base + at])
    return out - base


@device
def _least(keys: I32, count: int) -> int:
    return least_of_64(keys, 0) if count > 16 else least_of_16(keys, 0)


class Tournament(NamedTuple):
    """A binary tree of minima of `rank << 32 | position`. Node `count + k` is pair k."""

    scratch: Scratch
    base: int
    size: int

    @device
    def key(self, node: int) -> int:
        if node < self.size:
            return self.scratch.keys[self.base + node]
        return self.scratch.ranks[self.base + node - self.size] << 32 | node - self.size

    @device
    def contest(self, node: int) -> int:
        return min(self.key(2 * node), self.key(2 * node + 1))

    @outlined
    def update(self, at: int, rank: int) -> None:
        self.scratch.ranks[self.base + at] = rank
        node = at + self.size >> 1
        while node:
            winner = self.contest(node)
            if winner == self.scratch.keys[self.base + node]:
                break
            self.scratch.keys[self.base + node], node = winner, node >> 1


def build_merges(merges: Sequence[tuple[int, int, int, int]] | np.ndarray) -> Merges:
    flat = np.asarray(merges, np.int64)
    rows = flat.reshape(-1, 4)
    left, right, rank, merged = rows[np.argsort(rows[:, 2], kind="stable")].T
    id_bits = int(right.max(initial=0) + 1).bit_length()
    results = table(np.append(NO_MERGE << 32, rank << 32 | merged), np.int64)
    return Merges(build_key_index(left << id_bits | right), results, id_bits)
