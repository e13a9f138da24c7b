"""A schedule's kernels, bound to buffers of one capacity. One thread uses it at a time."""

import numpy as np
import torch

from gputok.backends.chunks import Chunk
from gputok.backends.cpu.encode import add_model, new_output
from gputok.backends.cpu.load import (
    CALL_WORDS,
    FIRST_ROW,
    LONGEST,
    ROWS_DONE,
    STATE_WORDS,
    STOP_ROW,
    TABLE,
    TOKENS_DONE,
    TRUST,
    load_rows,
)
from gputok.backends.cpu.locate import index_chars, locate_tokens
from gputok.backends.cpu.misses import Caches, Uncached
from gputok.backends.cpu.rewrite import LAGS
from gputok.backends.cpu.running_sum import RunningUnigram
from gputok.backends.cpu.stages import add_stages
from gputok.backends.program import Launcher, Program
from gputok.backends.request import Request
from gputok.compile.schedule import Schedule
from gputok.inputs.rows import ADDRESS, ASCII, COUNT, ENTRY, WIDTH
from gputok.models.model import Model, new_scratch
from gputok.models.randomness import RANDOM_WORDS, random_settings
from gputok.models.sampling import sampler_of
from gputok.models.unigram import Unigram
from gputok.stages.positions import Locator, new_bit_index, new_positions
from gputok.stages.stream import STATUS, new_stream

# A workspace this large serves one long row, and page faults would take much of its time.
_HUGE_PAGES_FROM = 3 << 20
# Rows go through all the stages so many bytes at a time, which stay in the core's own cache.
_ROUND_BYTES = 1 << 15


class Workspace:
    """A run leaves its pieces in `stream`, and as its mode asks, its `output` and `positions`."""

    def __init__(
        self, schedule: Schedule, launcher: Launcher, capacity: int, rows: int, caches: Caches
    ) -> None:
        self.schedule, self.capacity, mode = schedule, capacity, schedule.mode
        self.program = program = Program(launcher, huge_pages=capacity >= _HUGE_PAGES_FROM)
        state, specials, call, self._random = map(
            program.settings, (STATE_WORDS, 1, CALL_WORDS, RANDOM_WORDS)
        )
        self._state, self._specials, self._call = (words.numpy().data for words in (state, specials, call))
        loaded = new_stream(program.buffer, capacity, state, mode.has_origins)
        program.add(load_rows, call, loaded, _ROUND_BYTES if mode.output == "ids" else capacity)
        if mode.positions:
            chars = new_bit_index(program.buffer, capacity)
            program.add(index_chars, loaded, chars)
        self.stream, extents, words = add_stages(program, schedule.stages, loaded, specials)
        if mode.output != "pieces":
            self.output = new_output(program, capacity, rows, mode.positions)
            self.row_ends = self.output.offsets[1:]
            model = schedule.model._replace(tables=self._model(caches))
            add_model(program, model, schedule.added, caches, self.stream, self.output, call)
        if words and schedule.blanks:
            self.positions = new_positions(program.buffer, capacity, schedule.blanks)
            locator = Locator(self.stream, chars, words, extents.cells, schedule.added, schedule.blanks)
            program.add(locate_tokens, locator, self.output, self.positions, call)
        self._run = program.link()

    def _model(self, caches: Caches) -> Model:
        model, buffer = self.schedule.model.tables, self.program.buffer
        if self.schedule.mode.output == "samples":
            return Uncached(sampler_of(model, self._random, buffer, self.capacity))
        if isinstance(model, Unigram) and model.running_float32:
            return RunningUnigram(
                model, caches.short, new_scratch(buffer, self.capacity), buffer(1, torch.float64)
            )
        return model

    @property
    def longest(self) -> int:
        """The tokens in the last run's longest row."""
        return self._call[LONGEST]

    @property
    def origins_lag(self) -> bool:
        """Whether some piece of the last run had origins that lag behind."""
        return self._state[LAGS] != 0

    def run(self, chunk: Chunk, request: Request) -> int:
        """Returns the run's status."""
        if request.sampling is not None:
            self._random.numpy()[:] = random_settings(request.sampling, request.seed, chunk.position())
        rows = chunk.rows
        return self.run_rows(rows.table.data_ptr(), chunk.first, chunk.stop, rows.trust, request.specials)

    def run_rows(self, table: int, first: int, stop: int, trust: int, specials: int) -> int:
        """`table` is the address of a table of host rows."""
        call = self._call
        call[TABLE], call[FIRST_ROW], call[STOP_ROW], call[TRUST] = table, first, stop, trust
        call[TOKENS_DONE] = call[ROWS_DONE] = call[LONGEST] = 0
        self._specials[0] = specials
        self._run()
        return self._state[STATUS]


MOST_CHARS = 1 << 14
_HEADER = 8  # Bytes before a row that `load_rows` may read, as a string has.


class LoneRow:
    def __init__(self, workspace: Workspace) -> None:
        data, entry = np.empty(_HEADER + 4 * MOST_CHARS, np.uint8)[_HEADER:], np.zeros(ENTRY, np.int64)
        entry[ADDRESS], entry[WIDTH] = data.ctypes.data, ASCII  # As with ASCII, the bytes need no check.
        self._workspace, self._table = workspace, entry.ctypes.data
        # Python reads and writes a memoryview several times faster than an array.
        self._data, self._entry = data.data, entry.data
        self._ids, self._offsets = (tensor.numpy().data for tensor in workspace.output[:2])

    def encode(self, text: str, specials: int) -> list[int] | None:
        """None if the text is not Unicode, or outgrows the workspace."""
        try:
            data = text.encode()
        except UnicodeEncodeError:
            return None
        self._data[: len(data)], self._entry[COUNT] = data, len(data)
        if self._workspace.run_rows(self._table, 0, 1, 0, specials):
            return None
        return self._ids[: self._offsets[1]].tolist()
