"""Offsets and word ids, from an aligned run's streams. These are tensor operations on its device."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from gputok.models.spans import BY_ID, LEADING, SPAN_END, SPAN_START, SPAN_WORDS
from gputok.stages.added import EXTENT_WORDS, FIRST_ORIGIN, LAST_ORIGIN, LATE, START_TRIM
from gputok.stages.stream import ADDED, EVENT, ROW_BYTE, SKIP, START, Stream


class AlignedRun(NamedTuple):
    loaded: Stream  # The text before any stage changed it.
    final: Stream
    extents: Mapping[
        int, torch.Tensor
    ]  # What each pass noted of added tokens, by whether it is the late one.
    spans: torch.Tensor  # [token, SPAN_WORDS], flat.


def locate_tokens(run: AlignedRun, ids: torch.Tensor, blanks: torch.Tensor | None) -> torch.Tensor:
    """The columns of `Tokens.locations`."""
    spans = run.spans[: SPAN_WORDS * len(ids)].view(-1, SPAN_WORDS)
    marks, places = run.final.marks[: int(run.final.size)], spans[:, SPAN_START]
    extents = _extents(run, spans)

    is_row, skipped = marks & (EVENT | ADDED) == EVENT, marks & SKIP != 0
    opens = torch.where(skipped, marks & EVENT != 0, (marks & START != 0) | skipped.roll(1))
    rows, words = is_row.cumsum(0, dtype=torch.int32)[places] - 1, opens.cumsum(0, dtype=torch.int32)
    word = words[places] - words[is_row][rows] - 1

    text = run.loaded.text[: int(run.loaded.size)]
    chars = (text & 0xC0 != 0x80).cumsum(0, dtype=torch.int32)  # Characters up to a byte, with its own.
    before = chars[text == ROW_BYTE][rows]
    start, end = chars[extents[:, FIRST_ORIGIN]] - 1 - before, chars[extents[:, LAST_ORIGIN]] - before

    trims = extents[:, START_TRIM:]
    if blanks is not None:
        trims = torch.where(trims == BY_ID, blanks[ids.clamp(max=len(blanks) - 1)], trims)
    return torch.column_stack([start, end, word, trims]).int()


def _extents(run: AlignedRun, spans: torch.Tensor) -> torch.Tensor:
    """[token, EXTENT_WORDS], from the model's spans and from what each pass noted of added tokens."""
    origin, places = run.final.origin, spans[:, SPAN_START]
    firsts, passes = origin[places], run.final.marks[places] & (ADDED | LATE)
    extents = torch.column_stack([firsts, origin[spans[:, SPAN_END] - 1], spans[:, LEADING:]])
    for late, noted in run.extents.items():
        found = (passes == ADDED | LATE * late)[:, None]
        extents = torch.where(found, noted.view(-1, EXTENT_WORDS)[firsts * found[:, 0]], extents)
    return extents
