"""Lays rows of tokens out in their template: end to end, or padded into a matrix.

template  [CLS] A [SEP] B [SEP]      A = 7 8 9, B = 5, limit 2, width 8
ids       101 7 8 102 5 102 0 0
mask      1   1 1 1   1 1   0 0
kinds     0   0 0 0   1 1   0 0
"""

import ctypes
import functools
from typing import NamedTuple

import torch

from gputok.engine.request import NO_LIMIT, Tokens
from gputok.errors import InvalidValueError
from gputok.limits import MAX_PADDED_CELLS
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, Ints, device
from gputok.runtime.schedule import CPU, Schedule
from gputok.spec import FIRST_TEXT, Slot
from gputok.stages.stream import STATUS

_CELLS_PER_GPU_THREAD = 8
_CELLS_PER_CPU_THREAD = 1 << 17


class Frame(NamedTuple):
    """A template, and how much of each text goes into it."""

    slots: tuple[Slot, ...] = (Slot(FIRST_TEXT),)
    limit: int = NO_LIMIT
    keep_end: bool = False
    skip: int = 0  # Tokens to leave out at the start.


class Layout(NamedTuple):
    ids: Ints
    starts: I64
    ends: I64
    slots: I32  # [slot, 2]: a token's id, FIRST_TEXT or SECOND_TEXT; and its kind.
    slot_count: int
    rows: int  # The second text of row k is at `rows + k`.
    limit: int
    keep_end: int
    skip: int

    @device
    def slot_span(self, row: int, slot: int) -> tuple[int, int]:
        """Where in `ids` a slot's tokens start, and how many there are."""
        if self.slots[2 * slot] >= 0:
            return 0, 1
        text = row if self.slots[2 * slot] == FIRST_TEXT else self.rows + row
        start, end = self.starts[text] + self.skip, self.ends[text]
        count = min(end - start, self.limit)
        return end - count if self.keep_end else start, count

    @device
    def row_length(self, row: int) -> int:
        length = 0
        for slot in range(self.slot_count):
            length += self.slot_span(row, slot)[1]
        return length

    @device
    def write(self, row: int, at: int, low: int, high: int, ids: Ints, kinds: Ints, has_kinds: int) -> None:
        """Writes a row that starts at `at`, as far as it lies in [low, high)."""
        for slot in range(self.slot_count):
            start, count = self.slot_span(row, slot)
            first, stop = max(at, low), min(at + count, high)
            if self.slots[2 * slot] < 0:
                for cell in range(first, stop):
                    ids[cell] = self.ids[start - at + cell]
            elif first < stop:
                ids[at] = self.slots[2 * slot]
            _fill(kinds, first, stop if has_kinds else first, self.slots[2 * slot + 1])
            at += count


@device
def _fill(cells: Ints, start: int, stop: int, value: int) -> None:
    for cell in range(start, stop):
        cells[cell] = value


class Matrix(NamedTuple):
    ids: Ints
    mask: Ints
    kinds: Ints
    has_kinds: int
    width: int
    pad_id: int
    pad_left: int


