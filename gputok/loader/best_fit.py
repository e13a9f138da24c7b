"""Lays whole documents in rows, by best fit decreasing.

The longest document goes first, and each goes to the fullest row that can still take it:

    lengths 3, 5, 2, 4, 1 in rows of 8   ->   [5, 3] and [4, 2, 1, padding]
"""

from typing import Literal

import numpy as np
import torch

from gputok.errors import check_choice
from gputok.loader.window import COLUMNS, IDS, LENGTH, MASK, Window
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, device, low_bits, lowest_bit
from gputok.structures.tensors import ends_of

Packing = Literal["split", "whole"]

_NONE = -1
# Packing leaves a window's last row part empty, so a window should fill at least this many. Loader
# states rely on it, so it belongs to the format.
_WINDOW_ROWS = 256


@device
def _tightest_fit(in_use: I64, length: int, seq_len: int) -> int:
    """The fewest free cells of any row that can take `length` tokens. A new row has `seq_len`."""
    word = length >> 6
    bits = in_use[word] & ~low_bits(length & 63)
    while bits == 0 and word < (seq_len >> 6):
        word += 1
        bits = in_use[word]
    return (word << 6) + lowest_bit(bits) if bits else seq_len


@Kernel
def assign_rows(
    item: int,
    lengths: I64,
    order: I64,
    count: int,
    seq_len: int,
    tops: I64,
    below: I64,
    in_use: I64,
    rows: I64,
) -> None:
    """Gives each span a row, which is known by the number of the span that opened it.

    Rows with the same count of free cells form a stack: `tops[free]` is its top, and `below[row]` the next.
    Bit `free` of `in_use` is set while that stack has a row.
    """
    for k in range(count):
        span = order[k]
        free = _tightest_fit(in_use, lengths[span], seq_len)
        row = span
        if free < seq_len:
            row = tops[free]
            tops[free] = below[row]
            if tops[free] == _NONE:
                in_use[free >> 6] &= ~(1 << (free & 63))
        rows[span] = row
        free -= lengths[span]
        below[row] = tops[free]
        tops[free] = row
        in_use[free >> 6] |= 1 << (free & 63)


def least_window_tokens(packing: Packing, seq_len: int) -> int:
    check_choice("packing", packing, "split", "whole")
    return _WINDOW_ROWS * seq_len if packing == "whole" else 0


def pack_whole(window: Window, seq_len: int) -> Window:
    """The same documents, with padding, so that every `seq_len` tokens end at the end of a span.

    Each row stands where its longest document did, so the rows are as well shuffled as the documents.
    """
    spans, opens_long = _cut_long_documents(window, seq_len)
    lengths, count = spans[:, LENGTH].copy(), len(spans)
    order, rows = _sorting_order(seq_len - lengths, seq_len), np.empty(count, np.int64)
    stacks = np.full(seq_len + 1, _NONE), np.empty(count, np.int64), np.zeros(seq_len // 64 + 1, np.int64)
    assign_rows(
        *map(torch.from_numpy, (lengths, order)), count, seq_len, *map(torch.from_numpy, (*stacks, rows))
    )

    free = seq_len - np.bincount(rows, lengths, count).astype(np.int64)
    padded_rows = np.flatnonzero((free > 0) & (free < seq_len))
    padding = np.zeros((len(padded_rows), COLUMNS), np.int64)
    padding[:, LENGTH] = free[padded_rows]
    by_row = _sorting_order(np.concatenate([rows, padded_rows]), count)
    spans = np.concatenate([spans, padding]).take(by_row, axis=0)
    long_starts = ends_of(spans[:, LENGTH])[:-1][np.pad(opens_long, (0, len(padding)))[by_row]]
    return window._replace(spans=spans, long_starts=tuple(long_starts.tolist()))


def _sorting_order(values: np.ndarray, most: int) -> np.ndarray:
    """Stable. NumPy sorts values of up to 16 bits in linear time, so they are made as narrow as can be."""
    return np.argsort(values.astype(np.min_scalar_type(most)), kind="stable")


def _cut_long_documents(window: Window, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each into full rows and a remainder. Also tells which spans are the first of such a document."""
    parts = -(-window.spans[:, LENGTH] // seq_len)
    spans = np.repeat(window.spans, parts, axis=0)
    skipped = (np.arange(len(spans)) - np.repeat(ends_of(parts)[:-1], parts)) * seq_len
    opens_long = (skipped == 0) & (spans[:, LENGTH] > seq_len)
    spans[:, IDS] += skipped * window.id_bytes
    spans[:, MASK] += skipped * (spans[:, MASK] != 0)
    spans[:, LENGTH] = np.minimum(spans[:, LENGTH] - skipped, seq_len)
    return spans, opens_long
