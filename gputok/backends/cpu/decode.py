"""Decodes on the CPU. A thread copies its rows' tokens in one pass, and goes back only over a faulty row."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.decoding import Build, DecodeDriver, Gathered, ItemJob, Tables, text_of
from gputok.backends.program import Launcher, Program
from gputok.backends.trace import run_stages, stages_of
from gputok.inputs import id_lists
from gputok.inputs.containers import byte_rows
from gputok.inputs.text import Text
from gputok.runtime import threads
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import EACH_BYTE, I64, U8, device, load_word, low_bits, outlined, store_word
from gputok.spec import Step
from gputok.stages import utf8
from gputok.stages.decoding.gather import (
    ODD_SIZE,
    PARTIAL,
    SHORT,
    UNKNOWN,
    Gather,
    IdRow,
    IdRows,
    Sink,
    TokenTable,
    size_of,
    start_of,
)
from gputok.stages.decoding.stops import FirstStops
from gputok.structures.tensors import CPU

_SMALLEST_PART = 1 << 16  # Tokens. Fewer take less time than waking a thread and joining the parts.
_BYTES_PER_CELL = 6  # A first guess. Pages that are not touched cost nothing.
_SHORT_ROW = 4096  # Tokens.
_UNKNOWN_CELL, _FAULTY_ROW, _REPORT = range(3)  # The words of a part's report, before its offsets.


class CpuDecodeDriver(DecodeDriver):
    device = CPU

    def __init__(self, launcher: Launcher | None = None) -> None:
        self._launcher = launcher or Launcher()

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self._launcher.empty(count, dtype)

    def tables(self, value: Tables) -> Tables:
        return value

    def read(self, values: torch.Tensor) -> list[int]:
        return values.tolist()

    def for_each(self, items: int, job: ItemJob, work: int) -> None:
        if items:
            share = -(-items // (work // _SMALLEST_PART + 1))
            self._launcher.launch(run_items, -(-items // share), job, items, share)

    def normalize(self, steps: tuple[Step, ...], text: Text) -> tuple[Text, torch.Tensor]:
        stream = run_stages(stages_of(steps), byte_rows(text.data, text.offsets))
        return text_of(stream, stream.length())

    def find_stops(self, job: FirstStops) -> None:
        rows = job.search.gather.rows
        self.for_each(rows.rows, job, rows.cells)

    def gather(self, gather: Gather, with_ends: bool) -> Gathered:
        rows = gather.rows
        sizes = torch.zeros(rows.cells + 1, dtype=torch.int64, device=CPU) if with_ends else None
        if rows.cells < 2 * _SMALLEST_PART or threads.count() == 1:
            data, report = self._gather_part(gather, 0, rows.rows, rows.cells, sizes)
        else:
            data, report = self._gather_parts(gather, sizes)
        unknown, faulty = report[:_REPORT].tolist()
        return Gathered(
            torch.from_numpy(data),
            torch.from_numpy(report[_REPORT:]),
            None if sizes is None else sizes.cumsum_(0),
            None if unknown < 0 else unknown,
            None if faulty < 0 else faulty,
        )

    def _gather_parts(self, gather: Gather, sizes: torch.Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        rows, offsets = gather.rows, gather.rows.offsets.numpy()
        count = min(threads.count(), rows.cells // _SMALLEST_PART)
        even = np.searchsorted(offsets, np.arange(count) * rows.cells // count)
        bounds = list(pairwise(np.unique([*even, rows.rows]).tolist()))
        parts: dict[int, tuple[np.ndarray, np.ndarray]] = {}

        def gather_part(k: int) -> None:
            first, stop = bounds[k]
            parts[k] = self._gather_part(gather, first, stop, int(offsets[stop] - offsets[first]), sizes)

        threads.for_each(len(bounds), gather_part)
        starts = np.cumsum([0, *(len(parts[k][0]) for k in range(len(bounds)))])
        data, report = np.empty(starts[-1], np.uint8), np.full(_REPORT + rows.rows + 1, -1)

        def place_part(k: int) -> None:
            data[starts[k] : starts[k + 1]] = parts[k][0]

        threads.for_each(len(bounds), place_part)
        for k, (first, stop) in reversed(list(enumerate(bounds))):
            own = parts[k][1]
            report[_REPORT + first : _REPORT + stop + 1] = own[_REPORT:] + starts[k]
            np.copyto(report[:_REPORT], own[:_REPORT], where=own[:_REPORT] >= 0)
        return data, report

    def _gather_part(
        self, gather: Gather, first: int, stop: int, cells: int, sizes: torch.Tensor | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Some rows' text, and their report. If the text outgrows the guess, it is gathered again."""
        report, size = np.empty(_REPORT + stop - first + 1, np.int64), _BYTES_PER_CELL * cells + 64
        words = torch.from_numpy(report)
        while True:
            text = np.empty(size + 2 * SHORT, np.uint8)
            sink = Sink(torch.from_numpy(text), size, words if sizes is None else sizes, sizes is not None)
            self._launcher.launch(gather_rows, 1, gather, first, stop, sink, words)
            needed = int(report[-1])
            if needed <= size:
                return text[:needed], report
            size = 3 * needed  # What was not written was not checked, and U+FFFD has three bytes.

    def short_row_decoder(self, table: TokenTable, skipped: int) -> Callable[[np.ndarray], str | None]:
        return _ShortRows(self._launcher, table, skipped).decode

    @staticmethod
    def builds(
        gather: Gather, stops: FirstStops, jobs: list[ItemJob], normalizers: list[tuple[Step, ...]]
    ) -> Iterator[Build]:
        words = gather.rows.offsets
        yield gather_rows, (gather, 0, 0, Sink(gather.table.data, 0, words, 0), words)
        yield id_lists.build()
        yield from ((run_items, (job, 0, 0)) for job in (stops, *jobs))


