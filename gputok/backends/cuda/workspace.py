"""A pipeline's launches, bound to buffers of one capacity. One thread uses it at a time.

Sizes stay in device memory, so the launches depend on the capacity alone, and a CUDA graph can
replay them. Two pools of memory serve several kernels in turn:

    first pool     the spare stream and the matchers' answers, then the slots
    second pool    where each thread of a rewrite starts, then the queues, then the output
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import torch

from gputok.backends.cuda import driver, match
from gputok.backends.cuda.added import find_added
from gputok.backends.cuda.collate import padding_launch, report_of
from gputok.backends.cuda.fragments import cut_fragments
from gputok.backends.cuda.gpu import Gpu, Launch, launch_over
from gputok.backends.cuda.lattice import encode_lattices
from gputok.backends.cuda.load import TextRows, load_text, start_run
from gputok.backends.cuda.long_pieces import Arena, Windows, encode_long, margin_for, mend_seams
from gputok.backends.cuda.long_runs import LONG_RUN_BYTES
from gputok.backends.cuda.look_up import look_up
from gputok.backends.cuda.program import Program, Rewrite
from gputok.backends.cuda.queues import Queues, queue_cells
from gputok.backends.cuda.rewrite import SHARE, Strips, count_rewrite, write_rewrite
from gputok.backends.cuda.running_sum import follow_sums
from gputok.backends.cuda.short_pieces import encode_short
from gputok.backends.cuda.slots import Output, Slots, compact, count_tokens, summarise
from gputok.backends.cuda.state import STATE_WORDS, TOTAL
from gputok.backends.cuda.sums import GROUP, Sums
from gputok.backends.cuda.survey import STRIP
from gputok.backends.cuda.tiles import STRETCH, THREADS, TILE
from gputok.backends.layout import Matrix
from gputok.backends.locations import AlignedRun
from gputok.backends.request import Frame, Tokens
from gputok.models.model import Scratch, new_scratch
from gputok.models.piece_table import MAX_IDS
from gputok.models.randomness import RANDOM_WORDS
from gputok.models.spans import SPAN_WORDS
from gputok.models.unigram import Unigram
from gputok.models.wordlevel import WordLevel
from gputok.models.wordpiece import WordPiece
from gputok.runtime.language import I64
from gputok.runtime.warp import WARP
from gputok.stages.added import EXTENT_WORDS, Finder
from gputok.stages.fragments import Fragmenter
from gputok.stages.match import Matcher, Scanner
from gputok.stages.stream import SLACK, Stream, new_stream

_BYTES_PER_SHORT_WARP, _BYTES_PER_LONG_THREAD = 256, 64  # Of capacity, for the kernels that take misses.
FILLS_THE_DEVICE = 1 << 18  # Bytes. Below this, more and shorter warps finish sooner.


class Sizes(NamedTuple):
    """What a workspace can hold."""

    capacity: int  # Bytes of text at any stage: a multiple of BLOCK_BYTES.
    rows: int
    arena: int  # Cells.
    # What becomes of a long run (see long_runs.py). A call that cannot run again leaves it to one thread.
    long_runs: Literal["leave", "report", "share"] = "report"


class _Pool:
    """Hands out the parts of one buffer, and can start again from its beginning."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory, self._used = memory, 0

    def take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        start, size = self._used, count * dtype.itemsize
        self._used += -(-size // 128) * 128
        return self._memory[start : start + size].view(dtype)

    def afresh(self) -> "_Pool":
        return _Pool(self._memory)


class Workspace:
    def __init__(self, gpu: Gpu, program: Program, sizes: Sizes, samples: bool) -> None:
        self._gpu, self._pipeline, self.sizes, self.scratch_bytes = gpu, program.pipeline, sizes, 0
        self._tiles, capacity = sizes.capacity // TILE, sizes.capacity
        self._launches: list[Launch | Callable[[], None]] = []
        self._graphs: dict[int, driver.Graph | None] = {}  # By the function that ends the run.
        self._loading: list[driver.Call] = []
        self._padding: tuple[Hashable, driver.Call] | None = None  # The last shape, and the call for it.
        self._first = _Pool(self._buffer(4 * capacity + 8 * SLACK, torch.uint8))
        self._second = _Pool(self._buffer(4 * queue_cells(capacity), torch.uint8))
        self._block_sums = self._buffer(capacity // (SHARE * THREADS), torch.int64)
        self._groups = -(-len(self._block_sums) // GROUP)
        words = self._buffer(STATE_WORDS + self._groups * (len(program.pipeline.stages) + 1), torch.int64)
        self.state, self._counters, self._free_words = words[:STATE_WORDS], words[TOTAL:], words[STATE_WORDS:]
        self.random = self._buffer(RANDOM_WORDS, torch.int64)
        self._extents: dict[int, torch.Tensor] = {}

        stream = self._add_stages(program)
        slots = self._add_model(program, stream, samples)
        spans = self._buffer(SPAN_WORDS * capacity if stream.aligned else 1, torch.int32)
        ids, offsets = (
            self._second.afresh().take(capacity, torch.int32),
            self._buffer(sizes.rows + 1, torch.int64),
        )
        self.output, self.aligned = (
            Output(ids, offsets, spans),
            AlignedRun(self._loaded, stream, self._extents, spans),
        )
        sums, starts = self._new_sums(), self._buffer(capacity // STRETCH, torch.int64)
        self._add(self._tiles, count_tokens, stream, slots.ids, sums, starts)
        self._add(self._tiles, compact, stream, slots, sums, starts, self.output)
        self.summary = gpu.prepare(launch_over(sizes.rows, summarise, stream, offsets))
        self._calls = [gpu.prepare(step) if isinstance(step, Launch) else step for step in self._launches]

    def run(self, rows: TextRows, last: driver.Call) -> None:
        """Queues every kernel, and then `last`, which is the one that pads or summarises.

        The first run with a given last kernel launches them one by one. Later runs replay a CUDA graph.
        """
        gpu = self._gpu
        if self._loading:
            gpu.rebind(self._loading, rows)
        else:
            start = launch_over(1, start_run, rows, self._loaded, self._counters, len(self._counters))
            load = launch_over(self._tiles, load_text, rows, self._loaded)
            self._loading = [gpu.prepare(start), gpu.prepare(load)]
        key, stream = int(last.function), gpu.stream()
        if not (graph := self._graphs.get(key)):
            calls: list[Any] = [*self._loading, *self._calls, last]
            if self.sizes.long_runs == "share":  # Its tensor operations read back, so it has no graph.
                for call in calls:
                    call() if callable(call) else gpu.context.launch([call], stream)
                return
            if key not in self._graphs:
                self._graphs[key] = None
                return gpu.context.launch(calls, stream)
            graph = self._graphs[key] = gpu.context.new_graph(calls)
        graph.replay({0: self._loading[0], 1: self._loading[1], -1: last}, stream)

    def run_padded(self, rows: TextRows, frame: Frame, matrix: Matrix, word: I64, as_success: bool) -> None:
        """Ends by padding into `matrix`, and by putting the run's status, or its success, in `word`."""
        report = report_of(self.state, word, as_success)
        shape = rows.last, matrix.width, matrix.ids.dtype, frame
        if self._padding and self._padding[0] == shape:
            self._gpu.rebind(self._padding[1:], matrix, report)
        else:
            tokens = Tokens(self.output.ids, self.output.offsets, self.output.offsets[1:], rows.last)
            self._padding = shape, self._gpu.prepare(padding_launch(tokens, frame, matrix, report))
        self.run(rows, self._padding[1])

    def _buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        self.scratch_bytes += count * dtype.itemsize
        with torch.inference_mode(False):  # It outlives the call that made it.
            return self._gpu.empty(count, dtype)

    def _add(self, items: int, kernel: Any, *arguments: Any) -> None:
        self._launches.append(launch_over(items, kernel, *arguments))

    def _new_sums(self) -> Sums:
        groups, self._free_words = self._free_words[: self._groups], self._free_words[self._groups :]
        return Sums(self._block_sums, groups)

    def _new_stream(self, buffer: Any) -> Stream:
        stream = new_stream(buffer, self.sizes.capacity, self.state, self._pipeline.aligned)
        return stream._replace(size=self._buffer(1, torch.int64))

    def _add_stages(self, program: Program) -> Stream:
        """Rewrites go back and forth between two streams, and end in the one that is not in a pool."""
        stages = program.long_run_stages if self.sizes.long_runs == "share" else program.stages
        aligned = self._pipeline.aligned
        rewrites = sum(isinstance(tables, Rewrite) for tables in stages)
        codes = self._first.take(self.sizes.capacity, torch.int16)
        pair = [self._new_stream(self._buffer)]
        if rewrites:
            pair.append(self._new_stream(self._buffer if aligned else self._first.take))
        # An aligned run keeps the text as it was loaded.
        stream = self._loaded = self._new_stream(self._buffer) if aligned and rewrites else pair[rewrites & 1]
        for tables in stages:
            if isinstance(tables, Finder):
                extents = self._buffer(EXTENT_WORDS * (stream.capacity if aligned else 1), torch.int32)
                self._add(
                    self._tiles, find_added, tables, stream, self._extents.setdefault(tables.late, extents)
                )
            elif isinstance(tables, Matcher):
                self._add_matcher(tables, stream, codes)
            elif isinstance(tables, Fragmenter):
                self._add(self._tiles, cut_fragments, tables, stream)
            elif isinstance(tables, Rewrite):
                rewrites -= 1
                stream = self._add_rewrite(tables, stream, pair[rewrites & 1])
            else:
                self._launches.append(functools.partial(tables.apply, stream))
        return stream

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

    def _add_rewrite(self, rewrite: Rewrite, source: Stream, target: Stream) -> Stream:
        capacity, pool, sums = source.capacity, self._second.afresh(), self._new_sums()
        per_warp = 1 if capacity < FILLS_THE_DEVICE else STRETCH // STRIP
        notes, starts = (
            pool.take(2 * capacity // STRIP, torch.int64),
            pool.take(capacity // SHARE, torch.int32),
        )
        reports = rewrite.reports_long_runs and self.sizes.long_runs == "report"
        strips = Strips(notes, starts, per_warp, LONG_RUN_BYTES if reports else capacity)
        threads = capacity // (SHARE * per_warp)
        self._add(threads, count_rewrite, rewrite.rule, rewrite.survey, source, strips, sums)
        self._add(threads, write_rewrite, rewrite.rule, rewrite.survey, source, target, strips, sums)
        return target

    def _new_scratch(self, model: object, cells: int) -> Scratch:
        """The models that only look tokens up use two planes, so the others get no memory of their own."""
        if not isinstance(model, WordPiece | WordLevel):
            return new_scratch(self._buffer, cells)
        ids, ends = (self._buffer(cells, torch.int32) for _ in range(2))
        return new_scratch(self._buffer, 1)._replace(ids=ids, ends=ends)

    def _add_model(self, program: Program, stream: Stream, samples: bool) -> Slots:
        pipeline, capacity, cells = self._pipeline, stream.capacity, self.sizes.arena
        model = (
            pipeline.sampling_model(self.random, self._buffer, cells) if samples else pipeline.model.tables
        )
        has_provisional = pipeline.has_running_sum and not samples
        slots = Slots(
            ids=self._first.afresh().take(capacity, torch.int32),
            spans=pipeline.spans(self._buffer(SPAN_WORDS * capacity if stream.aligned else 1, torch.int32)),
            provisional=self._buffer(capacity if has_provisional else 1, torch.uint8),
            has_provisional=has_provisional,
        )
        # Where the device has warps to spare, every Unigram miss gets one.
        has_lattices, is_small = (
            isinstance(model, Unigram) and not stream.aligned,
            capacity < FILLS_THE_DEVICE,
        )
        short_classes = 0 if has_lattices and is_small else program.short_classes
        queues = Queues(
            self._second.afresh().take(queue_cells(capacity), torch.int32), capacity, short_classes
        )
        margin = 0 if stream.aligned else margin_for(pipeline.model.longest)
        seams = capacity // (2 * margin) + 1 if margin else 1
        has_edge = self._buffer(capacity // STRETCH, torch.uint8)
        windows = Windows(has_edge, self._buffer(2 * seams, torch.int64), margin)
        arena = Arena(self._new_scratch(model, cells), cells)

        # An aligned run can use only the entries whose one token spans the whole piece.
        most_ids = int(not (samples or pipeline.model.drops)) if stream.aligned else MAX_IDS
        self._add(self._tiles, look_up, pipeline.pieces, most_ids, stream, slots, queues, has_edge)
        if program.short_classes:  # Even with nothing to do, so that a small batch compiles all kernels.
            warps = capacity // _BYTES_PER_SHORT_WARP
            self._launches.append(
                Launch(encode_short, warps, WARP, (program.worker, stream, slots, queues, warps))
            )
        if has_lattices:
            warps = capacity // (_BYTES_PER_LONG_THREAD * (1 if is_small else WARP))
            arguments = model, stream, slots, queues, has_edge, arena, warps
            self._launches.append(Launch(encode_lattices, warps, WARP, arguments))
        else:
            threads = -(-capacity // (_BYTES_PER_LONG_THREAD * THREADS)) * THREADS
            self._add(threads, encode_long, model, stream, slots, queues, windows, arena, threads)
        if margin:
            self._add(seams, mend_seams, model, stream, slots, queues, windows, arena)
        if has_provisional:
            self._add(self._tiles, follow_sums, model, stream, slots, has_edge, arena)
        return slots
