"""How rows of tokens lie in their template: end to end, or padded into a matrix.

template  [CLS] A [SEP] B [SEP]      A = 7 8 9, B = 5, limit 2, width 8
ids       101 7 8 102 5 102 0 0
mask      1   1 1 1   1 1   0 0
kinds     0   0 0 0   1 1   0 0
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gputok.backends.request import FILLERS, Frame, Padding, Tokens
from gputok.errors import InvalidValueError
from gputok.limits import MAX_PADDED_CELLS
from gputok.runtime.language import I32, I64, Ints, device
from gputok.spec import FIRST_TEXT, Slot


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
def row_holding(offsets: I64, low: int, high: int, cell: int) -> int:
    """The last row from `low` to `high` whose offset is `cell` or less."""
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if offsets[middle] <= cell else (low, middle - 1)
    return low


class Column(NamedTuple):
    """Values that are laid out as the ids are."""

    values: Ints  # [token, depth]
    depth: int
    filler: int  # For padding, and for the template's own tokens.
    shift: int  # Added to each value.


def column_of(name: str, values: torch.Tensor, shift: int = 0) -> Column:
    return Column(values.contiguous(), values.dim(), FILLERS.get(name, 0), shift)


class Matrix(NamedTuple):
    ids: Ints
    mask: Ints
    kinds: Ints
    has_kinds: int
    width: int
    pad_id: int
    pad_left: int


@functools.cache  # Never freed: a CUDA graph may hold the address.
def _slot_table(slots: tuple[Slot, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(slots or [0], dtype=torch.int32, device=device).ravel()


def layout_of(tokens: Tokens, frame: Frame) -> Layout:
    slots = _slot_table(frame.slots, tokens.ids.device)
    ids, starts, ends = tokens.ids.contiguous(), tokens.starts.contiguous(), tokens.ends.contiguous()
    return Layout(ids, starts, ends, slots, len(frame.slots), tokens.rows, *frame[1:])


def new_matrix(empty: Callable[[Any, torch.dtype], torch.Tensor], rows: int, padding: Padding) -> Matrix:
    width, pad_id, pad_left, has_kinds, dtype = padding
    if rows * width > MAX_PADDED_CELLS:
        raise InvalidValueError(
            f"Padding {rows:,} rows to {width:,} tokens would make over {MAX_PADDED_CELLS:,} "
            "cells. Set max_length, or use encode_batch, which does not pad."
        )
    ids, mask = empty((rows, width), dtype), empty((rows, width), dtype)
    return Matrix(
        ids, mask, empty((rows, width), dtype) if has_kinds else ids, has_kinds, width, pad_id, pad_left
    )
