"""Counts tokens a slice of the texts at a time, so that only that slice's ids ever exist."""

from collections.abc import Callable, Iterator, Sequence
from operator import length_hint
from typing import Any

import numpy as np
import torch

from gputok.collate.fitting import rows_of_words
from gputok.errors import InvalidValueError, renumbering
from gputok.inputs.batching import batch_bounds, batched
from gputok.inputs.containers import as_list, checked_offsets, is_arrow
from gputok.inputs.text import Text, Texts
from gputok.ragged import Ragged

_SLICE = 1 << 22  # Characters or bytes, and one for each row: enough to keep every thread busy.
_ARROW_ROWS = 1 << 16
_WORD = 8  # Characters, as a guess.


def count_tokens(encode: Callable[..., Ragged], sides: list[Texts], are_words: bool) -> torch.Tensor:
    """`sides` holds the texts, and for pairs the second texts. `encode` takes a slice of each."""
    counts, done = [], 0
    for part in _slices(sides, are_words):
        with renumbering(done):
            counts.append(encode(*part).lengths)
        done += len(counts[-1])
    return torch.cat(counts) if counts else encode(*([] for _ in sides)).lengths


def _slices(sides: list[Any], are_words: bool) -> Iterator[Sequence[Texts]]:
    first = sides[0]
    if are_words:
        yield from _slices_of_rows([rows_of_words(side) for side in sides], _SLICE // _WORD)
    elif len(sides) == 1 and isinstance(first, Iterator):
        yield from ([rows] for rows in batched(first, _SLICE))
    elif len(sides) == 1 and is_arrow(first):
        for array in getattr(first, "chunks", [first]):
            for start in range(0, len(array), _ARROW_ROWS):
                yield from _slices_of_rows([Text.from_strings(array.slice(start, _ARROW_ROWS))], _SLICE)
    else:
        yield from _slices_of_rows([s if isinstance(s, Text) else as_list(s) for s in sides], _SLICE)


def _slices_of_rows(sides: list[Any], size: int) -> Iterator[Sequence[Texts]]:
    if len(sides[0]) != len(sides[-1]):
        raise InvalidValueError(
            f"text has {len(sides[0])} rows but text_pair has {len(sides[-1])}. They must be as many."
        )
    offsets = [_offsets_of(side) for side in sides]
    for first, stop in batch_bounds(sum(ends[1:] - ends[0] for ends in offsets) + _counted(sides[0]), size):
        yield [
            Text(side.data[ends[first] : ends[stop]], side.offsets[first : stop + 1] - int(ends[first]))
            if isinstance(side, Text)
            else side[first:stop]
            for side, ends in zip(sides, offsets)
        ]


def _counted(rows: Any) -> np.ndarray:
    return np.arange(1, len(rows) + 1)


def _offsets_of(rows: Any) -> np.ndarray:
    if isinstance(rows, Text):
        return checked_offsets(rows.data, rows.offsets)
    return np.append(0, np.fromiter(map(length_hint, rows), np.int64, len(rows)).cumsum())
