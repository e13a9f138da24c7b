"""Joins and pads rows on CUDA. Neighbouring threads fill neighbouring cells."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

import torch

from gputok.backends.cuda.gpu import Gpu, Launch, launch_over
from gputok.backends.cuda.sums import GROUP, Sums
from gputok.backends.cuda.tiles import THREADS, advanced_row, share_of_tokens, threads_for_tokens
from gputok.backends.interface import Collator
from gputok.backends.layout import Column, Layout, Matrix, column_of, layout_of, new_matrix
from gputok.backends.request import NO_LIMIT, Frame, Joined, Padding, Tokens
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, Ints, atomic_add, device
from gputok.runtime.warp import WARP, atomic_max, wide_shuffle
from gputok.stages.stream import STATUS

_BARE, _PADDING = Frame(), -1
_TOTAL, _LONGEST, _GROUPS = range(3)  # The words that `measure_rows` adds to.
# What the kernel that pads reports of the run before it: nothing, its status, or 1 if it went well.
_NOTHING, _STATUS, _SUCCESS = range(3)


class Report(NamedTuple):
    word: I64
    kind: int
    state: I64  # The run's.


class CudaCollator(Collator):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.device = gpu, gpu.device

    def measure(self, tokens: Tokens, frame: Frame) -> tuple[int, int]:
        offsets = self._gpu.empty(tokens.rows + 1, torch.int64)
        return self._measure(layout_of(tokens, frame), offsets)[1:]

    def join(self, tokens: Tokens, frame: Frame, dtype: torch.dtype) -> Joined:
        joined = self.join_part(tokens, frame, dtype, self._gpu.empty(tokens.rows + 1, torch.int64), 0, {})
        shared = {name: part.clone() for name, part in joined.columns.items() if part is tokens.columns[name]}
        return joined._replace(columns={**joined.columns, **shared}) if shared else joined

    def join_part(
        self,
        tokens: Tokens,
        frame: Frame,
        dtype: torch.dtype,
        batch_offsets: torch.Tensor,
        base: int,
        shifts: Mapping[str, int],
    ) -> Joined:
        """Some rows that follow `base` tokens. It fills in where each ends, in `batch_offsets`.

        `shifts` are added to the columns. One that needs no change is not copied.
        """
        gpu, rows, layout = self._gpu, tokens.rows, layout_of(tokens, frame)
        offsets = gpu.empty(rows + 1, torch.int64) if base else batch_offsets
        is_even = tokens.longest is not None and frame.limit == NO_LIMIT
        if is_even:  # All rows grow alike, so nothing need be read back.
            sums, total = Sums(offsets, offsets), len(tokens.ids) + rows * (len(frame.slots) - 1 - frame.skip)
        else:
            sums, total, _ = self._measure(layout, offsets)
        gpu.run(place_rows, max(rows, 1), _without_ids(layout), is_even, sums, offsets, batch_offsets, base)
        if is_even and frame == _BARE and not shifts:
            columns = {name: values.to(dtype) for name, values in tokens.columns.items()}
            return Joined(tokens.ids.to(dtype, copy=True), offsets, columns)
        ids, columns, threads = gpu.empty(total, dtype), {}, threads_for_tokens(total)
        gpu.run(join_rows, threads, layout, offsets, ids)
        for name, values in tokens.columns.items():
            columns[name] = cells = gpu.empty((total, *values.shape[1:]), dtype)
            gpu.run(
                join_column,
                threads,
                _without_ids(layout),
                offsets,
                column_of(name, values, shifts.get(name, 0)),
                cells,
            )
        return Joined(ids, offsets, columns)

    def pad(self, tokens: Tokens, frame: Frame, padding: Padding) -> Matrix:
        matrix = new_matrix(self._gpu.empty, tokens.rows, padding)
        report = Report(tokens.starts, _NOTHING, tokens.starts)
        self._gpu.run(pad_rows, tokens.rows * padding.width, matrix, report, layout_of(tokens, frame))
        return matrix

    def pad_column(self, tokens: Tokens, frame: Frame, padding: Padding, name: str) -> torch.Tensor:
        values, width = tokens.columns[name], padding.width
        cells = self._gpu.empty((tokens.rows, width, *values.shape[1:]), padding.dtype)
        arguments = (
            _without_ids(layout_of(tokens, frame)),
            column_of(name, values),
            cells,
            width,
            padding.pad_left,
        )
        self._gpu.run(pad_column, tokens.rows * width, *arguments)
        return cells

    def _measure(self, layout: Layout, offsets: torch.Tensor) -> tuple[Sums, int, int]:
        """The sums for `place_rows`, the tokens in all rows, and those in the longest."""
        blocks = layout.rows // THREADS + 1
        words = self._gpu.empty(_GROUPS + blocks // GROUP + 1, torch.int64).zero_()
        sums = Sums(self._gpu.empty(blocks, torch.int64), words[_GROUPS:])
        self._gpu.run(measure_rows, layout.rows, _without_ids(layout), sums, offsets, words)
        total, longest = self._gpu.read(words[:_GROUPS])
        return sums, total, longest


def _without_ids(layout: Layout) -> Layout:
    """For a kernel that reads none, so that it needs no build for each type of id."""
    return Layout(layout.slots, *layout[1:])


def collating_launches() -> Iterator[Launch]:
    """One of each build, with arguments that have the right types and no memory."""
    narrow, wide = (torch.empty(1, dtype=dtype, device="meta") for dtype in (torch.int32, torch.int64))
    for given, result in product((narrow, wide), repeat=2):
        layout, column = Layout(given, wide, wide, narrow, 0, 0, 0, 0, 0), Column(given, 0, 0, 0)
        yield launch_over(0, measure_rows, _without_ids(layout), Sums(wide, wide), wide, wide)
        yield launch_over(0, place_rows, _without_ids(layout), 0, Sums(wide, wide), wide, wide, 0)
        yield launch_over(0, join_rows, layout, wide, result)
        yield launch_over(
            0, pad_rows, Matrix(result, result, result, 0, 0, 0, 0), Report(wide, 0, wide), layout
        )
        yield launch_over(0, join_column, _without_ids(layout), wide, column, result)
        yield launch_over(0, pad_column, _without_ids(layout), column, result, 0, 0)


def report_of(state: torch.Tensor, word: torch.Tensor, as_success: bool) -> Report:
    return Report(word, _SUCCESS if as_success else _STATUS, state)


def padding_launch(tokens: Tokens, frame: Frame, matrix: Matrix, report: Report) -> Launch:
    """The last launch of a run that the host does not wait for."""
    return launch_over(max(tokens.rows * matrix.width, 1), pad_rows, matrix, report, layout_of(tokens, frame))


@Kernel
def measure_rows(item: int, layout: Layout, sums: Sums, offsets: I64, words: I64) -> None:
    """Leaves in `offsets` where each row ends within its block's rows."""
    lane = item & (WARP - 1)
    through = longest = layout.row_length(item) if item < layout.rows else 0
    for step in range(5):
        below = wide_shuffle(through, lane - (1 << step))
        through += below if lane >= (1 << step) else 0
        longest = max(longest, wide_shuffle(longest, lane ^ (1 << step)))
    if lane == WARP - 1:
        atomic_add(words, _TOTAL, through)
        atomic_max(words, _LONGEST, longest)
    through += sums.add(item, through)
    if item < layout.rows:
        offsets[item + 1] = through


