"""The CPU back end: a thread takes a chunk from Python's strings to ids in one native call."""

import functools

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
from gputok.backends.locations import locate_tokens
from gputok.backends.request import BadText, Frame, Joined, Padding, Request, Tokens
from gputok.compile.compiled import Compiled
from gputok.errors import InvalidValueError
from gputok.inputs import containers
from gputok.inputs.rows import HostRows
from gputok.inputs.text import Text, TrustedText
from gputok.inputs.transcode import most_bytes
from gputok.runtime import threads
from gputok.stages.stream import INVALID_OFFSETS, INVALID_TEXT, OVERFLOW
from gputok.structures.tensors import CPU

# Characters in a chunk. On two EPYC cores with 1 MiB of L2 each, half this and twice were both slower.
CHUNK_WEIGHT = 1 << 18
_SMALLEST_CHUNK = 1 << 14  # Less than this takes less time than waking a thread.
_CAPACITY = 4 * 2 * CHUNK_WEIGHT + 1024  # Pages that a chunk does not touch cost nothing.
_MOST_ROOM = 1 << 25  # Up to this, a long row gets room to double, so a normaliser seldom forces a rerun.
_BARE = Frame()  # No template and no limit: a run's ids already lie as they should.


class _Worker:
    """What one thread has learnt, and the workspaces that it uses again and again."""

    def __init__(self, compiled: Compiled, launcher: Launcher) -> None:
        self._compiled, self._launcher = compiled, launcher
        self._aligned: Workspace | None = None

    @functools.cached_property
    def _caches(self) -> Caches:
        return Caches(self._compiled.plain.pieces.copy(), new_long_pieces())

    @functools.cached_property
    def _usual(self) -> Workspace:
        return self.new_workspace(Request(), _CAPACITY, 2 * CHUNK_WEIGHT)

    def new_workspace(self, request: Request, capacity: int, rows: int) -> Workspace:
        if request.is_aligned:
            samples = request.sampling is not None
            return Workspace(self._compiled.aligned, self._launcher, capacity, rows, samples=samples)
        return Workspace(self._compiled.plain, self._launcher, capacity, rows, self._caches)

    @functools.cached_property
    def lone_row(self) -> LoneRow:
        return LoneRow(self._usual)

    def workspace_for(self, chunk: Chunk, request: Request) -> Workspace:
        is_usual = chunk.weight <= 2 * CHUNK_WEIGHT
        if is_usual and not request.is_aligned:
            return self._usual
        size, rows = most_bytes(chunk.rows, chunk.first, chunk.stop), chunk.stop - chunk.first
        if not is_usual:
            return self.new_workspace(request, capacity_for(max(size, min(2 * size, _MOST_ROOM))), rows)
        kept = self._aligned
        if (
            not kept
            or kept.capacity < 2 * size
            or kept.rows < rows
            or kept.samples != (request.sampling is not None)
        ):
            kept = self._aligned = self.new_workspace(request, capacity_for(3 * size), 2 * rows)
        return kept


class CpuBackend(Backend):
    device = CPU

    def __init__(self, compiled: Compiled, launcher: Launcher | None = None) -> None:
        self.compiled, self.pipeline, self._launcher = compiled, compiled.plain, launcher or Launcher()
        self.collator = CpuCollator(self._launcher)
        self.chunk_weight = CHUNK_WEIGHT
        self._idle: list[_Worker] = []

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
            return worker.lone_row.encode(text, specials)
        finally:
            self._idle.append(worker)

    def encode_in_parts(self, source: Source, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        assert isinstance(source, HostRows)
        even = source.weight // (2 * threads.count()) + 1  # Small enough that each thread gets a few.
        chunks = list(
            divide(self, source, min(max(even, _SMALLEST_CHUNK), self.chunk_weight), request, frame)
        )
        frames, collector = [chunk.own_frame(frame, self) for chunk in chunks], Collector(dtype, source.size)

        def encode_part(index: int) -> None:
            chunk = chunks[index]
            with self._encode_chunk(chunk, request) as tokens:
                ids, offsets = tokens.ids, tokens.starts
                if frames[index] != _BARE:
                    ids, offsets, _ = self.collator.join(tokens, frames[index], dtype)
                bounds = offsets.numpy()[: tokens.rows + 1]
                starts, share = bounds[: -1 if chunk.opens else 0], chunk.weight / source.weight
                collector.add(index, Part(ids.numpy()[: bounds[-1]], starts, tokens.locations, share))

        threads.for_each(len(chunks), encode_part)
        return collector.finish()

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

    def _take_worker(self) -> _Worker:
        try:
            return self._idle.pop()
        except IndexError:
            return _Worker(self.compiled, self._launcher)

    def _encode_chunk(self, chunk: Chunk, request: Request) -> Tokens:
        worker = self._take_worker()
        try:
            space, rows = worker.workspace_for(chunk, request), chunk.stop - chunk.first
            while status := space.run(chunk, request):
                if status != OVERFLOW:
                    raise BadText
                size = most_bytes(chunk.rows, chunk.first, chunk.stop)
                space = worker.new_workspace(request, grown(space.capacity, size), rows)
            (ids, offsets), locations = space.output, None
            if request.locates:
                ids = ids[: int(offsets[rows])]
                locations = locate_tokens(space.aligned, ids, self.compiled.blanks)
        except BaseException:
            self._idle.append(worker)
            raise
        return Tokens(
            ids, offsets, space.ends, rows, None, locations, functools.partial(self._idle.append, worker)
        )
