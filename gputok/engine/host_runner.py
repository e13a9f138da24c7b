"""The CPU schedule: a thread takes a chunk from Python's strings to ids in one native call."""

from collections.abc import Callable

from gputok.compile.pipeline import Pipeline
from gputok.engine.chain import capacity_for, grown
from gputok.engine.chunks import Chunk
from gputok.engine.request import BadText, Request, Result, Tokens
from gputok.engine.workspace import Workspace
from gputok.inputs.transcode import FIRST_ROW, STOP_ROW, TABLE, most_bytes
from gputok.models.long_pieces import new_long_pieces
from gputok.models.serial import Caches
from gputok.runtime.schedule import Schedule
from gputok.stages.stream import OVERFLOW, STATUS

# Characters in a chunk. On two EPYC cores with 1 MiB of L2 each, half this and twice were both slower.
CHUNK_WEIGHT = 1 << 18
_CAPACITY = 4 * 2 * CHUNK_WEIGHT + 1024  # Pages that a chunk does not touch cost nothing.


class _Worker:
    """A piece cache, and the workspace that uses it."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule) -> None:
        self.pipeline, self.schedule = pipeline, schedule
        self.cache = Caches(pipeline.pieces.copy(), new_long_pieces())
        self.usual = self.workspace(_CAPACITY, 2 * CHUNK_WEIGHT)

    def workspace(self, capacity: int, rows: int) -> tuple[Workspace, memoryview, memoryview]:
        space = Workspace(self.pipeline, self.schedule, capacity, rows, self.cache)
        return space, space.call.numpy().data, space.state.numpy().data


class HostRunner:
    def __init__(self, pipeline: Pipeline, schedule: Schedule) -> None:
        self.pipeline, self.schedule = pipeline, schedule
        self._idle: list[_Worker] = []

    def run(self, chunk: Chunk, request: Request, consume: Callable[[Tokens], Result]) -> Result:
        """The tokens are good only until `consume` returns."""
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker(self.pipeline, self.schedule)
        try:
            rows, (space, call, state) = chunk.stop - chunk.first, worker.usual
            if chunk.weight > 2 * CHUNK_WEIGHT:
                size = most_bytes(chunk.rows, chunk.first, chunk.stop)
                space, call, state = worker.workspace(capacity_for(size), rows)
            while True:
                call[TABLE], call[FIRST_ROW], call[STOP_ROW] = (
                    chunk.rows.table.data_ptr(),
                    chunk.first,
                    chunk.stop,
                )
                space.prepare(request.specials)
                space.program.run()
                if not state[STATUS]:
                    return consume(Tokens(space.output.ids, space.output.offsets, space.ends, rows))
                if state[STATUS] != OVERFLOW:
                    raise BadText
                size = most_bytes(chunk.rows, chunk.first, chunk.stop)
                space, call, state = worker.workspace(grown(space.capacity, size), rows)
        finally:
            self._idle.append(worker)
