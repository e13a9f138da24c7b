"""Rows that are already split into words. Each word is tokenized as a text of its own."""

import functools
import operator
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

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