class _BoundRow(NamedTuple):
    """`gather_rows` for one row, bound to its buffers."""

    program: Program  # It keeps the tensors alive.
    run: Callable[[], None]
    ids: np.ndarray
    offsets: memoryview
    report: memoryview
    text: memoryview


class _ShortRows:
    """Decodes one short row in less time than making tensors for it would take."""

    def __init__(self, launcher: Launcher, table: TokenTable, skipped: int) -> None:
        self._launcher, self._table, self._skipped = launcher, table, skipped
        self._idle: list[_BoundRow] = []

    def decode(self, ids: np.ndarray) -> str | None:
        if len(ids) > _SHORT_ROW:
            return None
        try:
            row = self._idle.pop()
        except IndexError:
            row = self._bind()
        row.ids[: len(ids)], row.offsets[1] = ids, len(ids)
        row.run()
        unknown, faulty, _, size = row.report
        is_plain = unknown < 0 and faulty < 0 and size <= _BYTES_PER_CELL * _SHORT_ROW
        text = str(row.text[:size], "utf-8") if is_plain else None
        self._idle.append(row)
        return text

    def _bind(self) -> _BoundRow:
        limit = _BYTES_PER_CELL * _SHORT_ROW
        buffers: list[np.ndarray] = [np.zeros(count, np.int64) for count in (_SHORT_ROW, 2, _REPORT + 2)]
        buffers.append(np.zeros(limit + 2 * SHORT, np.uint8))
        ids, offsets, report, text = map(torch.from_numpy, buffers)
        gather = Gather(self._table, IdRows(ids, offsets, text, False, 1, _SHORT_ROW), self._skipped)
        program = Program(self._launcher)
        program.add(gather_rows, gather, 0, 1, Sink(text, limit, report, False), report)
        return _BoundRow(program, program.link(), buffers[0], *(part.data for part in buffers[1:]))


@Kernel
def run_items(part: int, job: ItemJob, items: int, share: int) -> None:
    for item in range(part * share, min((part + 1) * share, items)):
        job.run(item)


