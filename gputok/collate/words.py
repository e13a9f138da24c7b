"""Rows that are already split into words. Each word is tokenized as a text of its own."""

import functools
import operator
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch

from gputok.backends.request import WORD_IDS, Tokens
from gputok.errors import InvalidTypeError
from gputok.inputs.containers import as_list
from gputok.structures.tensors import ends_of


def rows_of_words(rows: Any) -> Sequence[Any]:
    """One list of words is one row."""
    rows = as_list(rows)
    return [rows] if rows and isinstance(rows[0], str) else rows


def flatten_words(rows: Sequence[Any]) -> tuple[list[str], np.ndarray]:
    """All the words, and where each row's start among them. The words are checked as they are read."""
    if not set(map(type, rows)) <= {list, tuple}:
        for number, row in enumerate(rows):
            if isinstance(row, str) or not isinstance(row, Sized):
                raise InvalidTypeError(
                    f"With is_split_into_words, row {{row}} must be a list of strings: {row!r:.60}",
                    row=number,
                )
        rows = list(map(list, rows))
    return functools.reduce(operator.iadd, rows, []), ends_of(list(map(len, rows)))


def group_words(words: Tokens, bounds: np.ndarray, numbers_them: bool) -> Tokens:
    """Rows from words, whose tokens must lie end to end. With `numbers_them` they get word ids."""
    firsts = torch.from_numpy(bounds).to(words.ids.device)
    edges = torch.cat([words.starts.new_zeros(1), words.ends[: words.rows]])
    offsets, columns = edges[firsts], dict(words.columns)
    if numbers_them:  # A count that goes up at each word, and back to zero at each row.
        steps = torch.zeros(len(words.ids) + 1, dtype=torch.int32, device=firsts.device)
        steps.index_add_(0, edges[1:], steps.new_ones(1).expand(words.rows))
        steps.index_add_(0, offsets[1:], -firsts.diff().int())
        columns[WORD_IDS] = steps.cumsum_(0)[:-1]
    return Tokens(words.ids, offsets[:-1], offsets[1:], len(offsets) - 1, None, columns)
