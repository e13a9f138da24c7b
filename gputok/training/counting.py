"""Counts the pieces of a corpus, on the stages that encoding uses.

A thread takes a chunk of text through the normalisers and pre-tokenizers, and counts its pieces in
a small table of its own. Whenever that fills, it is emptied into the one table that all share.
So memory follows the distinct pieces, whatever the size of the corpus or the number of threads.
"""

import threading
from collections.abc import Sequence

from gputok.backends.capacity import capacity_for, grown
from gputok.backends.chunks import Chunk, divide
from gputok.backends.cpu.backend import CpuBackend
from gputok.backends.cpu.building import compile_spec
from gputok.backends.cpu.load import CALL_WORDS, FIRST_ROW, STATE_WORDS, STOP_ROW, TABLE, load_rows
from gputok.backends.cpu.program import Launcher, Program
from gputok.backends.cpu.stages import add_stages
from gputok.backends.request import BadText, Frame, Request
from gputok.compile.plan import Stage
from gputok.inputs.rows import rows_of_strings
from gputok.inputs.transcode import most_bytes
from gputok.runtime import threads
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import BLOCK, I64, block_has, low_bits, lowest_bit, without_lowest_bit
from gputok.spec import Spec, Step, WordLevelModel
from gputok.stages.stream import OVERFLOW, SKIP, START, STATUS, Stream, new_stream
from gputok.training.piece_counts import CountTable, PieceCounts, Pieces, record_words

CHUNK_WEIGHT = 1 << 17  # Characters that a thread takes at a time.
THREAD_PIECES = 1 << 16  # With their records, about what a core's L2 cache holds.
# A kernel's cursor: the next piece's start and end, and how many pieces are still to be left out.
_FROM, _TO, _LEAVE_OUT, _CURSOR_WORDS = range(4)


@Kernel
def count_pieces(item: int, stream: Stream, table: CountTable, cursor: I64) -> None:
    """Counts from the cursor to the stream's end, or to a piece for which the table has no room."""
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


class _Splitter:
    """The stages, bound to buffers of one capacity."""

    def __init__(self, stages: Sequence[Stage], launcher: Launcher, capacity: int) -> None:
        self._program = program = Program(launcher)
        self._call, self.cursor = program.settings(CALL_WORDS), program.settings(_CURSOR_WORDS)
        loaded = new_stream(program.buffer, capacity, program.settings(STATE_WORDS), False)
        program.add(load_rows, self._call, loaded)
        self.stream, _ = add_stages(program, stages, loaded)
        self._run = program.link()

    def split(self, chunk: Chunk) -> int:
        """Leaves the chunk's pieces in `stream`, and returns the run's status."""
        call = self._call.numpy()
        call[TABLE], call[FIRST_ROW], call[STOP_ROW] = chunk.rows.table.data_ptr(), chunk.first, chunk.stop
        self._run()
        return int(self.stream.state[STATUS])


class PieceCounter:
    """As in tokenizers' trainer, added tokens are not looked for: their text counts like any other."""

    def __init__(
        self, normalizers: tuple[Step, ...], pre_tokenizers: tuple[Step, ...], launcher: Launcher
    ) -> None:
        # This model makes one token of each piece, so what the back end knows of tokens holds for pieces.
        spec = Spec({0: "?"}, WordLevelModel({"?": 0}, "?", 0), normalizers, pre_tokenizers)
        self._backend, self._launcher = CpuBackend(compile_spec(spec), launcher), launcher
        self._total, self._lock = PieceCounts(launcher), threading.Lock()
        self._idle: list[tuple[_Splitter, PieceCounts]] = []

    def add(self, texts: Sequence[str]) -> None:
        """Raises `BadText` if one is not Unicode."""
        chunks = list(divide(self._backend, rows_of_strings(texts), CHUNK_WEIGHT, Request(), Frame()))
        # A chunk that continues a long text starts with a letter of the one before, to be left out.
        spare = [chunk.own_frame(Frame(), self._backend).skip for chunk in chunks]
        threads.for_each(len(chunks), lambda k: self._add_chunk(chunks[k], spare[k]))

    def finish(self) -> Pieces:
        """The distinct pieces, as UTF-8, in no fixed order. The counter is left empty."""
        while self._idle:
            self._total.take_from(self._idle.pop()[1])
        total, self._total = self._total, PieceCounts(self._launcher)
        return total.pieces()

    def _add_chunk(self, chunk: Chunk, leave_out: int) -> None:
        try:
            usual, counts = self._idle.pop()
        except IndexError:
            usual = self._new_splitter(capacity_for(10 * CHUNK_WEIGHT))
            counts = PieceCounts(self._launcher, THREAD_PIECES, 8 * THREAD_PIECES)
        size = most_bytes(chunk.rows, chunk.first, chunk.stop)
        splitter = usual if size <= usual.stream.capacity else self._new_splitter(capacity_for(size))
        while status := splitter.split(chunk):
            if status != OVERFLOW:
                raise BadText
            splitter = self._new_splitter(grown(splitter.stream.capacity, size))
        self._count(splitter, counts, leave_out)
        self._idle.append((usual, counts))

    def _new_splitter(self, capacity: int) -> _Splitter:
        return _Splitter(self._backend.pipeline.stages, self._launcher, capacity)

    def _count(self, splitter: _Splitter, counts: PieceCounts, leave_out: int) -> None:
        cursor = splitter.cursor.numpy()
        cursor[_FROM], cursor[_LEAVE_OUT] = 0, leave_out
        while True:
            self._launcher.launch(count_pieces, 1, splitter.stream, counts.table, splitter.cursor)
            if not (waiting := int(cursor[_TO] - cursor[_FROM])):
                return
            with self._lock:
                self._total.take_from(counts)
            counts.reserve(1, record_words(waiting))
