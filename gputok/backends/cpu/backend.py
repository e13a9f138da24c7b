"""The CPU back end: a thread takes a chunk from Python's strings to ids in one native call."""

import functools
from collections.abc import Callable, Iterator

import torch

from gputok.backends.capacity import capacity_for, grown
from gputok.backends.chunks import Chunk, divide, whole
from gputok.backends.cpu.collate import CpuCollator
from gputok.backends.cpu.collector import Collector, Part
from gputok.backends.cpu.deferred import Caches
from gputok.backends.cpu.lone_row import MOST_CHARS, LoneRow
from gputok.backends.cpu.long_pieces import new_long_pieces
from gputok.backends.cpu.program import Launcher
from gputok.backends.cpu.workspace import Workspace
from gputok.backends.interface import Backend, Source
from gputok.backends.layout import Matrix
from gputok.backends.request import NO_COLUMNS, BadText, Frame, Joined, OriginsLag, Padding, Request, Tokens
from gputok.compile.lowering import lower
from gputok.compile.pipeline import Pipeline
from gputok.compile.schedule import Mode, Schedule
from gputok.errors import InvalidValueError
from gputok.inputs import containers
from gputok.inputs.rows import HostRows
from gputok.inputs.text import Text, TrustedText
from gputok.inputs.transcode import most_bytes
from gputok.runtime import threads
from gputok.runtime.kernel import Kernel
from gputok.runtime.signature import Signature, flatten
from gputok.stages.stream import INVALID_OFFSETS, INVALID_TEXT, OVERFLOW, Stream
from gputok.structures.tensors import CPU

# Characters in a chunk. On two EPYC cores with 1 MiB of L2 each, half this and twice were both slower.
CHUNK_WEIGHT = 1 << 18
_SMALLEST_CHUNK = 1 << 14  # Less than this takes less time than waking a thread.
_MOST_SPARE = 1 << 25  # Up to this, a long row gets space to double, so a normaliser seldom forces a rerun.
_IDS, _PIECES = Mode(), Mode("pieces")


def _usual_weight(mode: Mode) -> int:
    """Origins take four times the space of their text, and should stay in the cache too."""
    return CHUNK_WEIGHT // 4 if mode.has_origins else CHUNK_WEIGHT


class _Worker:
    """What one thread has learnt, and the workspaces that it uses again and again."""

    def __init__(self, pipeline: Pipeline, launcher: Launcher) -> None:
        self._pipeline, self._launcher = pipeline, launcher
        self._usual: dict[Mode, Workspace] = {}
        self._caches: dict[int, Caches] = {}
        self.lone_row: LoneRow | None = None

    def usual(self, mode: Mode) -> Workspace:
        """One for any chunk of up to twice the usual weight. Untouched pages cost nothing."""
        if mode not in self._usual:
            most = 2 * _usual_weight(mode)
            self._usual[mode] = self.new_workspace(mode, 4 * most + 1024, most)
        return self._usual[mode]

    def new_workspace(self, mode: Mode, capacity: int, rows: int) -> Workspace:
        schedule = lower(self._pipeline, "cpu", mode)
        if id(schedule.pieces) not in self._caches:
            self._caches[id(schedule.pieces)] = Caches(schedule.pieces.copy(), new_long_pieces())
        return Workspace(schedule, self._launcher, capacity, rows, self._caches[id(schedule.pieces)])

    def run(self, chunk: Chunk, request: Request, mode: Mode) -> Workspace:
        """Returns the workspace that holds the result."""
        rows = chunk.stop - chunk.first
        if chunk.weight <= 2 * _usual_weight(mode):
            space = self.usual(mode)
        else:
            size = most_bytes(chunk.rows, chunk.first, chunk.stop)
            space = self.new_workspace(mode, capacity_for(max(size, min(2 * size, _MOST_SPARE))), rows)
        while status := space.run(chunk, request):
            if status != OVERFLOW:
                raise BadText
            size = most_bytes(chunk.rows, chunk.first, chunk.stop)
            space = self.new_workspace(mode, grown(space.capacity, size), rows)
        return space


