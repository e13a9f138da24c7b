"""Offsets and word ids, from an aligned run's streams. These are tensor operations on its device."""

from typing import Any

import torch

from gputok.engine.workspace import Workspace
from gputok.models.slots import EMPTY, LEADING, SPAN_END, SPAN_START, SPAN_WORDS
from gputok.spec import Spec
from gputok.stages.added import EXTENT_WORDS, FIRST_ORIGIN, LAST_ORIGIN, LATE, START_TRIM
from gputok.stages.stream import ADDED, EVENT, SKIP, START
from gputok.unicode.byte_chars import BYTE_CHARS
from gputok.unicode.tables import char_class


def token_details(
    space: Workspace, text: Any, ids: torch.Tensor, blanks: torch.Tensor | None
) -> torch.Tensor:
    """The columns of `Tokens.details`."""
    stream, length = space.stream, int(space.stream.size)
    marks = stream.marks[:length]
    places = (space.slots.ids[:length] != EMPTY).nonzero().ravel()
    extents = _extents(space, places)

    is_row, skipped = marks & (EVENT | ADDED) == EVENT, marks & SKIP != 0
    opens = torch.where(skipped, marks & EVENT != 0, (marks & START != 0) | skipped.roll(1))
    rows, words = is_row.cumsum(0)[places] - 1, opens.cumsum(0)
    word = words[places] - words[is_row][rows] - 1

    # An origin counts a ROW byte before each row, which the text itself does not have.
    offsets = text.offsets - text.offsets[0]
    data = text.data[int(text.offsets[0]) : int(text.offsets[-1])]
    is_lead = data & 0xC0 != 0x80
    chars = torch.cat([offsets[:1], is_lead.cumsum(0)])  # Characters that start before a byte.
    first, last = extents[:, FIRST_ORIGIN] - rows, extents[:, LAST_ORIGIN] - rows
    before = chars[offsets[rows]]

    trims = extents[:, START_TRIM:]
    if blanks is not None:
        trims = torch.where(trims == EMPTY, blanks[ids.clamp(max=len(blanks) - 1)], trims)
    return torch.column_stack([chars[first] - 1 - before, chars[last] - before, word, trims]).int()


def _extents(space: Workspace, places: torch.Tensor) -> torch.Tensor:
    """[token, EXTENT_WORDS], from the model's spans and from what each pass noted of added tokens."""
    origin, spans = space.stream.origin, space.slots.spans.view(-1, SPAN_WORDS)[places]
    firsts, passes = origin[spans[:, SPAN_START]], space.stream.marks[places] & (ADDED | LATE)
    extents = torch.column_stack([firsts, origin[spans[:, SPAN_END] - 1], spans[:, LEADING:]])
    for late, noted in space.extents.items():
        found = (passes == ADDED | LATE * late)[:, None]
        extents = torch.where(found, noted.view(-1, EXTENT_WORDS)[firsts * found[:, 0]], extents)
    return extents


def blank_counts(spec: Spec) -> torch.Tensor:
    """[id, 2]: the blanks that a post-processor would trim from each token's start and end."""
    blanks = "".join(map(chr, char_class("White_Space").codes())) + BYTE_CHARS[ord(" ")]
    counts = [(0, 0)] * (spec.vocab_size + 1)
    for index, token in spec.tokens.items():
        counts[index] = (len(token) - len(token.lstrip(blanks)), len(token) - len(token.rstrip(blanks)))
    return torch.tensor(counts, device="cpu")
