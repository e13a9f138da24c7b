"""A pipeline's kernels, bound to buffers of one capacity. One thread uses it at a time."""

from typing import Any

import torch

from gputok.backends.chunks import Chunk
from gputok.backends.cpu.deferred import Caches
from gputok.backends.cpu.encode import add_model, new_output
from gputok.backends.cpu.encode_aligned import encode_aligned
from gputok.backends.cpu.load import CALL_WORDS, FIRST_ROW, STATE_WORDS, STOP_ROW, TABLE, TRUST, load_rows
from gputok.backends.cpu.program import Launcher, Program
from gputok.backends.cpu.running_sum import RunningUnigram
from gputok.backends.cpu.stages import add_stages
from gputok.backends.locations import AlignedRun
from gputok.backends.request import Request
from gputok.compile.pipeline import Pipeline
from gputok.models.model import new_scratch
from gputok.models.randomness import RANDOM_WORDS, random_settings
from gputok.models.spans import SPAN_WORDS
from gputok.stages.stream import STATUS, new_stream

# A workspace this large serves one long row, and page faults would take much of its time.
_HUGE_PAGES_FROM = 3 << 20


class Workspace:
    """With `caches`, it gives ids alone and learns pieces as it goes. Without, the run is aligned."""

    def __init__(
        self,
        pipeline: Pipeline,
        launcher: Launcher,
        capacity: int,
        rows: int,
        caches: Caches | None = None,
        samples: bool = False,
    ) -> None:
        self.capacity, self.rows, self.samples = capacity, rows, samples
        self._program = program = Program(launcher, huge_pages=capacity >= _HUGE_PAGES_FROM)
        state, mode, call, self._random = map(program.settings, (STATE_WORDS, 1, CALL_WORDS, RANDOM_WORDS))
        self._state, self._mode, self._call = (words.numpy().data for words in (state, mode, call))
        loaded = new_stream(program.buffer, capacity, state, pipeline.aligned)
        program.add(load_rows, call, loaded)
        stream, extents = add_stages(program, pipeline.stages, loaded, mode)
        self.output = new_output(program, capacity, rows)
        self.ends = self.output.offsets[1:]

        pieces = caches.short if caches else pipeline.pieces
        model: Any = pipeline.model.tables
        if samples:
            model = pipeline.sampling_model(self._random, program.buffer, capacity)
        elif pipeline.has_running_sum:
            spare = new_scratch(program.buffer, capacity)
            model = RunningUnigram(model, pieces, spare, program.buffer(1, torch.float64))
        if caches:
            add_model(program, model, pipeline.added, caches, stream, self.output)
        else:
            spans = pipeline.spans(program.buffer(SPAN_WORDS * capacity, torch.int32))
            scratch, trusts_pieces = (
                new_scratch(program.buffer, capacity),
                not (samples or pipeline.model.drops),
            )
            program.add(encode_aligned, model, pieces, trusts_pieces, stream, scratch, self.output, spans)
            self.aligned = AlignedRun(loaded, stream, extents, spans.rows)
        self._run = program.link()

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
        self._mode[0] = specials
        self._run()
        return self._state[STATUS]