@Kernel
def pad_rows(item: int, layout: Layout, matrix: Matrix, cells: int, state: I64, status: I64) -> None:
    """Each item fills `cells` cells. After a failure every row is all padding."""
    width, failed = matrix.width, state[STATUS]
    if item == 0:
        status[0] = failed
    rows = min(((item + 1) * cells - 1) // width + 1, layout.rows) if width else 0
    for row in range(item * cells // max(width, 1), rows):
        low, high = max(item * cells, row * width), min((item + 1) * cells, (row + 1) * width)
        length = 0 if failed else layout.row_length(row)
        start = row * width + (width - length if matrix.pad_left else 0)
        gap = row * width + (0 if matrix.pad_left else length)
        gap_low, gap_high = max(low, gap), min(high, gap + width - length)
        _fill(matrix.ids, gap_low, gap_high, matrix.pad_id)
        _fill(matrix.mask, gap_low, gap_high, 0)
        _fill(matrix.kinds, gap_low, gap_high if matrix.has_kinds else gap_low, 0)
        _fill(matrix.mask, max(low, start), min(high, start + length), 1)
        if not failed:
            layout.write(row, start, low, high, matrix.ids, matrix.kinds, matrix.has_kinds)


@Kernel
def measure(item: int, layout: Layout, offsets: I64) -> None:
    """On the CPU: each row's offset, then the total, then the longest row."""
    total = longest = 0
    for row in range(layout.rows):
        length = layout.row_length(row)
        offsets[row], total, longest = total, total + length, max(longest, length)
    offsets[layout.rows], offsets[layout.rows + 1] = total, longest


@Kernel
def join_rows(item: int, layout: Layout, offsets: I64, cells: int, ids: Ints) -> None:
    low, high = item * cells, min((item + 1) * cells, offsets[layout.rows])
    row, last = 0, layout.rows - 1
    while row < last:
        middle = row + last + 1 >> 1
        row, last = (middle, last) if offsets[middle] <= low else (row, middle - 1)
    while row < layout.rows and offsets[row] < high:
        layout.write(row, offsets[row], low, high, ids, ids, 0)
        row += 1


@functools.cache  # Never freed: a CUDA graph may hold the address.
def _constant(values: tuple[Slot, ...] | None, device: torch.device) -> torch.Tensor:
    """A template's slots, or a state that says all is well."""
    if values is None:
        return torch.zeros(1, dtype=torch.int64, device=device)
    return torch.tensor(values or [0], dtype=torch.int32, device=device).ravel()


def layout_of(tokens: Tokens, frame: Frame, rows: int, schedule: Schedule) -> Layout:
    slots = _constant(frame.slots, schedule.device)
    return Layout(tokens.ids, tokens.starts, tokens.ends, slots, len(frame.slots), rows, *frame[1:])


def row_offsets(layout: Layout, frame: Frame, schedule: Schedule) -> tuple[torch.Tensor, int, int]:
    """Each row's offset when they are joined, the total, and the longest."""
    rows = layout.rows
    if not schedule.tile:
        offsets = torch.empty(rows + 2, dtype=torch.int64, device=CPU)
        measure(layout, offsets)
        total, longest = (ctypes.c_int64 * 2).from_address(offsets.data_ptr() + 8 * rows)
        return offsets, total, longest
    lengths = torch.zeros(rows + 1, dtype=torch.int64, device=schedule.device)
    for slot in frame.slots:
        part = slice(0, rows) if slot.id == FIRST_TEXT else slice(rows, 2 * rows)
        lengths[1:] += (
            1
            if slot.id >= 0
            else (layout.ends[part] - layout.starts[part] - frame.skip).clamp(max=frame.limit)
        )
    offsets = lengths.cumsum(0)
    total, longest = schedule.read(torch.stack([offsets[-1], lengths.max()]))
    return offsets, total, longest


def join(
    tokens: Tokens, frame: Frame, dtype: torch.dtype, schedule: Schedule
) -> tuple[torch.Tensor, torch.Tensor]:
    """New flat ids, and `rows + 1` offsets into them."""
    rows = tokens.rows
    end_to_end = schedule.tile and tokens.longest is not None
    if end_to_end and frame == Frame():
        return tokens.ids.to(dtype, copy=True), tokens.starts[: rows + 1].clone()
    layout = layout_of(tokens, frame, rows, schedule)
    if end_to_end and frame.limit == NO_LIMIT:  # All rows grow alike, so nothing need be read back.
        growth = len(frame.slots) - 1 - frame.skip
        offsets = tokens.starts.add(torch.arange(rows + 1, device=schedule.device), alpha=growth)
        total = len(tokens.ids) + rows * growth
    else:
        offsets, total, _ = row_offsets(layout, frame, schedule)
    ids, cells = (schedule.empty((total,), dtype), _CELLS_PER_GPU_THREAD if schedule.tile else total + 1)
    schedule.launch(join_rows, -(-total // cells), layout, offsets, cells, ids)
    return ids, offsets[: rows + 1]


def pad(
    layout: Layout,
    width: int,
    pad_id: int,
    pad_left: bool,
    dtype: torch.dtype,
    has_kinds: bool,
    schedule: Schedule,
    state: torch.Tensor | None = None,
    status: torch.Tensor | None = None,
) -> Matrix:
    """No row may be longer than `width`. A failure in `state` is copied to `status`."""
    shape, total = (layout.rows, width), layout.rows * width
    if total > MAX_PADDED_CELLS:
        raise InvalidValueError(
            f"Padding {shape[0]:,} rows to {width:,} tokens would make over {MAX_PADDED_CELLS:,} "
            "cells. Set max_length, or use encode_batch, which does not pad."
        )
    ids, mask = schedule.empty(shape, dtype), schedule.empty(shape, dtype)
    kinds = schedule.empty(shape, dtype) if has_kinds else ids
    matrix = Matrix(ids, mask, kinds, has_kinds, width, pad_id, pad_left)
    if state is None:
        state = status = _constant(None, schedule.device)
    cells = _CELLS_PER_GPU_THREAD if schedule.tile else _CELLS_PER_CPU_THREAD
    schedule.launch(pad_rows, max(-(-total // cells), 1), layout, matrix, cells, state, status)
    return matrix
