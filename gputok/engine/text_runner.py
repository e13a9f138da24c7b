"""Takes a `Text` through the staged kernels: on CUDA always, and on the CPU for details."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

from gputok.compile.pipeline import Pipeline
from gputok.engine.chain import capacity_for, grown
from gputok.engine.details import token_details
from gputok.engine.request import BadText, Request, Result, Tokens
from gputok.engine.workspace import Workspace
from gputok.errors import InvalidValueError
from gputok.models.dropout import CERTAIN
from gputok.runtime.schedule import Schedule
from gputok.stages.load import TextRows, load_text
from gputok.stages.stream import INVALID_OFFSETS, INVALID_TEXT, STATUS

_SLICE_CAPACITY = 7 << 20  # With a row to spare it fits a workspace of 8 MiB, whose scratch is under 1 GB.
_USUAL_GROWTH = 1.5
_BLIND_CAPACITY = 1 << 22
_KEPT_BYTES = 900 << 20  # Of idle workspaces.
BAD_OFFSETS = "A Text's offsets must start at 0 or more, never decrease, and end within its data."


class Slice(NamedTuple):
    """Some rows of a `Text`, on the runner's device."""

    data: torch.Tensor
    offsets: torch.Tensor
    size: int  # At least the bytes of these rows.
    position: int = 0  # In the whole batch, counting a byte more for each row.
    trusted: torch.Tensor | None = None


class TextRunner:
    def __init__(self, pipeline: Pipeline, schedule: Schedule, blanks: torch.Tensor | None = None) -> None:
        self.pipeline, self.schedule, self.blanks = pipeline, schedule, blanks
        self._growth = min(pipeline.growth, _USUAL_GROWTH)
        self.slice_weight = int(_SLICE_CAPACITY / self._growth)
        self._idle: list[tuple[Hashable, Workspace]] = []

    def run(
        self,
        text: Slice,
        request: Request,
        consume: Callable[[Tokens], Result],
        meanwhile: Callable[[], None] | None = None,
    ) -> Result:
        """Reads back once. `meanwhile` is called while the device works."""
        rows = len(text.offsets) - 1
        size = text.size + rows + 1
        capacity = capacity_for(int(size * self._growth))
        while True:
            with self._started(text, request, capacity) as space:
                if meanwhile:
                    meanwhile()
                    meanwhile = None
                offsets = space.output.offsets[: rows + 1]
                longest = offsets.diff().max() if rows else offsets[0]
                summary = torch.stack([space.state[STATUS], longest, offsets[rows]])
                status, longest_row, total = self.schedule.read(summary)
                if not status:
                    ids = space.output.ids[:total]
                    details = token_details(space, text, ids, self.blanks) if request.details else None
                    return consume(Tokens(ids, offsets, offsets[1:], rows, longest_row, details))
            if status == INVALID_TEXT:
                raise BadText
            if status == INVALID_OFFSETS:
                raise InvalidValueError(BAD_OFFSETS)
            capacity = grown(capacity, size)

    def run_blind(
        self, text: Slice, request: Request, consume: Callable[[Tokens, torch.Tensor], Result]
    ) -> Result:
        """Never reads back. `consume` also gets the state; if its status is set, the tokens are junk."""
        rows = len(text.offsets) - 1
        size = text.size + rows + 1
        capacity = capacity_for(int(min(size * self.pipeline.growth, max(4 * size, _BLIND_CAPACITY))))
        with self._started(text, request, capacity) as space:
            return consume(Tokens(space.output.ids, space.output.offsets, space.ends, rows), space.state)

    @contextlib.contextmanager
    def _started(self, text: Slice, request: Request, capacity: int) -> Iterator[Workspace]:
        rows = len(text.offsets) - 1
        with self._workspace(capacity, 1 << rows.bit_length(), bool(request.dropout)) as space:
            space.prepare(request.specials)
            self.schedule.bind_tensor_op("zero", space.state.zero_)()
            if request.dropout:
                settings = [int(request.dropout * CERTAIN), request.seed, text.position]
                space.dropout.copy_(torch.tensor(settings, device="cpu"))
            trusted = text.data if text.trusted is None else text.trusted
            source = TextRows(
                text.data, text.offsets, trusted, rows, len(text.data), text.trusted is not None
            )
            self.schedule.launch(load_text, space.source.tiles, source, space.source)
            space.program.run()
            yield space

    @contextlib.contextmanager
    def _workspace(self, capacity: int, rows: int, dropout: bool) -> Iterator[Workspace]:
        """One that was last used on this stream, if any. A CUDA graph keeps its own."""
        device, stream, capturing = self.schedule.device, 0, False
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device).cuda_stream
            capturing = torch.cuda.is_current_stream_capturing()
        key = dropout, stream
        space = None if capturing else self._take(key, capacity, rows)
        space = space or Workspace(self.pipeline, self.schedule, capacity, rows, dropout=dropout)
        yield space
        if not capturing:
            self._idle.append((key, space))
            while sum(idle.program.scratch_bytes for _, idle in list(self._idle)) > _KEPT_BYTES:
                del self._idle[:1]

    def _take(self, key: Hashable, capacity: int, rows: int) -> Workspace | None:
        """Launches cover a workspace's whole capacity, so one that is far too large will not do."""
        for entry in list(self._idle):
            if entry[0] == key and capacity <= entry[1].capacity <= 2 * capacity and rows <= entry[1].rows:
                with contextlib.suppress(ValueError):  # Another thread was quicker.
                    self._idle.remove(entry)
                    return entry[1]
        return None
