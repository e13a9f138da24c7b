"""The pieces that the CPU's caches lack.

Each is put off, and leaves a gap in the output. Later they are encoded together, and the gaps are closed.
"""

from typing import NamedTuple, Protocol

from gputok.backends.cpu.long_pieces import LongPieces, same_text
from gputok.models.model import Model, Scratch
from gputok.models.piece_table import MAX_BYTES, MAX_IDS, PieceTable
from gputok.runtime.language import (
    I32,
    I64,
    LOCAL_INTS,
    U8,
    device,
    load_word,
    local_ints,
    outlined,
    store_word,
)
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


SPARE = 8  # Ids, after each gap and each buffer.
_KNOWN = -1


class Output(NamedTuple):
    ids: I32
    offsets: I64  # Where each row's ids start, and the last one's end.
    # If `has_ends`: where in the stream each token ends, and where each row's ROW byte is.
    ends: I32
    markers: I32
    has_ends: int
    capacity: int


class Caches(NamedTuple):
    """What the threads have learnt. They all read and write the same tables."""

    short: PieceTable
    long: LongPieces


class Deferred(NamedTuple):
    """Misses, each of which has left a gap in the output a little longer than its piece."""

    misses: I64  # [miss, MISS]

    @device
    def put_off(self, number: int, caches: Caches, text: U8, start: int, stop: int, gap: int) -> None:
        miss, entry = MISS * number, caches.long.entry_for(text, start, stop)
        self.misses[miss + FROM], self.misses[miss + TO] = start, stop
        self.misses[miss + GAP], self.misses[miss + ENTRY] = gap, entry
        caches.long.fetch(entry)

    @device
    def recall(self, count: int, long: LongPieces, text: U8, scratch: Scratch, has_ends: int) -> None:
        """Gives each miss its cells, and finds those that are in the long cache or repeat an earlier one.

        A new name in source code, or in a news story, is likely to come again within a few lines.
        """
        misses, base, latest = self.misses, 0, local_ints()  # `latest` has a miss for each hash.
        for k in range(LOCAL_INTS):
            latest[k] = MISSING
        for miss in range(0, MISS * count, MISS):
            start, stop, entry = misses[miss + FROM], misses[miss + TO], misses[miss + ENTRY]
            tokens, earlier = (
                long.recall(entry, text, start, stop, scratch.ids, scratch.ends, base, has_ends),
                MISSING,
            )
            if not tokens:
                hashed = long.number_of(entry) & LOCAL_INTS - 1
                other, latest[hashed] = latest[hashed], miss
                is_likely = (other != MISSING) & (misses[max(other, 0) + ENTRY] == entry)
                if is_likely and same_text(text, start, stop, misses[other + FROM], misses[other + TO]):
                    earlier = latest[hashed] = other
            misses[miss + BASE], misses[miss + COUNT], misses[miss + SAME_AS] = base, tokens, earlier
            misses[miss + ENTRY] = _KNOWN if tokens or earlier != MISSING else entry
            base += stop - start

    @outlined
    def resolve(
        self, count: int, model: MissEncoder, caches: Caches, stream: Stream, scratch: Scratch, has_ends: int
    ) -> None:
        misses, text = self.misses, stream.text
        self.recall(count, caches.long, text, scratch, has_ends)
        model.encode_all(stream, misses, count, scratch)
        for miss in range(0, MISS * count, MISS):
            start, stop, base, tokens = (
                misses[miss + FROM],
                misses[miss + TO],
                misses[miss + BASE],
                misses[miss + COUNT],
            )
            if tokens <= 0 or misses[miss + ENTRY] == _KNOWN:
                continue
            if stop - start <= MAX_BYTES and tokens <= MAX_IDS:
                caches.short.learn(text, start, stop, scratch, base, tokens)
            else:
                caches.long.remember(misses[miss + ENTRY], text, start, stop, scratch, base, tokens)

    @outlined
    def close_gaps(self, count: int, scratch: Scratch, output: Output, end: int, rows: int) -> int:
        """Puts the misses' ids in, moves what follows each up, and returns the new end."""
        misses, ids = self.misses, output.ids
        out, row = misses[GAP], rows
        while row and output.offsets[row - 1] > out:
            row -= 1
        for miss in range(0, MISS * count, MISS):
            if output.has_ends:
                self.copy_ends(miss, scratch, output, out)
            out = _copy_ids(scratch.ids, misses[miss + BASE], abs(misses[miss + COUNT]), ids, out)
            at = misses[miss + GAP] + misses[miss + TO] - misses[miss + FROM] + SPARE
            stop = misses[miss + MISS + GAP] if miss + MISS < MISS * count else end
            while row < rows and output.offsets[row] <= stop:
                output.offsets[row], row = output.offsets[row] - at + out, row + 1
            if output.has_ends:
                _copy_ids(output.ends, at, stop - at, output.ends, out)
            out = _copy_ids(ids, at, stop - at, ids, out)
        return out

    @device
    def copy_ends(self, miss: int, scratch: Scratch, output: Output, out: int) -> None:
        """Tokens that a miss shares with an earlier one have that one's ends."""
        misses, shift, earlier = self.misses, 0, self.misses[miss + SAME_AS]
        if earlier != MISSING and misses[earlier + BASE] == misses[miss + BASE]:
            shift = misses[miss + FROM] - misses[earlier + FROM]
        for k in range(abs(misses[miss + COUNT])):
            output.ends[out + k] = scratch.ends[misses[miss + BASE] + k] + shift


@device
def _copy_ids(source: I32, at: int, count: int, target: I32, out: int) -> int:
    """Copies SPARE at a time, so it reads and writes up to that many too many."""
    for k in range(0, count, SPARE):
        a, b = load_word(source, at + k), load_word(source, at + k + 2)
        c, d = load_word(source, at + k + 4), load_word(source, at + k + 6)
        store_word(target, out + k, a)
        store_word(target, out + k + 2, b)
        store_word(target, out + k + 4, c)
        store_word(target, out + k + 6, d)
    return out + count
