"""Joins and pads rows on CUDA. Neighbouring threads fill neighbouring cells."""

import torch

from gputok.backends.cuda.gpu import Gpu, Launch, launch_over
from gputok.backends.interface import Collator
from gputok.backends.layout import Layout, Matrix, layout_of, new_matrix, row_holding
from gputok.backends.request import NO_LIMIT, Frame, Joined, Padding, Tokens
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, Ints, device
from gputok.runtime.warp import WARP
from gputok.spec import FIRST_TEXT
from gputok.stages.stream import STATUS

_CELLS_PER_THREAD = 8  # When joining: a warp searches for its rows once for all of these.


class CudaCollator(Collator):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.device = gpu, gpu.device

    def measure(self, tokens: Tokens, frame: Frame) -> tuple[int, int]:
        return self._offsets_of(tokens, frame)[1:]

    def join(self, tokens: Tokens, frame: Frame, dtype: torch.dtype) -> Joined:
        rows = tokens.rows
        if tokens.longest is not None and frame == Frame():
            return Joined(
                tokens.ids.to(dtype, copy=True), tokens.starts[: rows + 1].clone(), tokens.locations
            )
        if tokens.longest is not None and frame.limit == NO_LIMIT:
            growth = len(frame.slots) - 1 - frame.skip  # All rows grow alike, so nothing need be read back.
            offsets = tokens.starts[: rows + 1].add(torch.arange(rows + 1, device=self.device), alpha=growth)
            total = len(tokens.ids) + rows * growth
        else:
            offsets, total, _ = self._offsets_of(tokens, frame)
        ids, threads = self._gpu.empty(total, dtype), -(-total // (WARP * _CELLS_PER_THREAD)) * WARP
        self._gpu.launch(launch_over(threads, join_rows, layout_of(tokens, frame), offsets, ids))
        return Joined(ids, offsets, tokens.locations)

    def pad(self, tokens: Tokens, frame: Frame, padding: Padding) -> Matrix:
        matrix = new_matrix(self._gpu.empty, tokens.rows, padding)
        self._gpu.launch(launch_over(tokens.rows * padding.width, pad_rows, layout_of(tokens, frame), matrix))
        return matrix

    def _offsets_of(self, tokens: Tokens, frame: Frame) -> tuple[torch.Tensor, int, int]:
        """Each row's offset when they are joined, the total, and the longest."""
        rows = tokens.rows
        lengths = torch.zeros(rows + 1, dtype=torch.int64, device=self.device)
        lengths[1:] = sum(slot.id >= 0 for slot in frame.slots)
        for text in (slot.id for slot in frame.slots if slot.id < 0):
            part = slice(0, rows) if text == FIRST_TEXT else slice(rows, 2 * rows)
            lengths[1:] += (tokens.ends[part] - tokens.starts[part] - frame.skip).clamp(max=frame.limit)
        offsets = lengths.cumsum(0)
        total, longest = self._gpu.read(torch.stack([offsets[-1], lengths.max()]))
        return offsets, total, longest


def checked_padding(tokens: Tokens, frame: Frame, matrix: Matrix, state: I64, status: I64) -> Launch:
    """The last launch of a run that the host does not wait for."""
    return launch_over(
        max(tokens.rows * matrix.width, 1), pad_unless_failed, layout_of(tokens, frame), matrix, state, status
    )


@device
def _token_at(layout: Layout, row: int, column: int) -> tuple[int, int]:
    """The id and the kind of a row's token, which must exist."""
    slot = 0
    start, count = layout.slot_span(row, 0)
    while column >= count:
        slot, column = slot + 1, column - count
        start, count = layout.slot_span(row, slot)
    token = layout.slots[2 * slot]
    return layout.ids[start + column] if token < 0 else token, layout.slots[2 * slot + 1]


@device
def _pad_cell(cell: int, layout: Layout, matrix: Matrix, has_tokens: bool) -> None:
    if cell >= layout.rows * matrix.width:
        return
    row = (cell & 0xFFFFFFFF) // (matrix.width & 0xFFFFFFFF)  # Both fit in 32 bits, which divide faster.
    length = layout.row_length(row) if has_tokens else 0
    column = cell - row * matrix.width - (matrix.width - length if matrix.pad_left else 0)
    is_token = 0 <= column < length
    token, kind = _token_at(layout, row, column) if is_token else (matrix.pad_id, 0)
    matrix.ids[cell], matrix.mask[cell] = token, is_token
    if matrix.has_kinds:
        matrix.kinds[cell] = kind


@Kernel
def pad_rows(item: int, layout: Layout, matrix: Matrix) -> None:
    _pad_cell(item, layout, matrix, True)


@Kernel
def pad_unless_failed(item: int, layout: Layout, matrix: Matrix, state: I64, status: I64) -> None:
    """After a failure every row is all padding."""
    if item == 0:
        status[0] = state[STATUS]
    _pad_cell(item, layout, matrix, state[STATUS] == 0)


@Kernel
def join_rows(item: int, layout: Layout, offsets: I64, ids: Ints) -> None:
    first = item // WARP * WARP * _CELLS_PER_THREAD
    stop = min(first + WARP * _CELLS_PER_THREAD, offsets[layout.rows])
    row = row_holding(offsets, 0, layout.rows - 1, first)
    for cell in range(first + (item & WARP - 1), stop, WARP):
        if cell >= offsets[row + 1]:
            row = (
                row_holding(offsets, row + 1, layout.rows - 1, cell) if cell >= offsets[row + 2] else row + 1
            )
        ids[cell] = _token_at(layout, row, cell - offsets[row])[0]
