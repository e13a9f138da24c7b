"""Keeps sentencepiece's running sum on the CPU, for the few Unigram words that depend on it."""

from typing import NamedTuple

from gputok.backends.cpu.load import CURSOR
from gputok.models.model import Scratch
from gputok.models.piece_table import PieceTable, nth_id, unpack_ids
from gputok.models.unigram import Unigram
from gputok.runtime.language import F64, device
from gputok.stages.stream import SKIP, Stream

_NAN = float("nan")


class RunningUnigram(NamedTuple):
    """At a word whose result is provisional, it catches the sum up from the last one, and solves it again."""

    unigram: Unigram
    pieces: PieceTable
    spare: Scratch
    total: F64  # The sum at the position `state[CURSOR]`.

    @device
    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        count = self.unigram.encode(stream, start, stop, scratch, base)
        if count >= 0 or stream.marks[start - 1] & SKIP:
            return count
        at, cursor = start, stream.state[CURSOR]
        while at > cursor and not stream.marks[at - 1] & SKIP:
            at -= 1
        total = self.total[0] if at == cursor else 0.0
        while at < start:
            end = stream.piece_end(at, stream.capacity)
            after = self.known_sum(stream, at, end, total)
            if after != after:
                after = self.unigram.solve(stream.text, at, end, self.spare, 0, total)[1]
            at, total = end, after
        count, total = self.unigram.solve(stream.text, start, stop, scratch, base, total)
        stream.state[CURSOR], self.total[0] = stop, total
        return -abs(count)

    @device
    def known_sum(self, stream: Stream, at: int, end: int, total: float) -> float:
        """The sum after a word, if the piece table settles it; or NaN."""
        model, (low, high) = self.unigram, self.pieces.key(stream.text, at, end - at)
        count, first, second = unpack_ids(*self.pieces.probe(self.pieces.line(low, high), low, high))
        if count == 0 or not model.stays_below_recentring(total, end - at):
            return _NAN
        for k in range(count):
            total = model.add(total, model.scores[nth_id(first, second, k)])
        return total