class CpuBackend(Backend):
    device = CPU
    collator: CpuCollator

    def __init__(self, pipeline: Pipeline, launcher: Launcher | None = None) -> None:
        self.pipeline, self._launcher = pipeline, launcher or Launcher()
        self.collator = CpuCollator(self._launcher)
        self.chunk_weight = CHUNK_WEIGHT
        self._idle: list[_Worker] = []
        self.schedule(_IDS)  # What cannot be run is refused at load.

    def schedule(self, mode: Mode) -> Schedule:
        return lower(self.pipeline, "cpu", mode)

    def kernels(self, mode: Mode) -> Iterator[tuple[Kernel, Signature]]:
        space = _Worker(self.pipeline, self._launcher).new_workspace(mode, capacity_for(1), 1)
        return ((kernel, flatten(arguments, [])) for kernel, arguments in space.program.steps)

    def source_of(self, text: Text) -> HostRows:
        return containers.host_rows(
            text.data, text.offsets, text.trusted if isinstance(text, TrustedText) else None
        )

    def fits_one_run(self, source: Source, request: Request) -> bool:
        assert isinstance(source, HostRows)
        return source.weight <= min(2 * _SMALLEST_CHUNK, self.chunk_weight)

    def encode(self, source: Source, request: Request) -> Tokens:
        assert isinstance(source, HostRows)
        return self._encode_chunk(whole(source), request)

    def encode_short(self, text: str, specials: int) -> list[int] | None:
        if len(text) > MOST_CHARS:
            return None
        worker = self._take_worker()
        try:
            worker.lone_row = worker.lone_row or LoneRow(worker.usual(_IDS))
            return worker.lone_row.encode(text, specials)
        finally:
            self._idle.append(worker)

    def encode_in_parts(self, source: Source, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        assert isinstance(source, HostRows)
        chunks = self._divide(source, request, frame)
        frames = [chunk.own_frame(frame, self) for chunk in chunks]
        collector = Collector(self.collator, dtype, source.size, source.weight)

        def encode_part(index: int) -> None:
            with self._encode_chunk(chunks[index], request) as tokens:
                size = self.collator.size_of_run(tokens, frames[index])
                collector.add(index, Part(chunks[index], tokens, frames[index], size))

        threads.for_each(len(chunks), encode_part)
        return collector.finish()

    def split(self, rows: HostRows, take: Callable[[Stream, int], None]) -> None:
        """Gives `take` the pieces of each chunk, on any thread, and how many at the start to leave out."""
        chunks = self._divide(rows, Request(), Frame())
        spare = [chunk.own_frame(Frame(), self).skip for chunk in chunks]

        def split_chunk(index: int) -> None:
            worker = self._take_worker()
            try:
                take(worker.run(chunks[index], Request(), _PIECES).stream, spare[index])
            finally:
                self._idle.append(worker)

        threads.for_each(len(chunks), split_chunk)

    def encode_padded(
        self, text: Text, specials: int, frame: Frame, padding: Padding
    ) -> tuple[Matrix, torch.Tensor]:
        try:
            rows = self.source_of(text)
        except InvalidValueError:
            return self._only_padding(len(text), padding, INVALID_OFFSETS)
        try:
            with self.encode(rows, Request(specials)) as tokens:
                return self.collator.pad(tokens, frame, padding), torch.tensor([0], device=CPU)
        except BadText:
            return self._only_padding(len(text), padding, INVALID_TEXT)

    def _only_padding(self, rows: int, padding: Padding, status: int) -> tuple[Matrix, torch.Tensor]:
        nothing = torch.zeros(rows + 1, dtype=torch.int64, device=CPU)
        matrix = self.collator.pad(Tokens(nothing.int(), nothing, nothing, rows), Frame(), padding)
        return matrix, torch.tensor([status], device=CPU)

    def _divide(self, rows: HostRows, request: Request, frame: Frame) -> list[Chunk]:
        even = rows.weight // (2 * threads.count()) + 1  # Small enough that each thread gets a few.
        weight = min(max(even, _SMALLEST_CHUNK), _usual_weight(request.mode), self.chunk_weight)
        return list(divide(self, rows, weight, request, frame))

    def _take_worker(self) -> _Worker:
        try:
            return self._idle.pop()
        except IndexError:
            return _Worker(self.pipeline, self._launcher)

    def _encode_chunk(self, chunk: Chunk, request: Request) -> Tokens:
        worker, mode = self._take_worker(), request.mode
        try:
            space = worker.run(chunk, request, mode)
            if request.offsets and not chunk.closes and space.origins_lag:
                raise OriginsLag
        except BaseException:
            self._idle.append(worker)
            raise
        blanks = space.schedule.blanks
        columns = request.columns_of(space.positions, bool(blanks.size)) if blanks else NO_COLUMNS
        release = functools.partial(self._idle.append, worker)
        output = space.output
        return Tokens(
            output.ids, output.offsets, space.row_ends, chunk.stop - chunk.first, None, columns, release
        )
