"""Decodes on CUDA, with a thread for each token: its size, a prefix sum, and then its bytes.

A run of partial tokens is checked by the thread of its first. Only if that finds a fault does the
thread also size and write the run, in launches of their own.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from gputok.backends.capacity import capacity_for, grown
from gputok.backends.cuda import checks
from gputok.backends.cuda.backend import CudaBackend
from gputok.backends.cuda.gpu import Launch
from gputok.backends.cuda.runner import Slice
from gputok.backends.cuda.tiles import THREADS
from gputok.backends.cuda.workspace import Sizes, TextWorkspace, Variant
from gputok.backends.decoding import Build, DecodeDriver, Gathered, ItemJob, Tables, text_of
from gputok.backends.layout import row_holding
from gputok.compile.lowering import lower_steps
from gputok.compile.schedule import Mode, Stage
from gputok.inputs.text import Text
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, U8, device, highest_bit, int32, load_word, lowest_bit
from gputok.runtime.warp import WARP, atomic_max, ballot, warp_sum
from gputok.spec import Step
from gputok.stages.added import SPLIT_SPECIAL
from gputok.stages.decoding.gather import PARTIAL, UNKNOWN, Gather, IdRow, Sink, size_of, start_of
from gputok.stages.decoding.stops import NO_STOP, FirstStops
from gputok.stages.stream import STATUS
from gputok.structures.tensors import Allocator

_WITH_ORIGINS = Mode("pieces", positions=True)
_CELLS_PER_THREAD = 4  # A warp searches for its first row once for all of these.
# The words that are read back. The last two count from the end, so that the greatest is the first.
_TOTAL, _UNKNOWN_CELL, _FAULTY_ROW, _REPORT = range(4)


class Survey(NamedTuple):
    """What the earlier launches tell the later ones."""

    firsts: I64  # By row: the fields of its `IdRow`.
    lasts: I64
    faults: U8  # By thread: a bit for each of its cells at which a faulty run begins.
    report: I64

    @device
    def row(self, number: int) -> IdRow:
        return IdRow(self.firsts[number], self.lasts[number])


class CudaDecodeDriver(DecodeDriver):
    def __init__(self, backend: CudaBackend) -> None:
        self._backend, self._gpu, self.device = backend, backend.gpu, backend.device
        self._stages: dict[tuple[Step, ...], tuple[Stage, ...]] = {}

    def check_process(self) -> None:
        self._backend.check_process()

    def passes_check(self, found: Callable[[], object], expected: Callable[[], object]) -> bool:
        return not self._gpu.is_lost and checks.passes(self._gpu, found, expected)

    def normalize(self, steps: tuple[Step, ...], text: Text) -> tuple[Text, torch.Tensor]:
        gpu, whole = self._gpu, Slice(text.data, text.offsets, len(text.data))
        if steps not in self._stages:
            self._stages[steps] = tuple(map(gpu.tables, lower_steps(steps, "cuda", _WITH_ORIGINS)))
        capacity = capacity_for(2 * whole.length)
        while True:
            space, launches = _normalizing(self._stages[steps], whole, capacity, gpu.empty)
            for launch in launches:
                gpu.launch(launch) if isinstance(launch, Launch) else launch()
            length, *state = gpu.read(torch.cat([space.stream.size, space.state]))
            if not state[STATUS]:
                return text_of(space.stream, length)
            capacity = grown(capacity, whole.length)

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self._gpu.empty(count, dtype)

    def tables(self, value: Tables) -> Tables:
        return self._gpu.tables(value)

    def read(self, values: torch.Tensor) -> list[int]:
        return self._gpu.read(values)

    def for_each(self, items: int, job: ItemJob, work: int) -> None:
        self._gpu.run(run_item, items, job, items)

    def find_stops(self, job: FirstStops) -> None:
        self._gpu.run(find_stops, job.search.gather.rows.rows * WARP, job)

    def gather(self, gather: Gather, with_ends: bool) -> Gathered:
        gpu, rows, cells = self._gpu, gather.rows.rows, gather.rows.cells
        words = gpu.empty(cells + _REPORT, torch.int64)
        ends, report = words[: cells + 1], words[cells:]  # So the sum ends in the report's first word.
        firsts, lasts = gpu.empty((2, rows), torch.int64)
        threads = -(-cells // (THREADS * _CELLS_PER_THREAD)) * THREADS
        survey = Survey(firsts, lasts, gpu.empty(threads, torch.uint8), report)
        counter = Sink(survey.faults, 0, ends, True)
        gpu.run(find_row_ends, max(rows, 1) * WARP, gather, survey, ends)
        gpu.run(size_tokens, threads, gather, survey, ends)
        gpu.run(write_faulty_runs, threads, gather, survey, ends, counter)
        ends.cumsum_(0)
        offsets = ends[gather.rows.offsets]
        total, unknown, faulty = gpu.read(report)
        sink = Sink(gpu.empty(total, torch.uint8), total, ends, False)
        gpu.run(copy_tokens, threads, gather, survey, ends, sink.text)
        if faulty:
            gpu.run(write_faulty_runs, threads, gather, survey, ends, sink)
        return Gathered(
            sink.text,
            offsets,
            ends if with_ends else None,
            cells - unknown if unknown else None,
            rows - faulty if faulty else None,
        )

    @staticmethod
    def builds(
        gather: Gather, stops: FirstStops, jobs: list[ItemJob], normalizers: list[tuple[Step, ...]]
    ) -> Iterator[Build]:
        words, text = gather.rows.offsets, gather.table.data
        common = gather, Survey(words, words, text, words), words
        yield from ((find_row_ends, common), (size_tokens, common), (copy_tokens, (*common, text)))
        yield write_faulty_runs, (*common, Sink(text, 0, words, 0))
        yield find_stops, (stops,)
        yield from ((run_item, (job, 0)) for job in jobs)
        for steps in normalizers:
            stages = lower_steps(steps, "cuda", _WITH_ORIGINS)
            _, launches = _normalizing(stages, Slice(text, words, 0), capacity_for(1), _on_meta)
            yield from (
                (launch.kernel, launch.arguments) for launch in launches if isinstance(launch, Launch)
            )


def _normalizing(
    stages: tuple[Stage, ...], text: Slice, capacity: int, empty: Allocator
) -> tuple[TextWorkspace, list[Launch | Callable[[], None]]]:
    space = TextWorkspace(stages, _WITH_ORIGINS, Sizes(capacity, text.rows, 0), Variant("leave"), empty)
    return space, [*space.loading(text.as_rows(SPLIT_SPECIAL)), *space.steps]


def _on_meta(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="meta")


@Kernel
def run_item(item: int, job: ItemJob, items: int) -> None:
    if item < items:
        job.run(item)


@Kernel
def find_row_ends(item: int, gather: Gather, survey: Survey, sizes: I64) -> None:
    """A warp for each row, which passes over padding 32 cells at a time. It also clears the report."""
    number, lane = item // WARP, item & (WARP - 1)
    if item == 0:
        sizes[0] = survey.report[_UNKNOWN_CELL] = survey.report[_FAULTY_ROW] = 0
    if number >= gather.rows.rows:
        return
    start, stop = gather.rows.offsets[number], gather.rows.offsets[number + 1]
    first, last = stop, start - 1
    for at in range(start, stop, WARP):
        found = ballot(at + lane < stop and gather.can_be_first(at + lane))
        if found:
            first = at + lowest_bit(found)
            break
    for at in range(stop - WARP, first - WARP, -WARP):
        found = ballot(at + lane >= first and gather.can_be_last(at + lane))
        if found:
            last = at + highest_bit(found)
            break
    if lane == 0:
        survey.firsts[number], survey.lasts[number] = first, last


@device
def _cells_of(item: int, gather: Gather) -> tuple[int, int, int]:
    """A thread's first cell, the end of its warp's, and the row that those begin in."""
    rows, start = gather.rows, (item // WARP) * WARP * _CELLS_PER_THREAD
    stop = min(start + WARP * _CELLS_PER_THREAD, rows.cells)
    return start + (item & (WARP - 1)), stop, row_holding(rows.offsets, 0, rows.rows - 1, start)


@device
def _row_from(gather: Gather, number: int, at: int) -> int:
    """The row of a cell, which is this one or a later one. Steps double, since it is usually near."""
    offsets, last, step = gather.rows.offsets, gather.rows.rows - 1, 1
    while number + step <= last and offsets[number + step] <= at:
        number, step = number + step, 2 * step
    return row_holding(offsets, number, min(number + step - 1, last), at)


@Kernel
def size_tokens(item: int, gather: Gather, survey: Survey, sizes: I64) -> None:
    start, stop, number = _cells_of(item, gather)
    faults = 0
    for at in range(start, stop, WARP):
        number = _row_from(gather, number, at)
        row = survey.row(number)
        entry = gather.entry(row, at)
        entry = 0 if entry & gather.skipped else entry
        sizes[at + 1] = size_of(entry)
        if entry & UNKNOWN:
            atomic_max(survey.report, _UNKNOWN_CELL, gather.rows.cells - at)
        is_opening = entry & PARTIAL != 0 and gather.opens_run(row, at, entry)
        if is_opening and not gather.is_valid_run(row, at, entry):
            faults |= 1 << ((at - start) // WARP)
            atomic_max(survey.report, _FAULTY_ROW, gather.rows.rows - number)
    survey.faults[item] = faults


@Kernel
def write_faulty_runs(item: int, gather: Gather, survey: Survey, ends: I64, sink: Sink) -> None:
    """With a sink that takes sizes, it corrects those. With one that takes text, it writes over the runs."""
    faults = survey.faults[item]
    if not faults:
        return
    start, stop, number = _cells_of(item, gather)
    for at in range(start, stop, WARP):
        if (faults >> ((at - start) // WARP)) & 1:
            row = survey.row(_row_from(gather, number, at))
            gather.write_run(row, at, gather.entry(row, at), sink, 0 if sink.has_sizes else ends[at])


@Kernel
def copy_tokens(item: int, gather: Gather, survey: Survey, ends: I64, text: U8) -> None:
    """A token in a faulty run may have less room than bytes. Whatever it writes is written over."""
    start, stop, number = _cells_of(item, gather)
    for at in range(start, stop, WARP):
        number = _row_from(gather, number, at)
        out, entry = ends[at], gather.entry(survey.row(number), at)
        size = int32(min(ends[at + 1] - out, size_of(entry)))
        for done in range(0, size, 8):
            word = load_word(gather.table.data, start_of(entry) + done)
            for k in range(8):
                if k < int32(size - done):
                    text[out + done + k] = word >> (8 * k)


@Kernel
def find_stops(item: int, job: FirstStops) -> None:
    """A warp for each row, and an equal share of its cells for each lane."""
    row, lane = item // WARP, item & (WARP - 1)
    if row >= job.search.gather.rows.rows:
        return
    start, stop = job.search.bounds(row)
    share = (stop - start + WARP - 1) // WARP
    own = min(start + lane * share, stop)
    tokens, found = job.search.scan(start, own, min(own + share, stop))
    finder = min(lowest_bit(ballot(found != NO_STOP)), WARP - 1)
    before = warp_sum(tokens if lane < finder else 0, lane)
    if lane == finder:
        job.found[row] = before + found if found > 0 else found
