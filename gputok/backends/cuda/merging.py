"""BPE for a warp of short pieces, which all take one merge at a time together.

A team finds its piece's best pair among its cells, and its leader merges that pair. A merged
symbol stays in its first cell. The dead cells after it are not linked to anything, except that
the first and the last of them say where the symbol starts and ends:

    ids     lo  ·  w  est  ·  ·
"""

from typing import NamedTuple

from gputok.backends.cuda.pairs import PairTable
from gputok.backends.cuda.queues import LARGEST_CLASS
from gputok.backends.cuda.short_pieces import Team
from gputok.backends.cuda.slots import Slots
from gputok.models.bpe import Bpe, ByteAlphabet, PieceAlphabet
from gputok.models.merging import NO_MERGE
from gputok.models.model import Scratch
from gputok.runtime.language import choose, device, int32
from gputok.runtime.warp import (
    WARP,
    ballot,
    least_of_4,
    shared_f64,
    shared_i32,
    shared_i64,
    shuffle,
    store_vector,
    warp_barrier,
)
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING

_CELLS_PER_LANE = LARGEST_CLASS // WARP
_CELLS = WARP * (_CELLS_PER_LANE + 1)
_KEYS_PER_LANE = _CELLS_PER_LANE + 4  # Keys are read four at a time, so their spare cells come in fours.
_KEYS = WARP * _KEYS_PER_LANE
_PLACE_BITS = 10  # A key is `rank << _PLACE_BITS | place`, in 31 bits.
_PLACE, _NO_KEY = (1 << _PLACE_BITS) - 1, (1 << 31) - 1
_NO_KEYS = (_NO_KEY << 32) | _NO_KEY
_MOST_RANKS = _NO_KEY >> _PLACE_BITS


class ThreePlanes(NamedTuple):
    """For where the symbols' ends are not wanted, or each symbol is a byte."""

    keeps_ends: int = False

    @device
    def scratch(self) -> Scratch:
        ids, keys, merged = shared_i32(_CELLS), shared_i32(_KEYS), shared_i32(_CELLS)
        return Scratch(ids, keys, keys, merged, shared_i64(1), shared_f64(1))


class FourPlanes(NamedTuple):
    keeps_ends: int = True

    @device
    def scratch(self) -> Scratch:
        planes = shared_i32(_CELLS), shared_i32(_CELLS), shared_i32(_KEYS), shared_i32(_CELLS)
        return Scratch(*planes, shared_i64(1), shared_f64(1))


class Cells(NamedTuple):
    """A team's piece. `ranks` holds the key of the pair that starts at a cell, and `links` its merged id."""

    scratch: Scratch
    base: int
    keys: int  # Its first cell in `ranks`.
    length: int

    @device
    def id(self, at: int) -> int:
        return self.scratch.ids[int32(self.base + at)]

    @device
    def following(self, at: int) -> int:
        cell = self.id(min(int32(at + 1), int32(self.length - 1)))
        return int32(choose(cell < 0, ~cell >> _PLACE_BITS, at + 1))

    @device
    def previous(self, at: int) -> int:
        before = max(int32(at - 1), 0)
        return int32(choose(self.id(before) < 0, ~self.id(before) & _PLACE, before))

    @device
    def note(self, at: int, pair: tuple[int, int], exists: bool) -> None:
        rank, self.scratch.links[int32(self.base + at)] = pair
        key = choose(exists & (rank != NO_MERGE), (rank << _PLACE_BITS) | at, _NO_KEY)
        self.scratch.ranks[int32(self.keys + at)] = key

    @device
    def least_key(self, team: Team) -> int:
        """Each lane reads all its keys at once, and then the team compares notes."""
        best, first, step = _NO_KEY, int32(self.keys + 4 * team.member), int32(4 * team.lanes)
        if team.size > 16:
            for k in range(4, 8):
                best = min(best, least_of_4(self.scratch.ranks, int32(first + k * step)))
        if team.size > 8:
            for k in range(2, 4):
                best = min(best, least_of_4(self.scratch.ranks, int32(first + k * step)))
        for k in range(2):
            best = min(best, least_of_4(self.scratch.ranks, int32(first + k * step)))
        distance = 1
        while distance < int32(team.lanes):
            best, distance = (
                min(best, shuffle(best, (team.leader + team.member) ^ distance)),
                int32(2 * distance),
            )
        return best


