"""The pieces that a CPU thread's caches lack. They are put off, and then encoded many at a time:

encode_all(stream, misses, count, scratch)
"""

from typing import Any, NamedTuple

from gputok.models.model import Scratch
from gputok.runtime.language import I64, device, outlined
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING

MOST_MISSES = 64
# A miss: its piece; its cells in `scratch`; the count of its tokens, which is 0 until it is encoded; its
# gap in the output; its entry in the long cache; and an earlier miss with the same text, or MISSING.
FROM, TO, BASE, COUNT, GAP, ENTRY, TWIN, MISS = range(8)


@device
def take_from_twin(misses: I64, miss: int) -> None:
    """Shares the tokens of a miss's twin, unless they are provisional."""
    twin = misses[miss + TWIN]
    if twin != MISSING and misses[twin + COUNT] > 0:
        misses[miss + BASE], misses[miss + COUNT] = misses[twin + BASE], misses[twin + COUNT]


class OneByOne(NamedTuple):
    model: Any

    @outlined
    def encode_all(self, stream: Stream, misses: I64, count: int, scratch: Scratch) -> None:
        for miss in range(0, MISS * count, MISS):
            take_from_twin(misses, miss)
            if misses[miss + COUNT] == 0:
                start, stop = misses[miss + FROM], misses[miss + TO]
                misses[miss + COUNT] = self.model.encode(stream, start, stop, scratch, misses[miss + BASE])
