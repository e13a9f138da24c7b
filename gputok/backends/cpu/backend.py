"""The CPU back end: a thread takes a chunk from Python's strings to ids in one native call."""

import functools
from collections.abc import Callable, Iterator

import torch

from gputok.backends.capacity import capacity_for, grown
from gputok.backends.chunks import Chunk, divide, whole
from gputok.backends.cpu.collate import CpuCollator
from gputok.backends.cpu.collector import ChunkResult, Collector
from gputok.backends.cpu.long_pieces import new_long_pieces
from gputok.backends.cpu.misses import Caches
from gputok.backends.cpu.workspace import MOST_CHARS, LoneRow, Workspace
from gputok.backends.interface import Backend, Input
from gputok.backends.layout import Matrix
from gputok.backends.program import Launcher, run_rounds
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

CHUNK_WEIGHT = 1 << 18  # Characters.
_SMALLEST_CHUNK = 1 << 14  # Less than this takes less time than waking a thread.
_MOST_SPARE = 1 << 25  # Up to this, a long row gets space to double, so a normaliser seldom forces a rerun.
_GROUP = 4  # Chunks that a thread takes at once while much is left, so that Python's share is small.
_IDS, _PIECES = Mode(), Mode("pieces")


def _usual_weight(mode: Mode, weight: int) -> int:
    """Origins and positions take several times the space of their text."""
    return min(weight, CHUNK_WEIGHT // 4) if mode.has_origins else weight


def _most_weight(mode: Mode, weight: int) -> int:
    """Of a chunk of many rows. Only a run for ids goes in rounds, and so can take a group."""
    return (_GROUP if mode.output == "ids" else 2) * _usual_weight(mode, weight)


class _Worker:
    """The workspaces that one thread uses again and again."""

    def __init__(self, new_workspace: Callable[[Mode, int, int], Workspace], weight: int) -> None:
        self._new_workspace, self._weight = new_workspace, weight
        self._usual: dict[Mode, Workspace] = {}
        self.lone_row: LoneRow | None = None

    def usual(self, mode: Mode) -> Workspace:
        """One for rows of up to twice the usual weight, and any group. Untouched pages cost nothing."""
        if mode not in self._usual:
            capacity = 10 * _usual_weight(mode, self._weight)  # A character has at most four bytes.
            self._usual[mode] = self._new_workspace(mode, capacity, _most_weight(mode, self._weight))
        return self._usual[mode]

    def run(self, chunk: Chunk, request: Request, mode: Mode) -> Workspace:
        """Returns the workspace that holds the result."""
        rows, weight = chunk.stop - chunk.first, self._weight
        if chunk.weight <= (_most_weight(mode, weight) if rows > 1 else 2 * _usual_weight(mode, weight)):
            space = self.usual(mode)
        else:
            size = most_bytes(chunk.rows, chunk.first, chunk.stop)
            capacity = capacity_for(max(size, min(2 * size, _MOST_SPARE)))
            space = self._new_workspace(mode, capacity, rows)
        while status := space.run(chunk, request):
            if status != OVERFLOW:
                raise BadText
            capacity = grown(space.capacity, most_bytes(chunk.rows, chunk.first, chunk.stop))
            space = self._new_workspace(mode, capacity, rows)
        return space


def _new_workspace(
    pipeline: Pipeline, launcher: Launcher, caches: dict[int, Caches], mode: Mode, capacity: int, rows: int
) -> Workspace:
    schedule = lower(pipeline, "cpu", mode)
    if (key := id(schedule.pieces)) not in caches:
        caches.setdefault(key, Caches(schedule.pieces.copy(), new_long_pieces()))
    return Workspace(schedule, launcher, capacity, rows, caches[key])


class CpuBackend(Backend):
    device = CPU
    collator: CpuCollator

    def __init__(self, pipeline: Pipeline, launcher: Launcher | None = None) -> None:
        self.pipeline, self._launcher = pipeline, launcher or Launcher()
        self.collator = CpuCollator(self._launcher)
        self.chunk_weight = CHUNK_WEIGHT
        self._idle: list[_Worker] = []
        self._caches: dict[int, Caches] = {}  # By the piece table that they started from.
        self.schedule(_IDS)  # What cannot be run is refused at load.

    def schedule(self, mode: Mode) -> Schedule:
        return lower(self.pipeline, "cpu", mode)

    def kernels(self, mode: Mode) -> Iterator[tuple[Kernel, Signature]]:
        space = _new_workspace(self.pipeline, self._launcher, self._caches, mode, capacity_for(1), 1)
        steps = [*space.program.steps, (run_rounds, (0, 0, space.program.again))]
        return ((kernel, flatten(arguments, [])) for kernel, arguments in steps)

    def source_of(self, text: Text) -> HostRows:
        return containers.host_rows(
            text.data, text.offsets, text.trusted if isinstance(text, TrustedText) else None
        )

    def fits_one_run(self, source: Input, request: Request) -> bool:
        assert isinstance(source, HostRows)
        return source.weight <= min(2 * _SMALLEST_CHUNK, self.chunk_weight)

    def encode(self, source: Input, request: Request) -> Tokens:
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

    def encode_in_parts(self, source: Input, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        assert isinstance(source, HostRows)
        chunks = self._divide(source, request, frame, request.mode)
        frames = [chunk.own_frame(frame, self) for chunk in chunks]
        collector = Collector(self.collator, dtype, source.size, source.weight)

        def encode_part(index: int) -> None:
            with self._encode_chunk(chunks[index], request) as tokens:
                size = self.collator.size_of_run(tokens, frames[index])
                collector.add(index, ChunkResult(chunks[index], tokens, frames[index], size))

        threads.for_each(len(chunks), encode_part)
        return collector.finish()

    def split(self, rows: HostRows, take: Callable[[Stream, int], None]) -> None:
        """Gives `take` the pieces of each chunk, on any thread, and how many at the start to leave out."""
        chunks = self._divide(rows, Request(), Frame(), _PIECES)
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

    def _divide(self, rows: HostRows, request: Request, frame: Frame, mode: Mode) -> list[Chunk]:
        """Each thread gets a few chunks, and the last ones are small, so that all finish together."""
        shares, usual = 2 * threads.count(), _usual_weight(mode, self.chunk_weight)
        weight = min(max(rows.weight // shares + 1, _SMALLEST_CHUNK), usual)
        chunks: list[Chunk] = []
        left, most = rows.weight, _most_weight(mode, self.chunk_weight) if weight == usual else 0
        for chunk in divide(self, rows, weight, request, frame):
            last = chunks[-1] if chunks else None
            if (
                last
                and last.rows is chunk.rows is rows
                and last.weight + chunk.weight <= min(left // shares, most)
            ):
                chunks[-1] = Chunk(rows, last.first, chunk.stop, last.weight + chunk.weight)
            else:
                left -= last.weight if last else 0
                chunks.append(chunk)
        return chunks

    def _take_worker(self) -> _Worker:
        try:
            return self._idle.pop()
        except IndexError:
            new_workspace = functools.partial(_new_workspace, self.pipeline, self._launcher, self._caches)
            return _Worker(new_workspace, self.chunk_weight)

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
            output.ids,
            output.offsets,
            space.row_ends,
            chunk.stop - chunk.first,
            space.longest,
            columns,
            release,
        )
