"""Joins and pads rows on the CPU, a run of tokens at a time."""

import ctypes
from collections.abc import Mapping

import torch

from gputok.backends.interface import Collator
from gputok.backends.layout import Column, Layout, Matrix, column_of, layout_of, new_matrix
from gputok.backends.program import Launcher
from gputok.backends.request import NO_LIMIT, Frame, Joined, Padding, Tokens
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, Ints, device, host_memory
from gputok.structures.tensors import CPU

_CELLS_PER_THREAD = 1 << 17
_BARE = Frame()


class CpuCollator(Collator):
    device = CPU

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def measure(self, tokens: Tokens, frame: Frame) -> tuple[int, int]:
        sizes = (ctypes.c_int64 * 2)()
        measure_rows(layout_of(tokens, frame), ctypes.addressof(sizes))
        return sizes[0], sizes[1]

    def size_of_run(self, tokens: Tokens, frame: Frame) -> int:
        """The first of `measure`'s results, for single texts that lie end to end."""
        if frame.limit != NO_LIMIT:
            return self.measure(tokens, frame)[0]
        size = ctypes.c_int64.from_address(tokens.starts.data_ptr() + 8 * tokens.rows).value
        return size + tokens.rows * (len(frame.slots) - 1 - frame.skip)

    def join(self, tokens: Tokens, frame: Frame, dtype: torch.dtype) -> Joined:
        empty, total = self._launcher.empty, self.measure(tokens, frame)[0]
        columns = {name: empty((total, *values.shape[1:]), dtype) for name, values in tokens.columns.items()}
        joined = Joined(empty(total, dtype), empty(tokens.rows + 1, torch.int64), columns)
        self.join_into(joined, tokens, frame, 0, 0, {}, is_whole=True)
        return joined

    def join_into(
        self,
        joined: Joined,
        tokens: Tokens,
        frame: Frame,
        at: int,
        row: int,
        shifts: Mapping[str, int],
        is_whole: bool = False,
    ) -> None:
        """Writes from the token `at` on, and the rows' offsets from `row` on, unless that is -1.

        `shifts` are added to the columns. Unless `is_whole`, the tokens lie end to end, and more may follow.
        """
        layout, is_one_run = layout_of(tokens, frame), not is_whole and frame == _BARE
        rows = (row >= 0) * tokens.rows + is_whole
        self._launcher.launch(join_rows, 1, layout, is_one_run, joined.ids, at, joined.offsets, row, rows)
        for name, values in tokens.columns.items():
            column = column_of(name, values, shifts.get(name, 0))
            self._launcher.launch(join_column, 1, layout, is_one_run, column, joined.columns[name], at)

    def pad(self, tokens: Tokens, frame: Frame, padding: Padding) -> Matrix:
        matrix = new_matrix(self._launcher.empty, tokens.rows, padding)
        items = -(-tokens.rows * padding.width // _CELLS_PER_THREAD)
        self._launcher.launch(pad_rows, items, layout_of(tokens, frame), matrix, _CELLS_PER_THREAD)
        return matrix

    def pad_column(self, tokens: Tokens, frame: Frame, padding: Padding, name: str) -> torch.Tensor:
        values, width = tokens.columns[name], padding.width
        cells = self._launcher.empty((tokens.rows, width, *values.shape[1:]), padding.dtype)
        rows = _CELLS_PER_THREAD // max(width, 1) + 1
        arguments = layout_of(tokens, frame), column_of(name, values), cells, width, padding.pad_left, rows
        self._launcher.launch(pad_column, -(-tokens.rows // rows), *arguments)
        return cells


@device
def _write_row(
    layout: Layout, row: int, at: int, low: int, high: int, ids: Ints, kinds: Ints, has_kinds: int
) -> int:
    """Writes a row that starts at `at`, as far as it lies in [low, high). Returns its end."""
    for slot in range(layout.slot_count):
        start, count = layout.slot_span(row, slot)
        first, stop = max(at, low), min(at + count, high)
        if layout.slots[2 * slot] < 0:
            for cell in range(first, stop):
                ids[cell] = layout.ids[start - at + cell]
        elif first < stop:
            ids[at] = layout.slots[2 * slot]
        _fill(kinds, first, stop if has_kinds else first, layout.slots[2 * slot + 1])
        at += count
    return at


@device
def _fill(cells: Ints, start: int, stop: int, value: int) -> None:
    for cell in range(start, stop):
        cells[cell] = value


@Kernel
def pad_rows(item: int, layout: Layout, matrix: Matrix, cells: int) -> None:
    """Each item fills `cells` cells."""
    width = matrix.width
    rows = min(((item + 1) * cells - 1) // width + 1, layout.rows) if width else 0
    for row in range(item * cells // max(width, 1), rows):
        low, high = max(item * cells, row * width), min((item + 1) * cells, (row + 1) * width)
        length = layout.row_length(row)
        start = row * width + (width - length if matrix.pad_left else 0)
        gap = row * width + (0 if matrix.pad_left else length)
        gap_low, gap_high = max(low, gap), min(high, gap + width - length)
        _fill(matrix.ids, gap_low, gap_high, matrix.pad_id)
        _fill(matrix.mask, gap_low, gap_high, 0)
        _fill(matrix.kinds, gap_low, gap_high if matrix.has_kinds else gap_low, 0)
        _fill(matrix.mask, max(low, start), min(high, start + length), 1)
        _write_row(layout, row, start, low, high, matrix.ids, matrix.kinds, matrix.has_kinds)


@Kernel
def measure_rows(item: int, layout: Layout, sizes: int) -> None:
    """`sizes` is the address of two words: for the total, and for the longest row."""
    total = longest = 0
    for row in range(layout.rows):
        length = layout.row_length(row)
        total, longest = total + length, max(longest, length)
    host_memory(sizes, 8)[0], host_memory(sizes, 8)[1] = total, longest


@Kernel
def join_rows(
    item: int, layout: Layout, is_one_run: int, ids: Ints, at: int, offsets: I64, first: int, count: int
) -> None:
    """Writes `count` offsets, from `first` on. With `is_one_run` the tokens already lie as they should."""
    if is_one_run:
        for row in range(count):
            offsets[first + row] = at + layout.starts[row]
        for k in range(layout.ends[layout.rows - 1]):
            ids[at + k] = layout.ids[k]
        return
    for row in range(layout.rows):
        if count:
            offsets[first + row] = at
        at = _write_row(layout, row, at, 0, NO_LIMIT, ids, ids, 0)
    if count > layout.rows:
        offsets[first + layout.rows] = at


@device
def _copy_entries(column: Column, start: int, count: int, cells: Ints, at: int) -> None:
    source, target = column.depth * start, column.depth * at
    for k in range(column.depth * count):
        cells[target + k] = column.values[source + k] + column.shift


@device
def _write_entries(layout: Layout, row: int, column: Column, cells: Ints, at: int) -> int:
    """Writes a row's entries of a column from the token `at` on, and returns where they end."""
    for slot in range(layout.slot_count):
        start, count = layout.slot_span(row, slot)
        if layout.slots[2 * slot] < 0:
            _copy_entries(column, start, count, cells, at)
        else:
            _fill(cells, column.depth * at, column.depth * (at + 1), column.filler)
        at += count
    return at


@Kernel
def join_column(item: int, layout: Layout, is_one_run: int, column: Column, cells: Ints, at: int) -> None:
    if is_one_run:
        _copy_entries(column, 0, layout.ends[layout.rows - 1], cells, at)
        return
    for row in range(layout.rows):
        at = _write_entries(layout, row, column, cells, at)


@Kernel
def pad_column(
    item: int, layout: Layout, column: Column, cells: Ints, width: int, pad_left: int, rows: int
) -> None:
    """Each item fills `rows` rows."""
    for row in range(item * rows, min((item + 1) * rows, layout.rows)):
        start = row * width + (width - layout.row_length(row) if pad_left else 0)
        end = _write_entries(layout, row, column, cells, start)
        _fill(cells, column.depth * row * width, column.depth * start, column.filler)
        _fill(cells, column.depth * end, column.depth * (row + 1) * width, column.filler)
