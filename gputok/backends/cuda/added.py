"""Looks for added tokens on CUDA.

Every thread tries the bytes of its tile. Tokens that overlap, or that strip the same spaces, must
be settled from left to right, so the thread that finds the first of such a cluster takes it all.
"""

from typing import NamedTuple

from gputok.backends.cuda.state import MODE
from gputok.backends.cuda.tiles import TILE, byte_of
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import U8, device, low_bits, lowest_bit, without_lowest_bit
from gputok.runtime.warp import load_vector, relaxed
from gputok.stages.added import Extents, Finder, take_tokens
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING


class ByteSearch(NamedTuple):
    first_bytes: U8

    @device
    def next_candidate(self, stream: Stream, at: int, stop: int) -> int:
        while at < stop and not self.first_bytes[stream.text[at]]:
            at += 1
        return at


@Kernel
def find_added(item: int, finder: Finder, stream: Stream, extents: Extents) -> None:
    tile, length = item * TILE, stream.length()
    if tile >= length:
        return
    (low, high), candidates = load_vector(stream.text, tile), 0
    for k in range(TILE):
        candidates |= finder.first_bytes[byte_of(low, high, k)] << k
    candidates &= low_bits(length - tile)
    # Other threads mark their tokens meanwhile. The rule takes those marks for plain text.
    marks = relaxed(stream.marks)
    view = Stream(
        stream.text, marks, stream.origin, stream.size, stream.state, stream.capacity, stream.has_origins
    )
    while candidates:
        at, candidates = tile + lowest_bit(candidates), without_lowest_bit(candidates)
        start = _cluster_start(finder, view, at)
        if start != MISSING:
            stop = at + 1
            while stop < length and not finder.restarts(view, stop):
                stop += 1
            take_tokens(
                finder, ByteSearch(finder.first_bytes), view, extents, stream.state[MODE], start, stop
            )


@device
def _cluster_start(finder: Finder, stream: Stream, first: int) -> int:
    """The restart before `first`, if a token starts there and none starts in between; or MISSING."""
    at = first
    while (finder.match_at(stream, at)[0] != MISSING) == (at == first):
        if at == 0 or finder.restarts(stream, at):
            return at
        at -= 1
    return MISSING
