"""Takes one slice of text through a pipeline: chooses its workspace, and runs again if that was too small."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

from gputok.backends.capacity import capacity_for, grown
from gputok.backends.cuda.collate import collating_launches
from gputok.backends.cuda.gpu import Gpu, Launch, launch_over
from gputok.backends.cuda.load import TextRows, find_slices
from gputok.backends.cuda.program import Programs
from gputok.backends.cuda.state import ARENA_USED, ARENA_USED_AGAIN, LAGS, LONG_RUN, LONGEST, PEAK, TOTAL
from gputok.backends.cuda.workspace import DeviceWorkspace, Sizes, Variant
from gputok.backends.layout import Matrix, new_matrix
from gputok.backends.request import NO_COLUMNS, BadText, Frame, OriginsLag, Padding, Request, Tokens
from gputok.compile.for_cuda import meets_long_runs
from gputok.compile.pipeline import Pipeline
from gputok.compile.schedule import Mode
from gputok.errors import InvalidValueError
from gputok.inputs.containers import BAD_OFFSETS
from gputok.limits import MAX_STREAM_BYTES
from gputok.models.randomness import random_settings
from gputok.runtime.kernel import Kernel
from gputok.runtime.signature import Signature, flatten
from gputok.stages.positions import new_positions
from gputok.stages.stream import EXTENTS, INVALID_OFFSETS, INVALID_TEXT, STATUS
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
_BYTES_PER_EXTENT = 16  # A slice with more added tokens than that runs again.
_KEPT_BYTES = 3 << 29  # Of idle workspaces: enough for a slice with positions.
_FIRST_TRY, _ONLY_TRY = Variant(), Variant("leave")


class Slice(NamedTuple):
    """Some rows of a `Text`, on the device."""

    data: torch.Tensor
    offsets: torch.Tensor
    size: int  # At least the bytes of these rows.
    position: int = 0  # In the whole batch, counting a byte more for each row.
    trusted: torch.Tensor | None = None
    closes: bool = True  # Otherwise its row goes on in the next slice.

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
    """For one mode."""

    def __init__(self, gpu: Gpu, programs: Programs, mode: Mode) -> None:
        self._gpu, self._programs, self._mode, self._schedule = gpu, programs, mode, programs[mode].schedule
        self._most_growth, self._has_windows = self._schedule.growth, self._schedule.model.longest > 0
        # For each byte of the last large slice: the most bytes at any stage, and the cells of the arena.
        self._growth, self._arena_share = min(self._most_growth, 1.25), 1 / 32
        self.idle: list[tuple[Hashable, DeviceWorkspace]] = []

    def sizes_for(self, length: int, rows: int) -> Sizes:
        if length < _SMALL:
            capacity = capacity_for(int(length * min(self._most_growth, 4)))
            arena = self._cells_for(capacity)
        else:
            # These are guesses from earlier text, so only the slice's own length may be past the limit.
            capacity, arena = (
                min(int(length * share), MAX_STREAM_BYTES)
                for share in (min(self._growth * _SPARE, self._most_growth), self._arena_share * _SPARE)
            )
            capacity, arena = capacity_for(max(capacity, length)), capacity_for(arena)
        extents = capacity // _BYTES_PER_EXTENT if self._mode.positions else 1
        return Sizes(capacity, 1 << rows.bit_length(), arena, extents)

    def run(
        self,
        text: Slice,
        request: Request,
        can_share: Callable[[], bool],
        meanwhile: Callable[[], None] | None,
    ) -> Tokens:
        """Reads back once, unless the text has to run again. `meanwhile` is called while the device works.

        `can_share` is asked before the kernels that share a long run among threads are used.
        """
        gpu, sizes, variant = self._gpu, self.sizes_for(text.length, text.rows), _FIRST_TRY
        while True:
            space, release = self._workspace(sizes, variant)
            if request.sampling is not None:
                settings = random_settings(request.sampling, request.seed, text.position)
                space.random.copy_(torch.tensor(settings, device=CPU))
            space.run(gpu, text.as_rows(request.specials))
            if meanwhile:
                meanwhile()
                meanwhile = None
            state, sizes = gpu.read(space.state), space.sizes
            if state[STATUS] == INVALID_TEXT:
                raise BadText
            if state[STATUS] == INVALID_OFFSETS:
                raise InvalidValueError(BAD_OFFSETS)
            if state[LAGS]:
                if request.offsets and not text.closes:
                    raise OriginsLag
                variant = variant._replace(whole_pieces=True)
            elif state[LONG_RUN]:
                variant = variant._replace(long_runs="share" if can_share() else "leave")
            elif state[STATUS]:
                sizes = _larger(sizes, state, text.length)
            elif self._mode.positions and state[EXTENTS] >= sizes.extents:
                sizes = sizes._replace(extents=int(state[EXTENTS] * _SPARE) + 1)
            else:
                break
        if text.length >= _SMALL:
            self._growth = max(state[PEAK] / text.length, 0.9 * self._growth)
            self._arena_share = max(_cells_wanted(state) / text.length, 0.9 * self._arena_share, 1 / 32)
        ids, offsets = space.output.ids[: state[TOTAL]], space.output.offsets[: text.rows + 1]
        columns = NO_COLUMNS
        if blanks := self._schedule.blanks:
            found = new_positions(gpu.empty, state[TOTAL], blanks)
            gpu.launch(space.locating(found, text.rows))
            columns = request.columns_of(found, bool(blanks.size))
        return Tokens(ids, offsets, offsets[1:], text.rows, state[LONGEST], columns, release)

    def run_padded(
        self, text: Slice, specials: int, frame: Frame, padding: Padding, asserts: bool
    ) -> tuple[Matrix, torch.Tensor]:
        """Never reads back. The tensor is the status, unless the device `asserts` that all went well."""
        gpu, rows, length = self._gpu, text.as_rows(specials), text.length
        most = min(length * self._most_growth, max(_UNSYNCED_GROWTH * length, _UNSYNCED_CAPACITY))
        capacity = capacity_for(int(most))
        in_pieces = min(capacity, max(int(_UNSYNCED_PIECE_GROWTH * length), _UNSYNCED_CAPACITY))
        sizes = Sizes(capacity, 1 << rows.last.bit_length(), self._cells_for(in_pieces))
        matrix, word = new_matrix(gpu.empty, rows.last, padding), gpu.empty(1, torch.int64)
        space, release = self._workspace(sizes, _ONLY_TRY)
        space.run_padded(gpu, rows, frame, matrix, word, asserts)
        if release:
            release()
        if asserts:
            gpu.assert_nonzero(word, _FAILURE)
        return matrix, word

    def _cells_for(self, size: int) -> int:
        """The most that pieces of so many bytes can need. Windows overlap, so they take two for a byte."""
        return 2 * size + (size >> 8) if self._has_windows else size

    def _workspace(self, sizes: Sizes, variant: Variant) -> tuple[DeviceWorkspace, Callable[[], None] | None]:
        """One last used on this stream, and the way to give it back. A caller's graph keeps its own."""
        key = None if self._gpu.is_capturing() else (variant, self._gpu.stream())
        if not (key and (space := self._take_idle(key, sizes))):
            program = self._programs[self._mode._replace(shares_long_runs=variant.long_runs == "share")]
            space = DeviceWorkspace(program, sizes, variant, self._gpu.empty)
        return space, functools.partial(self._keep, key, space) if key else None

    def _take_idle(self, key: Hashable, sizes: Sizes) -> DeviceWorkspace | None:
        """Launches cover a workspace's whole capacity, so one that is far too large will not do."""
        for entry in self.idle[:]:
            capacity, rows, arena, extents = entry[1].sizes
            fits = sizes.rows <= rows and sizes.arena <= arena and sizes.extents <= extents
            if entry[0] == key and fits and sizes.capacity <= capacity <= 2 * sizes.capacity:
                with contextlib.suppress(ValueError):  # Another thread was quicker.
                    self.idle.remove(entry)
                    return entry[1]
        return None

    def _keep(self, key: Hashable, space: DeviceWorkspace) -> None:
        self.idle.append((key, space))
        while sum([idle.scratch_bytes for _, idle in self.idle[:]]) > _KEPT_BYTES:
            del self.idle[:1]


