"""Takes one slice of text through a pipeline: chooses its workspace, and runs again if that was too small."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from gputok.backends.capacity import capacity_for, grown
from gputok.backends.cuda.gpu import Gpu
from gputok.backends.cuda.load import TextRows
from gputok.backends.cuda.program import Program
from gputok.backends.cuda.state import ARENA_USED, ARENA_USED_AGAIN, LONG_RUN, LONGEST, PEAK, TOTAL
from gputok.backends.cuda.workspace import Sizes, Workspace
from gputok.backends.layout import Matrix, new_matrix
from gputok.backends.locations import locate_tokens
from gputok.backends.request import BadText, Frame, Padding, Request, Tokens
from gputok.errors import InvalidValueError
from gputok.inputs.containers import BAD_OFFSETS
from gputok.limits import MAX_STREAM_BYTES
from gputok.models.randomness import random_settings
from gputok.stages.stream import INVALID_OFFSETS, INVALID_TEXT, STATUS
from gputok.structures.tensors import CPU

_SMALL = 1 << 16  # A slice of fewer bytes gets room for nearly anything, and teaches nothing about the next.
_SPARE = 1.05  # Sizes beyond what the last slice needed.
# A call that does not synchronise cannot run again. It has room for the text to become three times
# longer, as NFD can make it, and for very long pieces to grow by a quarter; or else for 4 MiB of both.
_UNSYNCED_GROWTH, _UNSYNCED_PIECE_GROWTH, _UNSYNCED_CAPACITY = 3, 1.25, 1 << 22
_FAILURE = (
    "gputok: a Text is not valid UTF-8, has bad offsets, or outgrew its buffers when it was normalised. "
    'To learn which, pass return_status=True and call batch.raise_for_status(), or use padding="longest".'
)
_KEPT_BYTES = 1 << 30  # Of idle workspaces.


class Slice(NamedTuple):
    """Some rows of a `Text`, on the device."""

    data: torch.Tensor
    offsets: torch.Tensor
    size: int  # At least the bytes of these rows.
    position: int = 0  # In the whole batch, counting a byte more for each row.
    trusted: torch.Tensor | None = None

    @property
    def rows(self) -> int:
        return self.offsets.numel() - 1

    @property
    def length(self) -> int:
        """As a stream, with its ROW bytes."""
        return self.size + self.offsets.numel()

    def as_rows(self, specials: int) -> TextRows:
        data, has_trust = self.data, self.trusted is not None
        trusted = self.trusted if has_trust else data
        return TextRows(data, self.offsets, trusted, self.rows, data.numel(), has_trust, specials)


class Runner:
    def __init__(self, gpu: Gpu, program: Program, blanks: torch.Tensor | None) -> None:
        self._gpu, self._blanks = gpu, gpu.tables(blanks)
        self.program, self.pipeline, self._most_growth = program, program.pipeline, program.pipeline.growth
        # For each byte of the last large slice: the most bytes at any stage, and the cells of the arena.
        self._growth, self._arena_share = min(self._most_growth, 1.25), 1 / 32
        self._has_windows = self.pipeline.model.longest > 0
        self.idle: list[tuple[Hashable, Workspace]] = []

    def sizes_for(self, length: int, rows: int) -> Sizes:
        if length < _SMALL:
            capacity = capacity_for(int(length * min(self._most_growth, 4)))
            return Sizes(capacity, 1 << rows.bit_length(), self._cells_for(capacity))
        # These are guesses from earlier text, so only the slice's own length may be past the limit.
        capacity, arena = (
            min(int(length * share), MAX_STREAM_BYTES)
            for share in (min(self._growth * _SPARE, self._most_growth), self._arena_share * _SPARE)
        )
        return Sizes(capacity_for(max(capacity, length)), 1 << rows.bit_length(), capacity_for(arena))

    def run(
        self,
        text: Slice,
        request: Request,
        can_share: Callable[[], bool],
        meanwhile: Callable[[], None] | None,
    ) -> Tokens:
        """Reads back once, unless the text needs more sizes. `meanwhile` is called while the device works.

        `can_share` is asked before the kernels that share a long run among threads are used.
        """
        sizes, samples = self.sizes_for(text.length, text.rows), request.sampling is not None
        while True:
            space, release = self._workspace(sizes, samples)
            if request.sampling is not None:
                settings = random_settings(request.sampling, request.seed, text.position)
                space.random.copy_(torch.tensor(settings, device=CPU))
            space.run(text.as_rows(request.specials), space.summary)
            if meanwhile:
                meanwhile()
                meanwhile = None
            state = self._gpu.read(space.state)
            if not state[STATUS]:
                break
            if state[STATUS] == INVALID_TEXT:
                raise BadText
            if state[STATUS] == INVALID_OFFSETS:
                raise InvalidValueError(BAD_OFFSETS)
            if state[LONG_RUN]:
                sizes = space.sizes._replace(long_runs="share" if can_share() else "leave")
            else:
                sizes = _larger(space.sizes, state, text.length)
        if text.length >= _SMALL:
            self._growth = max(state[PEAK] / text.length, 0.9 * self._growth)
            self._arena_share = max(_cells_wanted(state) / text.length, 0.9 * self._arena_share, 1 / 32)
        ids, offsets = space.output.ids[: state[TOTAL]], space.output.offsets[: text.rows + 1]
        locations = locate_tokens(space.aligned, ids, self._blanks) if request.locates else None
        return Tokens(ids, offsets, offsets[1:], text.rows, state[LONGEST], locations, release)

    def run_padded(
        self, text: Slice, specials: int, frame: Frame, padding: Padding, asserts: bool
    ) -> tuple[Matrix, torch.Tensor]:
        """Never reads back. The tensor is the status, unless the device `asserts` that all went well."""
        gpu, rows, length = self._gpu, text.as_rows(specials), text.length
        most = min(length * self._most_growth, max(_UNSYNCED_GROWTH * length, _UNSYNCED_CAPACITY))
        capacity = capacity_for(int(most))
        in_pieces = min(capacity, max(int(_UNSYNCED_PIECE_GROWTH * length), _UNSYNCED_CAPACITY))
        sizes = Sizes(capacity, 1 << rows.last.bit_length(), self._cells_for(in_pieces), "leave")
        matrix, word = new_matrix(gpu.empty, rows.last, padding), gpu.empty(1, torch.int64)
        space, release = self._workspace(sizes, False)
        space.run_padded(rows, frame, matrix, word, asserts)
        if release:
            release()
        if asserts:
            gpu.assert_nonzero(word, _FAILURE)
        return matrix, word

    def _cells_for(self, size: int) -> int:
        """The most that pieces of so many bytes can need. Windows overlap, so they take two for a byte."""
        return 2 * size + (size >> 8) if self._has_windows else size

    def _workspace(self, sizes: Sizes, samples: bool) -> tuple[Workspace, Callable[[], None] | None]:
        """One last used on this stream, and the way to give it back. A caller's graph keeps its own."""
        if self._gpu.is_capturing():
            return Workspace(self._gpu, self.program, sizes, samples), None
        key = samples, sizes.long_runs, self._gpu.stream()
        space = self._take_idle(key, sizes) or Workspace(self._gpu, self.program, sizes, samples)
        return space, functools.partial(self._keep, key, space)

    def _take_idle(self, key: Hashable, sizes: Sizes) -> Workspace | None:
        """Launches cover a workspace's whole capacity, so one that is far too large will not do."""
        for entry in list(self.idle):
            capacity, rows, arena, _ = entry[1].sizes
            fits = (
                sizes.capacity <= capacity <= 2 * sizes.capacity
                and sizes.rows <= rows
                and sizes.arena <= arena
            )
            if entry[0] == key and fits:
                with contextlib.suppress(ValueError):  # Another thread was quicker.
                    self.idle.remove(entry)
                    return entry[1]
        return None

    def _keep(self, key: Hashable, space: Workspace) -> None:
        self.idle.append((key, space))
        while sum([idle.scratch_bytes for _, idle in self.idle[:]]) > _KEPT_BYTES:
            del self.idle[:1]


def _cells_wanted(state: list[int]) -> int:
    return max(state[ARENA_USED], state[ARENA_USED_AGAIN])


def _larger(sizes: Sizes, state: list[int], length: int) -> Sizes:
    """The room to try after a run has overflowed. Its state says what it got as far as wanting."""
    if state[PEAK] <= sizes.capacity:
        return sizes._replace(arena=int(_cells_wanted(state) * _SPARE))
    return sizes._replace(capacity=grown(sizes.capacity, length, int(state[PEAK] * _SPARE)))