@Kernel
def gather_rows(item: int, gather: Gather, first: int, stop: int, sink: Sink, report: I64) -> None:
    """The sink's buffer has twice SHORT bytes beyond its limit."""
    report[_UNKNOWN_CELL], report[_FAULTY_ROW], report[_REPORT], out = -1, -1, 0, 0
    for number in range(first, stop):
        start, end = gather.rows.offsets[number], gather.rows.offsets[number + 1]
        while end > start and not gather.can_be_last(end - 1):
            end -= 1
        at = start
        while at < end and not gather.can_be_first(at):
            at += 1
        row = IdRow(at, end - 1)
        after, is_valid = _copy_row(gather, row, sink, out, report)
        if not is_valid:
            after = _repair_row(gather, row, sink, out)
            report[_FAULTY_ROW] = number if report[_FAULTY_ROW] < 0 else report[_FAULTY_ROW]
        out = report[_REPORT + number - first + 1] = after


@device
def _copy_row(gather: Gather, row: IdRow, sink: Sink, out: int, report: I64) -> tuple[int, bool]:
    """Copies each token's bytes. Returns their end, and whether they need no repair."""
    at, checked, flags, is_valid = row.first, out, 0, True
    while at <= row.last:
        entry = gather.entry(row, at)
        if not entry & gather.skipped:
            if entry & UNKNOWN and report[_UNKNOWN_CELL] < 0:
                report[_UNKNOWN_CELL] = at
            if size_of(entry) == 0 and flags & ~entry & PARTIAL:
                # It ends a run, though the bytes on its two sides may make a character.
                is_valid &= out > sink.limit or _is_utf8(sink.text, checked, out)
                checked, flags = out, 0
            _copy_token(gather, entry, sink, out)
            sink.set_size(at, size_of(entry))
            out, flags = out + size_of(entry), flags | entry
        # Each of the usual tokens has SHORT bytes at most.
        stop = min(row.last, at + 1 + (sink.limit - out) // SHORT)
        at, out, more = _copy_usual(gather, at + 1, stop, sink, out)
        flags |= more
    if flags & PARTIAL and out <= sink.limit:
        is_valid &= _is_utf8(sink.text, checked, out)
    return out, is_valid


@outlined
def _copy_usual(gather: Gather, at: int, stop: int, sink: Sink, out: int) -> tuple[int, int, int]:
    """Copies inner tokens for as long as they are short. Returns the new `at` and `out`, and their flags."""
    data, unusual, flags = gather.table.data, gather.skipped | ODD_SIZE, 0
    while at < stop:
        entry = gather.inner_entry(at)
        if entry & unusual:
            break
        low, high = load_word(data, start_of(entry)), load_word(data, start_of(entry) + 8)
        store_word(sink.text, out, low)
        store_word(sink.text, out + 8, high)
        sink.set_size(at, size_of(entry))
        at, out, flags = at + 1, out + size_of(entry), flags | entry
    return at, out, flags


@outlined
def _repair_row(gather: Gather, row: IdRow, sink: Sink, out: int) -> int:
    at = row.first
    while at <= row.last:
        entry = gather.entry(row, at)
        if entry & gather.skipped:
            at += 1
        elif entry & PARTIAL:
            at, out = gather.write_run(row, at, entry, sink, out)
        else:
            _copy_token(gather, entry, sink, out)
            at, out = at + 1, out + size_of(entry)
    return out


@device
def _copy_token(gather: Gather, entry: int, sink: Sink, out: int) -> None:
    for k in range(0, size_of(entry) if out + size_of(entry) <= sink.limit else 0, 8):
        store_word(sink.text, out + k, load_word(gather.table.data, start_of(entry) + k))


@outlined
def _is_utf8(text: U8, start: int, stop: int) -> bool:
    """It reads up to two words beyond `stop`."""
    before = faults = 0
    for at in range(start, stop + 1, 8):
        word = load_word(text, at) & low_bits(8 * (stop - at))
        if (before | word) & ~(0x7F * EACH_BYTE):
            faults |= utf8.faults_in_word(before, word)
        before = word
    return faults == 0