def builds_for(pipeline: Pipeline, mode: Mode) -> Iterator[tuple[Kernel, Signature]]:
    """Each build that a call in this mode can launch. It needs no GPU."""
    launches = _launches(Programs(pipeline, lambda table: table), mode)
    return iter(dict.fromkeys((launch.kernel, flatten(launch.arguments, [])) for launch in launches))


def _launches(programs: Programs, mode: Mode) -> Iterator[Launch]:
    def empty(count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device="meta")

    rows, schedule = (
        Slice(empty(0, torch.uint8), empty(1, torch.int64), 0).as_rows(0),
        programs[mode].schedule,
    )
    for shares in {False, any(map(meets_long_runs, schedule.stages))}:
        program = programs[mode._replace(shares_long_runs=shares)]
        space = DeviceWorkspace(program, Sizes(capacity_for(1), 1, 1), _FIRST_TRY, empty)
        yield from (step for step in space.steps if isinstance(step, Launch))
    yield from (launch_over(0, find_slices, rows, 0, 0, rows.offsets), *space.loading(rows), space.summary())
    if schedule.blanks:
        yield space.locating(new_positions(empty, 0, schedule.blanks), 0)
    yield from collating_launches()


def _cells_wanted(state: list[int]) -> int:
    return max(state[ARENA_USED], state[ARENA_USED_AGAIN])


def _larger(sizes: Sizes, state: list[int], length: int) -> Sizes:
    """The sizes to try after a run has overflowed. Its state says what it got as far as wanting."""
    if state[PEAK] <= sizes.capacity:
        return sizes._replace(arena=int(_cells_wanted(state) * _SPARE))
    return sizes._replace(capacity=grown(sizes.capacity, length, int(state[PEAK] * _SPARE)))
