"""Counts tokens a slice of the texts at a time, so that only that slice's ids ever exist."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import length_hint
from typing import Any

import numpy as np
import torch

from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.inputs.containers import as_list, checked_offsets, is_arrow
from gputok.inputs.text import Text
from gputok.ragged import Ragged

_SLICE = 1 << 22  # Characters or bytes, and one for each row: enough to keep every thread busy.
_GROUP = 256  # Strings that are measured at once, to save a Python step for each.
_ARROW_ROWS = 1 << 16
_WORD = 8  # Characters, as a guess.
_ROW = re.compile(r"(?<=\b[Rr]ow )\d+")


def count_tokens(encode: Callable[..., Ragged], texts: Any, options: dict[str, Any]) -> torch.Tensor:
    """`encode` is `encode_batch`."""
    options = options | {"dtype": torch.int32}
    counts, done = [], 0
    try:
        for part in _slices(texts, bool(options.get("is_split_into_words"))):
            counts.append(encode(part, **options).lengths)
            done += len(counts[-1])
    except (InvalidTypeError, InvalidValueError) as error:  # It names a row by its place in the slice.
        raise type(error)(_ROW.sub(lambda row: str(done + int(row[0])), str(error), 1)) from None
    return torch.cat(counts) if counts else encode([], **options).lengths


def _slices(texts: Any, are_words: bool) -> Iterator[Any]:
    if isinstance(texts, Text) and not are_words:
        yield from _slices_of_text(texts)
    elif is_arrow(texts) and not are_words:
        for array in getattr(texts, "chunks", [texts]):
            for start in range(0, len(array), _ARROW_ROWS):
                yield from _slices_of_text(Text.from_strings(array.slice(start, _ARROW_ROWS)))
    elif not are_words:
        yield from _slices_of_rows(texts if isinstance(texts, Iterator) else as_list(texts), _SLICE)
    elif (rows := as_list(texts)) and isinstance(rows[0], str):
        yield rows  # One list of words is one row.
    else:
        yield from _slices_of_rows(rows, _SLICE // _WORD)


def _slices_of_text(text: Text) -> Iterator[Text]:
    ends = checked_offsets(text.data, text.offsets)
    sizes, start = ends + np.arange(len(ends)), 0
    while start < len(text):
        stop = min(int(np.searchsorted(sizes, sizes[start] + _SLICE)), len(text))
        yield Text(text.data[ends[start] : ends[stop]], text.offsets[start : stop + 1] - int(ends[start]))
        start = stop


def _slices_of_rows(rows: Iterable[Any], most: int) -> Iterator[list[Any]]:
    rows, taken, size = iter(rows), [], 0
    while group := list(islice(rows, _GROUP)):
        sizes = list(map(length_hint, group))
        if size + (total := sum(sizes) + len(group)) < most:
            taken += group
            size += total
            continue
        for row, length in zip(group, sizes):
            taken.append(row)
            if (size := size + length + 1) >= most:
                yield taken
                taken, size = [], 0
    if taken:
        yield taken
