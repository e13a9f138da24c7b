"""A schedule's launches, bound to buffers of one capacity. One thread uses it at a time.

Sizes stay in device memory, so the launches depend on the capacity alone, and a CUDA graph can
replay them. Two pools of memory serve several kernels in turn:

    first pool     the spare stream and the matchers' answers, then the slots
    second pool    where each thread of a rewrite starts, then the queues, then the output
"""

import functools
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

import torch

from gputok.backends.cuda import driver, match, rewrite
from gputok.backends.cuda.added import find_added
from gputok.backends.cuda.collate import padding_launch, report_of
from gputok.backends.cuda.fragments import cut_fragments
from gputok.backends.cuda.gpu import Gpu, Launch, launch_over
from gputok.backends.cuda.lattice import encode_lattices
from gputok.backends.cuda.load import TextRows, load_text, start_run
from gputok.backends.cuda.long_pieces import Arena, Windows, encode_long, margin_for, mend_seams
from gputok.backends.cuda.long_runs import classify_marks, sort_marks
from gputok.backends.cuda.look_up import look_up
from gputok.backends.cuda.positions import borrow_origins, finish_index, index_bits, locate_tokens
from gputok.backends.cuda.program import DeviceProgram
from gputok.backends.cuda.queues import Queues, queue_cells
from gputok.backends.cuda.rewrite import SHARE, STRIP, Strips, count_rewrite, write_rewrite
from gputok.backends.cuda.running_sum import follow_sums
from gputok.backends.cuda.short_pieces import encode_short
from gputok.backends.cuda.slots import SliceOutput, Slots, compact, count_tokens, summarise
from gputok.backends.cuda.state import STATE_WORDS, TOTAL
from gputok.backends.cuda.sums import GROUP, Sums
from gputok.backends.cuda.tiles import STRETCH, THREADS, TILE, threads_for_tokens
from gputok.backends.layout import Matrix
from gputok.backends.request import Frame, Tokens
from gputok.compile.for_cuda import meets_long_runs
from gputok.compile.schedule import IndexWords, Mode, Rewrite, Stage
from gputok.models.model import Model, Scratch, new_scratch
from gputok.models.randomness import RANDOM_WORDS
from gputok.models.sampling import sampler_of
from gputok.models.unigram import Unigram
from gputok.models.wordlevel import WordLevel
from gputok.models.wordpiece import WordPiece
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import BLOCK, I64
from gputok.runtime.warp import WARP
from gputok.stages.added import EXTENT_WORDS, Extents, Finder
from gputok.stages.borrowed_origins import BorrowOrigins
from gputok.stages.charsmap import ByGrapheme
from gputok.stages.fragments import Fragmenter
from gputok.stages.long_runs import SortMarks
from gputok.stages.match import Matcher, Scanner
from gputok.stages.positions import BitIndex, Locator, Positions, new_bit_index
from gputok.stages.stream import SLACK, Stream, new_stream
from gputok.structures.tensors import Allocator

_BYTES_PER_SHORT_WARP, _BYTES_PER_LONG_THREAD = 256, 64  # Of capacity, for the kernels that take misses.
FILLS_THE_DEVICE = 1 << 18  # Bytes. Below this, more and shorter warps finish sooner.


class Sizes(NamedTuple):
    """What a workspace can hold."""

    capacity: int  # Bytes of text at any stage: a multiple of BLOCK_BYTES.
    rows: int
    arena: int  # Cells.
    extents: int = 1  # Of added tokens, for positions.


class Variant(NamedTuple):
    """How a run deals with text that a rule cannot divide among threads."""

    # A very long run is left to one thread, or reported; and then the next run shares it among many.
    long_runs: Literal["leave", "report", "share"] = "report"
    whole_pieces: bool = False  # For `ByGrapheme`, after it has reported that origins lag.


