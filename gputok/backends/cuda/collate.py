"""Joins and pads rows on CUDA. Neighbouring threads fill neighbouring cells."""

from typing import NamedTuple

import torch

from gputok.backends.cuda.gpu import Gpu, Launch, launch_over
from gputok.backends.cuda.sums import GROUP, Sums
from gputok.backends.cuda.tiles import THREADS
from gputok.backends.interface import Collator
from gputok.backends.layout import Layout, Matrix, layout_of, new_matrix, row_holding
from gputok.backends.request import NO_LIMIT, Frame, Joined, Padding, Tokens
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, Ints, atomic_add, device
from gputok.runtime.warp import WARP, atomic_max, wide_shuffle
from gputok.stages.stream import STATUS

_CELLS_PER_THREAD = 8  # When joining: a warp searches for its rows once for all of these.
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
        offsets = self._gpu.empty(tokens.rows + 1, torch.int64)
        return Joined(self.join_part(tokens, frame, dtype, offsets, 0), offsets, tokens.locations)

    def join_part(
        self, tokens: Tokens, frame: Frame, dtype: torch.dtype, batch_offsets: torch.Tensor, base: int
    ) -> torch.Tensor:
        """The ids of some rows that follow `base` others. It fills in where each ends, in `batch_offsets`."""
        gpu, rows, layout = self._gpu, tokens.rows, layout_of(tokens, frame)
        offsets = gpu.empty(rows + 1, torch.int64) if base else batch_offsets
        is_even = tokens.longest is not None and frame.limit == NO_LIMIT
        if is_even:  # All rows grow alike, so nothing need be read back.
            sums, total = Sums(offsets, offsets), len(tokens.ids) + rows * (len(frame.slots) - 1 - frame.skip)
        else:
            sums, total, _ = self._measure(layout, offsets)
        gpu.run(place_rows, max(rows, 1), layout, is_even, sums, offsets, batch_offsets, base)
        if is_even and frame == Frame():
            return tokens.ids.to(dtype, copy=True)
        ids = gpu.empty(total, dtype)
        gpu.run(join_rows, -(-total // (WARP * _CELLS_PER_THREAD)) * WARP, layout, offsets, ids)
        return ids

    def pad(self, tokens: Tokens, frame: Frame, padding: Padding) -> Matrix:
        matrix = new_matrix(self._gpu.empty, tokens.rows, padding)
        report = Report(tokens.starts, _NOTHING, tokens.starts)
        self._gpu.run(pad_rows, tokens.rows * padding.width, matrix, report, layout_of(tokens, frame))
        return matrix

    def _measure(self, layout: Layout, offsets: torch.Tensor) -> tuple[Sums, int, int]:
        """The sums for `place_rows`, the tokens in all rows, and those in the longest."""
        blocks = layout.rows // THREADS + 1
        words = self._gpu.empty(_GROUPS + blocks // GROUP + 1, torch.int64).zero_()
        sums = Sums(self._gpu.empty(blocks, torch.int64), words[_GROUPS:])
        self._gpu.run(measure_rows, layout.rows, layout, sums, offsets, words)
        total, longest = self._gpu.read(words[:_GROUPS])
        return sums, total, longest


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
def _token_at(layout: Layout, row: int, column: int) -> tuple[int, int]:
    """The id and the kind of a row's token, which must exist."""
    slot = 0
    start, count = layout.slot_span(row, 0)
    while column >= count:
        slot, column = slot + 1, column - count
        start, count = layout.slot_span(row, slot)
    token = layout.slots[2 * slot]
    return layout.ids[start + column] if token < 0 else token, layout.slots[2 * slot + 1]


@Kernel
def pad_rows(item: int, matrix: Matrix, report: Report, layout: Layout) -> None:
    """After a run that failed, every row is all padding."""
    status = 0 if report.kind == _NOTHING else report.state[STATUS]
    if item == 0 and report.kind != _NOTHING:
        report.word[0] = status if report.kind == _STATUS else int(status == 0)
    if item >= layout.rows * matrix.width:
        return
    row = (item & 0xFFFFFFFF) // (matrix.width & 0xFFFFFFFF)  # Both fit in 32 bits, which divide faster.
    length = 0 if status else layout.row_length(row)
    column = item - row * matrix.width - (matrix.width - length if matrix.pad_left else 0)
    is_token = 0 <= column < length
    token, kind = _token_at(layout, row, column) if is_token else (matrix.pad_id, 0)
    matrix.ids[item], matrix.mask[item] = token, is_token
    if matrix.has_kinds:
        matrix.kinds[item] = kind


@Kernel
def join_rows(item: int, layout: Layout, offsets: I64, ids: Ints) -> None:
    first = item // WARP * WARP * _CELLS_PER_THREAD
    stop = min(first + WARP * _CELLS_PER_THREAD, offsets[layout.rows])
    row = row_holding(offsets, 0, layout.rows - 1, first)
    for cell in range(first + (item & (WARP - 1)), stop, WARP):
        if cell >= offsets[row + 1]:
            row = (
                row_holding(offsets, row + 1, layout.rows - 1, cell) if cell >= offsets[row + 2] else row + 1
            )
        ids[cell] = _token_at(layout, row, cell - offsets[row])[0]
