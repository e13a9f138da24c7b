"""Joins and pads rows on the CPU, a run of tokens at a time."""

import ctypes

import torch

from gputok.backends.cpu.program import Launcher
from gputok.backends.interface import Collator
from gputok.backends.layout import Layout, Matrix, layout_of, new_matrix
from gputok.backends.request import Frame, Joined, Padding, Tokens
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, Ints, device
from gputok.structures.tensors import CPU

_CELLS_PER_THREAD = 1 << 17


class CpuCollator(Collator):
    device = CPU

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def measure(self, tokens: Tokens, frame: Frame) -> tuple[int, int]:
        return _offsets_of(layout_of(tokens, frame))[1:]

    def join(self, tokens: Tokens, frame: Frame, dtype: torch.dtype) -> Joined:
        layout = layout_of(tokens, frame)
        offsets, total, _ = _offsets_of(layout)
        ids = self._launcher.empty(total, dtype)
        self._launcher.launch(join_rows, 1, layout, offsets, ids)
        return Joined(ids, offsets[: tokens.rows + 1], tokens.locations)

    def pad(self, tokens: Tokens, frame: Frame, padding: Padding) -> Matrix:
        matrix = new_matrix(self._launcher.empty, tokens.rows, padding)
        items = -(-tokens.rows * padding.width // _CELLS_PER_THREAD)
        self._launcher.launch(pad_rows, items, layout_of(tokens, frame), matrix, _CELLS_PER_THREAD)
        return matrix


def _offsets_of(layout: Layout) -> tuple[torch.Tensor, int, int]:
    """Each row's offset when they are joined, the total, and the longest."""
    offsets = torch.empty(layout.rows + 2, dtype=torch.int64, device=CPU)
    find_offsets(layout, offsets)
    total, longest = (ctypes.c_int64 * 2).from_address(offsets.data_ptr() + 8 * layout.rows)
    return offsets, total, longest


@device
def _write_row(
    layout: Layout, row: int, at: int, low: int, high: int, ids: Ints, kinds: Ints, has_kinds: int
) -> None:
    """Writes a row that starts at `at`, as far as it lies in [low, high)."""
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
def find_offsets(item: int, layout: Layout, offsets: I64) -> None:
    """Each row's offset, then the total, then the longest row."""
    total = longest = 0
    for row in range(layout.rows):
        length = layout.row_length(row)
        offsets[row], total, longest = total, total + length, max(longest, length)
    offsets[layout.rows], offsets[layout.rows + 1] = total, longest


@Kernel
def join_rows(item: int, layout: Layout, offsets: I64, ids: Ints) -> None:
    for row in range(layout.rows):
        _write_row(layout, row, offsets[row], 0, offsets[layout.rows], ids, ids, 0)