@Kernel
def place_rows(
    item: int, layout: Layout, is_even: int, sums: Sums, offsets: I64, batch_offsets: I64, base: int
) -> None:
    """Unless every row grows by the same number of tokens, it follows `measure_rows`."""
    before = 0 if is_even else sums.before_block(item)
    if item == 0:
        offsets[0] = 0
    if item < layout.rows:
        growth = layout.slot_count - 1 - layout.skip
        end = layout.ends[item] + (item + 1) * growth if is_even else before + offsets[item + 1]
        offsets[item + 1], batch_offsets[item + 1] = end, base + end


@device
def _slot_at(layout: Layout, row: int, place: int) -> tuple[int, int]:
    """For a row's token, which must exist: its slot of the template, and its index if it is the text's."""
    slot = 0
    start, count = layout.slot_span(row, 0)
    while place >= count:
        slot, place = slot + 1, place - count
        start, count = layout.slot_span(row, slot)
    return slot, start + place


@device
def _token_at(layout: Layout, row: int, place: int) -> tuple[int, int]:
    """Its id and its kind."""
    slot, index = _slot_at(layout, row, place)
    token = layout.slots[2 * slot]
    return layout.ids[index] if token < 0 else token, layout.slots[2 * slot + 1]


@device
def _write_entry(layout: Layout, row: int, place: int, column: Column, cells: Ints, cell: int) -> None:
    """A `place` of _PADDING, or one of the template's own tokens, gets the filler."""
    slot, index = _slot_at(layout, row, place) if place != _PADDING else (0, 0)
    is_text = place != _PADDING and layout.slots[2 * slot] < 0
    for k in range(2):
        if k < column.depth:
            value = column.values[column.depth * index + k] + column.shift if is_text else column.filler
            cells[column.depth * cell + k] = value


@device
def _place_of(layout: Layout, cell: int, width: int, pad_left: int) -> tuple[int, int]:
    """The row of a matrix's cell, and which of the row's tokens is there, or _PADDING."""
    row = (cell & 0xFFFFFFFF) // (width & 0xFFFFFFFF)  # Both fit in 32 bits, which divide faster.
    length = layout.row_length(row)
    place = cell - row * width - (width - length if pad_left else 0)
    return row, place if 0 <= place < length else _PADDING


@Kernel
def pad_rows(item: int, matrix: Matrix, report: Report, layout: Layout) -> None:
    """After a run that failed, every row is all padding."""
    status = 0 if report.kind == _NOTHING else report.state[STATUS]
    if item == 0 and report.kind != _NOTHING:
        report.word[0] = status if report.kind == _STATUS else int(status == 0)
    if item >= layout.rows * matrix.width:
        return
    row, place = (0, _PADDING) if status else _place_of(layout, item, matrix.width, matrix.pad_left)
    token, kind = _token_at(layout, row, place) if place != _PADDING else (matrix.pad_id, 0)
    matrix.ids[item], matrix.mask[item] = token, place != _PADDING
    if matrix.has_kinds:
        matrix.kinds[item] = kind


@Kernel
def pad_column(item: int, layout: Layout, column: Column, cells: Ints, width: int, pad_left: int) -> None:
    if item < layout.rows * width:
        row, place = _place_of(layout, item, width, pad_left)
        _write_entry(layout, row, place, column, cells, item)


@Kernel
def join_rows(item: int, layout: Layout, offsets: I64, ids: Ints) -> None:
    first, stop, row = share_of_tokens(item, offsets, layout.rows)
    for cell in range(first, stop, WARP):
        row = advanced_row(offsets, layout.rows, row, cell)
        ids[cell] = _token_at(layout, row, cell - offsets[row])[0]


@Kernel
def join_column(item: int, layout: Layout, offsets: I64, column: Column, cells: Ints) -> None:
    first, stop, row = share_of_tokens(item, offsets, layout.rows)
    for cell in range(first, stop, WARP):
        row = advanced_row(offsets, layout.rows, row, cell)
        _write_entry(layout, row, cell - offsets[row], column, cells, cell)
