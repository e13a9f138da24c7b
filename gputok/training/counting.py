"""Counts the pieces of a corpus, on the stages that encoding uses.

A thread takes a chunk of text through the normalisers and pre-tokenizers, and counts its pieces in
a small table of its own. Whenever that fills, it is emptied into the one table that all share.
So memory follows the distinct pieces, whatever the size of the corpus or the number of threads.
"""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from gputok.backends.building import host_backend
from gputok.backends.program import Launcher
from gputok.inputs.rows import rows_of_strings
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import BLOCK, I64, block_has, low_bits, lowest_bit, without_lowest_bit
from gputok.spec import Spec, Step, WordLevelModel
from gputok.stages.stream import SKIP, START, Stream
from gputok.training.piece_counts import CountTable, PieceCounts, Pieces, record_words

CHUNK_WEIGHT = 1 << 17  # Characters that a thread takes at a time.
THREAD_PIECES = 1 << 16  # With their records, about what a core's L2 cache holds.
# A kernel's cursor: the next piece's start and end, and how many pieces are still to be left out.
_FROM, _TO, _LEAVE_OUT, _CURSOR_WORDS = range(4)


@Kernel
def count_pieces(item: int, stream: Stream, table: CountTable, cursor: I64) -> None:
    """Counts from the cursor to the stream's end, or to a piece for which the table has no space."""
    marks, length, start, leave_out = stream.marks, stream.length(), cursor[_FROM], cursor[_LEAVE_OUT]
    for block in range(start & -BLOCK, length, BLOCK):
        skipped = block_has(marks, block, SKIP)
        after_skip = skipped << 1 | (block > 0 and marks[block - 1] & SKIP != 0)
        edges = block_has(marks, block, START) | skipped | after_skip
        edges &= low_bits(length - block) & ~low_bits(start + 1 - block)
        while edges:
            end, edges = block + lowest_bit(edges), without_lowest_bit(edges)
            if marks[start] & SKIP:
                pass
            elif leave_out:
                leave_out -= 1
            elif not table.add(stream.text, start, end, 1):
                cursor[_FROM], cursor[_TO], cursor[_LEAVE_OUT] = start, end, 0
                return
            start = end
    cursor[_FROM] = cursor[_TO] = length


class PieceCounter:
    """As in tokenizers' trainer, added tokens are not looked for: their text counts like any other."""

    def __init__(
        self, normalizers: tuple[Step, ...], pre_tokenizers: tuple[Step, ...], launcher: Launcher
    ) -> None:
        # This model makes one token of each piece, so what the back end knows of tokens holds for pieces.
        spec = Spec({0: "?"}, WordLevelModel({"?": 0}, "?", 0), normalizers, pre_tokenizers)
        self._backend, self._launcher = host_backend(spec, launcher), launcher
        self._backend.chunk_weight = CHUNK_WEIGHT
        self._total, self._lock = PieceCounts(launcher), threading.Lock()
        self._idle: list[PieceCounts] = []

    def add(self, texts: Sequence[str]) -> None:
        """Raises `BadText` if one is not Unicode."""
        self._backend.split(rows_of_strings(texts), self._count)

    def finish(self) -> Pieces:
        """The distinct pieces, as UTF-8, in no fixed order. The counter is left empty."""
        while self._idle:
            self._total.take_from(self._idle.pop())
        total, self._total = self._total, PieceCounts(self._launcher)
        return total.pieces()

    def _count(self, stream: Stream, leave_out: int) -> None:
        try:
            counts = self._idle.pop()
        except IndexError:
            counts = PieceCounts(self._launcher, THREAD_PIECES, 8 * THREAD_PIECES)
        cursor = np.zeros(_CURSOR_WORDS, np.int64)
        cursor[_LEAVE_OUT] = leave_out
        while True:
            self._launcher.launch(count_pieces, 1, stream, counts.table, torch.from_numpy(cursor))
            if not (waiting := int(cursor[_TO] - cursor[_FROM])):
                break
            with self._lock:
                self._total.take_from(counts)
            counts.reserve(1, record_words(waiting))
        self._idle.append(counts)
