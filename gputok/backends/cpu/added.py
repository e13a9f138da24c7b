"""Looks for added tokens on the CPU, 64 bytes at a time."""

from typing import NamedTuple

import numpy as np

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import BLOCK, I32, I64, block_between, device, lowest_bit
from gputok.stages.added import Extents, Finder, take_tokens
from gputok.stages.stream import Stream
from gputok.structures.tensors import table

_MOST_RANGES = 8


class RangeSearch(NamedTuple):
    ranges: I32  # Pairs of low and high, which cover every token's first byte.
    range_count: int

    @device
    def next_candidate(self, stream: Stream, at: int, stop: int) -> int:
        block = at & -BLOCK
        wanted = -1 << at - block
        while block < stop:
            candidates = 0
            for k in range(0, 2 * self.range_count, 2):
                candidates |= block_between(stream.text, block, self.ranges[k], self.ranges[k + 1])
            if candidates & wanted:
                return block + lowest_bit(candidates & wanted)
            block, wanted = block + BLOCK, -1
        return stop


@Kernel
def find_added(
    item: int, finder: Finder, search: RangeSearch, stream: Stream, specials: I64, extents: Extents
) -> None:
    take_tokens(finder, search, stream, extents, specials[0], 0, stream.length())


def build_range_search(finder: Finder) -> RangeSearch:
    """The ranges part at the widest gaps between first bytes."""
    values = np.flatnonzero(finder.first_bytes.numpy())
    steps = np.diff(values)
    widest = np.argsort(-steps, kind="stable")[: _MOST_RANGES - 1]
    groups = np.split(values, np.sort(widest[steps[widest] > 1]) + 1)
    return RangeSearch(table([(group[0], group[-1]) for group in groups]), len(groups))