class _Memory:
    """Hands out the parts of one buffer, and can start again from its beginning."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory, self._used = memory, 0

    def take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        start, size = self._used, count * dtype.itemsize
        self._used += -(-size // 128) * 128
        return self._memory[start : start + size].view(dtype)

    def afresh(self) -> "_Memory":
        return _Memory(self._memory)


class TextWorkspace:
    """The launches that load a text and take it through some stages, which leave it in `stream`."""

    def __init__(
        self, stages: tuple[Stage, ...], mode: Mode, sizes: Sizes, variant: Variant, empty: Allocator
    ) -> None:
        self._empty, self._mode, self.sizes, self.variant = empty, mode, sizes, variant
        self._tiles, capacity = sizes.capacity // TILE, sizes.capacity
        self.scratch_bytes = 0
        self.steps: list[Launch | Callable[[], None]] = []  # Between loading and the last launch.

        spare_bytes = 8 if mode.has_origins else 4
        self._first = _Memory(self._buffer(spare_bytes * (capacity + 2 * SLACK), torch.uint8))
        self._second = _Memory(self._buffer(4 * queue_cells(capacity), torch.uint8))
        self._block_sums = self._buffer(capacity // (SHARE * THREADS), torch.int64)
        self._groups = -(-len(self._block_sums) // GROUP)
        words = self._buffer(STATE_WORDS + self._groups * (len(stages) + 2), torch.int64)
        self.state, self._counters, self._free_words = words[:STATE_WORDS], words[TOTAL:], words[STATE_WORDS:]
        self._extents = Extents(self._buffer(EXTENT_WORDS * sizes.extents, torch.int32), sizes.extents)
        self._indexes: list[BitIndex] = []  # Of characters, and of words.
        self.stream = self._add_stages(stages)

    def loading(self, rows: TextRows) -> list[Launch]:
        start = launch_over(1, start_run, rows, self._loaded, self._counters, len(self._counters))
        return [start, launch_over(self._tiles, load_text, rows, self._loaded)]

    def _buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        self.scratch_bytes += count * dtype.itemsize
        with torch.inference_mode(False):  # It outlives the call that made it.
            return self._empty(count, dtype)

    def _add(self, items: int, kernel: Kernel, *arguments: object) -> None:
        self.steps.append(launch_over(items, kernel, *arguments))

    def _new_sums(self) -> Sums:
        groups, self._free_words = self._free_words[: self._groups], self._free_words[self._groups :]
        return Sums(self._block_sums, groups)

    def _new_stream(self, buffer: Allocator) -> Stream:
        stream = new_stream(buffer, self.sizes.capacity, self.state, self._mode.has_origins)
        return stream._replace(size=self._buffer(1, torch.int64))

    def _add_stages(self, stages: tuple[Stage, ...]) -> Stream:
        """Rewrites go back and forth between two streams, and end in the one that is not in a pool."""
        capacity = self.sizes.capacity
        rewrites = sum(isinstance(stage.work, Rewrite) for stage in stages)
        codes = self._first.take(capacity, torch.int16)
        pair = self._new_stream(self._buffer), self._new_stream(self._first.take)
        stream = self._loaded = pair[rewrites & 1]
        if self._mode.positions:
            self._add_index(stream, of_words=False)
        for stage in stages:
            match work := stage.work:
                case Finder():
                    self._add(self._tiles, find_added, work, stream, self._extents)
                case Matcher():
                    self._add_matcher(work, stream, codes)
                case Fragmenter():
                    self._add(self._tiles, cut_fragments, work, stream)
                case BorrowOrigins():
                    self._add(self._tiles, borrow_origins, work, stream)
                case IndexWords():
                    self._add_index(stream, of_words=True)
                case Rewrite():
                    rewrites -= 1
                    reports = self.variant.long_runs == "report" and meets_long_runs(stage)
                    stream = self._add_rewrite(work, stream, pair[rewrites & 1], reports)
                case SortMarks(form, before_composing):
                    classes = self._second.afresh().take(capacity, torch.uint8)
                    self._add(capacity, classify_marks, form, stream, classes)
                    self.steps.append(functools.partial(sort_marks, stream, classes, bool(before_composing)))
        return stream

    def _add_index(self, stream: Stream, of_words: bool) -> None:
        index, sums = new_bit_index(self._buffer, stream.capacity), self._new_sums()
        self._add(stream.capacity // BLOCK, index_bits, stream, of_words, index, sums)
        self._add(stream.capacity // BLOCK, finish_index, stream, index, sums)
        self._indexes.append(index)

    def _add_matcher(self, matcher: Matcher, stream: Stream, codes: torch.Tensor) -> None:
        backward, forward = self._new_carries(matcher.backward), self._new_carries(matcher.forward)
        if matcher.backward.states > 1:
            self._add(self._tiles, match.carry_backward, matcher, stream, backward)
        self._add(self._tiles, match.match_backward, matcher, stream, backward, codes, forward)
        self._add(self._tiles, match.match_forward, matcher, stream, codes, forward)

    def _new_carries(self, scanner: Scanner) -> match.Carries:
        stretches = self.sizes.capacity // STRETCH
        return match.Carries(
            self._buffer(stretches, torch.int32), self._buffer(stretches * scanner.states, torch.int16)
        )

    def _add_rewrite(self, work: Rewrite, source: Stream, target: Stream, reports: bool) -> Stream:
        rule, capacity, pool, sums = work.rule, source.capacity, self._second.afresh(), self._new_sums()
        if isinstance(rule, ByGrapheme):
            rule = rule._replace(whole_pieces=self.variant.whole_pieces)
        strips = Strips(
            notes=pool.take(2 * capacity // STRIP, torch.int64),
            starts=pool.take(capacity // SHARE, torch.int32),
            per_warp=1 if capacity < FILLS_THE_DEVICE else STRETCH // STRIP,
            longest_run=rewrite.LONG_RUN_BYTES if reports else capacity,
        )
        threads = capacity // (SHARE * strips.per_warp)
        self._add(threads, count_rewrite, rule, work.check, source, strips, sums)
        self._add(threads, write_rewrite, rule, work.check, source, target, strips, sums)
        return target


class DeviceWorkspace(TextWorkspace):
    """A whole schedule's, with the model. Making one needs no GPU, only memory from `empty`."""

    def __init__(self, program: DeviceProgram, sizes: Sizes, variant: Variant, empty: Allocator) -> None:
        self._schedule, capacity, mode = program.schedule, sizes.capacity, program.schedule.mode
        super().__init__(program.schedule.stages, mode, sizes, variant, empty)
        self._calls: list[driver.KernelCall | Callable[[], None]] = []
        self._loading: list[driver.KernelCall] = []
        self._last: tuple[Hashable, driver.KernelCall] | None = (
            None  # What the last run ended with, and the call.
        )
        self._graphs: dict[int, driver.Graph | None] = {}  # By the function that ends the run.

        self.random = self._buffer(RANDOM_WORDS, torch.int64)
        stream = self.stream
        slots = self._add_model(program, stream)
        self.output = SliceOutput(
            ids=self._second.afresh().take(capacity, torch.int32),
            offsets=self._buffer(sizes.rows + 1, torch.int64),
            ends=self._buffer(capacity if mode.positions else 1, torch.int32),
            markers=self._buffer(sizes.rows + 1 if mode.positions else 1, torch.int32),
        )
        sums, starts = self._new_sums(), self._buffer(capacity // STRETCH, torch.int64)
        self._add(self._tiles, count_tokens, stream, slots.ids, sums, starts)
        self._add(self._tiles, compact, stream, slots, sums, starts, self.output)

    def summary(self) -> Launch:
        return launch_over(self.sizes.rows, summarise, self.stream, self.output.offsets)

    def locating(self, found: Positions, rows: int) -> Launch:
        """For after a run that went well, since only then is the number of tokens known."""
        schedule, threads = self._schedule, threads_for_tokens(len(found.word_ids))
        assert schedule.blanks
        chars, words = self._indexes
        locator = Locator(self.stream, chars, words, self._extents.cells, schedule.added, schedule.blanks)
        return launch_over(threads, locate_tokens, found, locator, self.output, rows)

    def run(self, gpu: Gpu, rows: TextRows) -> None:
        """Ends by summing the run up in `state`."""
        if not self._last or self._last[0] is not None:
            self._last = None, gpu.prepare(self.summary())
        self._queue(gpu, rows, self._last[1])

    def run_padded(
        self, gpu: Gpu, rows: TextRows, frame: Frame, matrix: Matrix, word: I64, as_success: bool
    ) -> None:
        """Ends by padding into `matrix`, and by putting the run's status, or its success, in `word`."""
        report = report_of(self.state, word, as_success)
        shape = rows.last, matrix.width, matrix.ids.dtype, frame
        if self._last and self._last[0] == shape:
            gpu.rebind(self._last[1:], matrix, report)
        else:
            tokens = Tokens(self.output.ids, self.output.offsets, self.output.offsets[1:], rows.last)
            self._last = shape, gpu.prepare(padding_launch(tokens, frame, matrix, report))
        self._queue(gpu, rows, self._last[1])

    def _queue(self, gpu: Gpu, rows: TextRows, last: driver.KernelCall) -> None:
        """The first run with a given last kernel launches them one by one. Later runs replay a CUDA graph."""
        if self._loading:
            gpu.rebind(self._loading, rows)
        else:
            self._calls = [gpu.prepare(step) if isinstance(step, Launch) else step for step in self.steps]
            self._loading = [gpu.prepare(launch) for launch in self.loading(rows)]
        key, stream = int(last.function), gpu.stream()
        if not (graph := self._graphs.get(key)):
            steps = [*self._loading, *self._calls, last]
            calls = [step for step in steps if isinstance(step, driver.KernelCall)]
            if len(calls) < len(steps):  # A sort reads back, so it cannot be in a graph.
                for step in steps:
                    gpu.context.launch([step], stream) if isinstance(step, driver.KernelCall) else step()
                return
            if key not in self._graphs:
                self._graphs[key] = None
                return gpu.context.launch(calls, stream)
            graph = self._graphs[key] = gpu.context.new_graph(calls)
        graph.replay({0: self._loading[0], 1: self._loading[1], -1: last}, stream)

    def _new_scratch(self, model: Model, cells: int) -> Scratch:
        """The models that only look tokens up use two planes, so the others get no memory of their own."""
        if not isinstance(model, WordPiece | WordLevel):
            return new_scratch(self._buffer, cells)
        ids, ends = (self._buffer(cells, torch.int32) for _ in range(2))
        return new_scratch(self._buffer, 1)._replace(ids=ids, ends=ends)

    def _add_model(self, program: DeviceProgram, stream: Stream) -> Slots:
        schedule, capacity, cells, pool = (
            self._schedule,
            stream.capacity,
            self.sizes.arena,
            self._first.afresh(),
        )
        model, longest, has_ends = schedule.model.tables, schedule.model.longest, schedule.mode.positions
        if schedule.mode.output == "samples":
            model, longest = sampler_of(model, self.random, self._buffer, cells), 0
        has_lattices, is_small = isinstance(model, Unigram), capacity < FILLS_THE_DEVICE
        has_provisional = isinstance(model, Unigram) and bool(model.running_float32)
        slots = Slots(
            ids=pool.take(capacity, torch.int32),
            ends=pool.take(capacity, torch.int32) if has_ends else self._buffer(1, torch.int32),
            provisional=self._buffer(capacity if has_provisional else 1, torch.uint8),
            has_ends=has_ends,
            has_provisional=has_provisional,
        )
        # Where the device has warps to spare, every Unigram miss gets one.
        short_classes = 0 if has_lattices and is_small else program.short_classes
        queues = Queues(
            self._second.afresh().take(queue_cells(capacity), torch.int32), capacity, short_classes
        )
        margin = margin_for(longest)
        seams = capacity // (2 * margin) + 1 if margin else 1
        has_edge = self._buffer(capacity // STRETCH, torch.uint8)
        windows = Windows(has_edge, self._buffer(2 * seams, torch.int64), margin)
        arena = Arena(self._new_scratch(model, cells), cells)

        self._add(self._tiles, look_up, schedule.pieces, schedule.added, stream, slots, queues, has_edge)
        if program.worker:  # Even with nothing to do, so that a small batch has all kernels.
            warps = capacity // _BYTES_PER_SHORT_WARP
            self.steps.append(
                Launch(encode_short, warps, WARP, (program.worker, stream, slots, queues, warps))
            )
        if has_lattices:
            warps = capacity // (_BYTES_PER_LONG_THREAD * (1 if is_small else WARP))
            arguments = model, stream, slots, queues, has_edge, arena, warps
            self.steps.append(Launch(encode_lattices, warps, WARP, arguments))
        else:
            threads = -(-capacity // (_BYTES_PER_LONG_THREAD * THREADS)) * THREADS
            self._add(threads, encode_long, model, stream, slots, queues, windows, arena, threads)
        if margin:
            self._add(seams, mend_seams, model, stream, slots, queues, windows, arena)
        if has_provisional:
            self._add(self._tiles, follow_sums, model, stream, slots, has_edge, arena)
        return slots
