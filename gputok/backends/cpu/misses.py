"""The pieces that the CPU's caches lack. They are put off, and then encoded many at a time."""

from typing import NamedTuple, Protocol

from gputok.models.model import Model, Scratch
from gputok.runtime.language import I64, device, outlined
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING

MOST_MISSES = 64
# A miss: its piece; its cells in `scratch`; the count of its tokens, which is 0 until it is encoded; its
# gap in the output; its entry in the long cache; and an earlier miss with the same text, or MISSING.
FROM, TO, BASE, COUNT, GAP, ENTRY, SAME_AS, MISS = range(8)


class MissEncoder(Protocol):
    def encode_all(self, stream: Stream, misses: I64, count: int, scratch: Scratch) -> None:
        """Gives a COUNT to each of so many misses that has none yet."""


@device
def share_tokens(misses: I64, miss: int) -> None:
    """Shares the tokens of an earlier miss with the same text, unless they are provisional."""
    earlier = misses[miss + SAME_AS]
    if earlier != MISSING and misses[earlier + COUNT] > 0:
        misses[miss + BASE], misses[miss + COUNT] = misses[earlier + BASE], misses[earlier + COUNT]


class Uncached(NamedTuple):
    """Makes all of a model's results provisional, so that none is kept or shared."""

    model: Model

    @device
    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        return -abs(self.model.encode(stream, start, stop, scratch, base))


class OneByOne(NamedTuple):
    model: Model

    @outlined
    def encode_all(self, stream: Stream, misses: I64, count: int, scratch: Scratch) -> None:
        for miss in range(0, MISS * count, MISS):
            share_tokens(misses, miss)
            if misses[miss + COUNT] == 0:
                start, stop = misses[miss + FROM], misses[miss + TO]
                misses[miss + COUNT] = self.model.encode(stream, start, stop, scratch, misses[miss + BASE])
