"""BPE for a warp of short pieces, which all take one merge at a time together.

A team finds its piece's best pair among its cells, and its leader merges that pair. A merged
symbol stays in its first cell. The dead cells after it are not linked to anything, except that
the first and the last of them say where the symbol starts and ends:

    ids     lo  ·  w  est  ·  ·
"""

from typing import NamedTuple

from gputok.backends.cuda.queues import LARGEST_CLASS
from gputok.backends.cuda.short_pieces import Team
from gputok.backends.cuda.slots import Slots
from gputok.models.bpe import Bpe, PieceAlphabet
from gputok.models.merging import NO_MERGE
from gputok.models.model import Scratch
from gputok.runtime.language import I32, choose, device
from gputok.runtime.warp import WARP, ballot, int32, shared_f64, shared_i32, shared_i64, shuffle, warp_barrier
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING

_CELLS_PER_LANE = LARGEST_CLASS // WARP
_CELLS = WARP * (_CELLS_PER_LANE + 1)
_PLACE_BITS = 10  # A key is `rank << _PLACE_BITS | place`, in 31 bits.
_PLACE, _NO_KEY = (1 << _PLACE_BITS) - 1, (1 << 31) - 1
_MOST_RANKS = _NO_KEY >> _PLACE_BITS


class ThreePlanes(NamedTuple):
    """For an alphabet that never reads where its symbols end."""

    keeps_ends: int = False

    @device
    def scratch(self) -> Scratch:
        ids, keys, merged = shared_i32(_CELLS), shared_i32(_CELLS), shared_i32(_CELLS)
        return Scratch(ids, keys, keys, merged, shared_i64(1), shared_f64(1))


class FourPlanes(NamedTuple):
    keeps_ends: int = True

    @device
    def scratch(self) -> Scratch:
        planes = shared_i32(_CELLS), shared_i32(_CELLS), shared_i32(_CELLS), shared_i32(_CELLS)
        return Scratch(*planes, shared_i64(1), shared_f64(1))


class WarpMerger(NamedTuple):
    """A worker for `encode_short`. `ranks` holds each pair's key, and `links` the id that it merges to."""

    bpe: Bpe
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
                slots.ids[team.start] = token
        count = shuffle(count, team.leader)
        warp_barrier()
        at = team.member
        while at < count:
            following = scratch.ids[base + min(at + 1, count - 1)]
            pair = self.bpe.merges.lookup_pair(scratch.ids[base + at], following)
            _note_pair(scratch, base, at, pair, at + 1 < count)
            at = int32(at + team.lanes)
        while True:
            warp_barrier()
            best = _least_key(scratch.ranks, team, count)
            if not ballot(best != _NO_KEY):
                break
            warp_barrier()
            if team.member == 0 and best != _NO_KEY:
                self.merge_at(scratch, base, best & _PLACE, count)
        warp_barrier()
        if team.member == 0 and count:
            count = self.bpe.alphabet.finish(
                stream.text, team.start, scratch, base, self.gather(scratch, base, count)
            )
            slots.place(stream, team.start, scratch, base, count)

    @device
    def merge_at(self, scratch: Scratch, base: int, at: int, count: int) -> None:
        """It has no branches, so that the two lookups wait for memory together."""
        ids, token = scratch.ids, scratch.links[base + at]
        right = _following(ids, base, at, count)
        following, previous = _following(ids, base, right, count), _previous(ids, base, at)
        ids[base + at], scratch.ranks[base + right] = token, _NO_KEY
        ids[base + at + 1] = ids[base + following - 1] = ~(following << _PLACE_BITS | at)
        if self.planes.keeps_ends:
            scratch.ends[base + at] = scratch.ends[base + right]
        before, after = ids[base + previous], ids[base + choose(following < count, following, at)]
        left, right_pair = (
            self.bpe.merges.lookup_pair(before, token),
            self.bpe.merges.lookup_pair(token, after),
        )
        _note_pair(scratch, base, previous, left, True)
        _note_pair(scratch, base, at, right_pair, following < count)

    @device
    def gather(self, scratch: Scratch, base: int, count: int) -> int:
        """Moves the live symbols to the front, and returns how many there are."""
        at = out = 0
        while at < count:
            following = _following(scratch.ids, base, at, count)
            scratch.ids[base + out] = scratch.ids[base + at]
            if self.planes.keeps_ends:
                scratch.ends[base + out] = scratch.ends[base + at]
            at, out = following, out + 1
        return out


@device
def _note_pair(scratch: Scratch, base: int, at: int, pair: tuple[int, int], exists: bool) -> None:
    rank, scratch.links[base + at] = pair
    scratch.ranks[base + at] = choose(exists & (rank != NO_MERGE), rank << _PLACE_BITS | at, _NO_KEY)


@device
def _following(ids: I32, base: int, at: int, count: int) -> int:
    cell = ids[base + choose(at + 1 < count, at + 1, at)]
    return int32(choose(cell < 0, ~cell >> _PLACE_BITS, at + 1))


@device
def _previous(ids: I32, base: int, at: int) -> int:
    """The first symbol counts as its own."""
    before = max(at - 1, 0)
    return int32(choose(ids[base + before] < 0, ~ids[base + before] & _PLACE, before))


@device
def _least_key(keys: I32, team: Team, count: int) -> int:
    best, cell, stop = _NO_KEY, int32(team.base + team.member), int32(team.base + count)
    while cell < stop:
        best, cell = min(best, keys[cell]), int32(cell + team.lanes)
    step, lane = 1, team.leader + team.member
    while step < team.lanes:
        best, step = min(best, shuffle(best, lane ^ step)), int32(2 * step)
    return best


def build_warp_merger(bpe: Bpe, greatest_rank: int) -> WarpMerger | None:
    """None if a rank would not fit in a key."""
    if greatest_rank >= _MOST_RANKS:
        return None
    return WarpMerger(bpe, FourPlanes() if isinstance(bpe.alphabet, PieceAlphabet) else ThreePlanes())