class WarpMerger(NamedTuple):
    """A worker for `encode_short`."""

    bpe: Bpe
    pairs: PairTable
    planes: ThreePlanes | FourPlanes

    @device
    def cells_per_lane(self) -> int:
        return _CELLS_PER_LANE

    @device
    def encode(self, stream: Stream, team: Team, slots: Slots) -> None:
        scratch, base, count = self.planes.scratch(), int32(team.base), 0
        if team.member == 0 and team.start < team.stop:
            token = self.bpe.unreachable.exact(stream.text, team.start, team.stop)
            if token == MISSING:
                count = self.bpe.alphabet.to_symbols(stream.text, team.start, team.stop, scratch, base)
            else:
                slots.put(team.start, token, team.stop)
        count = shuffle(count, team.leader)
        cells = Cells(scratch, base, int32(team.leader * _KEYS_PER_LANE), count)
        warp_barrier()
        self.rank_pairs(cells, team)
        while True:
            warp_barrier()
            best = cells.least_key(team)
            if not ballot(best != _NO_KEY):
                break
            warp_barrier()
            if team.member == 0 and best != _NO_KEY:
                self.merge_at(cells, best & _PLACE)
        warp_barrier()
        if team.member == 0 and count:
            count = self.bpe.alphabet.finish(
                stream.text, team.start, scratch, base, self.gather(cells, team.start)
            )
            slots.place(team.start, scratch, base, count)

    @device
    def rank_pairs(self, cells: Cells, team: Team) -> None:
        """A lane takes four neighbouring cells at a time. Those beyond the piece get no key."""
        at = int32(4 * team.member)
        while at < team.size:
            store_vector(cells.scratch.ranks, cells.keys + at, _NO_KEYS, _NO_KEYS)
            if at + 1 < cells.length:
                last = int32(cells.length - 1)
                a, b, c = cells.id(at), cells.id(at + 1), cells.id(min(int32(at + 2), last))
                d, e = cells.id(min(int32(at + 3), last)), cells.id(min(int32(at + 4), last))
                first, second = self.pairs.look_up(a, b), self.pairs.look_up(b, c)
                third, fourth = self.pairs.look_up(c, d), self.pairs.look_up(d, e)
                cells.note(at, first, True)
                cells.note(at + 1, second, at + 1 < last)
                cells.note(at + 2, third, at + 2 < last)
                cells.note(at + 3, fourth, at + 3 < last)
            at = int32(at + 4 * team.lanes)

    @device
    def merge_at(self, cells: Cells, at: int) -> None:
        """It has no branches, so that the two lookups wait for memory together."""
        scratch, base = cells.scratch, cells.base
        token, right, previous = scratch.links[int32(base + at)], cells.following(at), cells.previous(at)
        following = cells.following(right)
        has_following = following < int32(cells.length)
        before, after = cells.id(previous), cells.id(choose(has_following, following, at))
        left_pair, right_pair = self.pairs.look_up(before, token), self.pairs.look_up(token, after)
        scratch.ids[int32(base + at)], scratch.ranks[int32(cells.keys + right)] = token, _NO_KEY
        bounds = ~((following << _PLACE_BITS) | at)
        scratch.ids[int32(base + at) + 1] = scratch.ids[int32(base + following) - 1] = bounds
        if self.planes.keeps_ends:
            scratch.ends[base + at] = scratch.ends[base + right]
        cells.note(previous, left_pair, True)  # The first symbol is its own previous one, so this goes first.
        cells.note(at, right_pair, has_following)

    @device
    def gather(self, cells: Cells, start: int) -> int:
        """Moves the live symbols to the front, and returns how many there are."""
        scratch, base, at, out = cells.scratch, cells.base, 0, 0
        while at < cells.length:
            following = cells.following(at)
            scratch.ids[base + out] = cells.id(at)
            scratch.ends[base + out] = (
                scratch.ends[base + at] if self.planes.keeps_ends else start + following
            )
            at, out = following, int32(out + 1)
        return out


def build_warp_merger(bpe: Bpe, pairs: PairTable, has_ends: bool) -> WarpMerger | None:
    """None if a rank would not fit in a key."""
    if bpe.merges.listed()[2].max(initial=0) >= _MOST_RANKS:
        return None
    keeps_ends = isinstance(bpe.alphabet, PieceAlphabet) or (
        has_ends and not isinstance(bpe.alphabet, ByteAlphabet)
    )
    return WarpMerger(bpe, pairs, FourPlanes() if keeps_ends else ThreePlanes())
