"""Cuts texts into chunks that each fit a number of tokens.

The tokens of the whole text tell where to cut. But a chunk may encode a little differently alone, so
every chunk is then counted, and one that is too long is cut again, earlier.
"""

import bisect
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok.collate.boundaries import best_cut, word_end, word_start
from gputok.collate.options import check_keywords
from gputok.errors import InvalidValueError, check_count
from gputok.inputs.containers import as_list, byte_rows
from gputok.inputs.text import Text

_TEMPLATE_OPTIONS = "add_special_tokens", "add_bos", "add_eos"
_TEXT_OPTIONS = "split_special_tokens", "errors"
_MOST_CELLS = 1 << 20  # In one padded batch of offsets, unless a single text has more.


class Limits(NamedTuple):
    max_tokens: int
    room: int  # Tokens of text that fit beside the template.
    overlap: int


class Span(NamedTuple):
    start: int
    end: int


def chunk_texts(
    tok: Any, texts: Any, max_tokens: int, overlap: int, options: dict[str, Any]
) -> list[list[str]]:
    check_keywords(options, _TEMPLATE_OPTIONS + _TEXT_OPTIONS)
    options = options | {"dropout": 0}
    limits = _limits(max_tokens, overlap, template=int(tok.count("", **options)))
    texts = texts if isinstance(texts, Text) else as_list(texts)
    counts = tok.count(texts, **options).tolist()
    if isinstance(texts, Text):
        texts = [row.decode(errors="replace") for row in byte_rows(texts.data, texts.offsets)]
    chunks = [[str(text)] if text else [] for text in texts]
    for rows in _groups([row for row, count in enumerate(counts) if count > limits.max_tokens], counts):
        offsets = _offsets(tok, [texts[row] for row in rows], options)
        cutters = [Cutter(row, texts[row], places, limits) for row, places in zip(rows, offsets)]
        for cutter in cutters:
            chunks[cutter.row] = cutter.chunks
        while cutters := [cutter for cutter in cutters if not cutter.is_done]:
            plans = [cutter.plan() for cutter in cutters]
            strings = [cutter.text[a:b] for cutter, plan in zip(cutters, plans) for a, b in plan]
            found = iter(tok.count(strings, **options).tolist())
            for cutter, plan in zip(cutters, plans):
                cutter.accept(plan, list(islice(found, len(plan))))
    return chunks


def _limits(max_tokens: int, overlap: int, template: int) -> Limits:
    max_tokens, overlap = check_count("max_tokens", max_tokens, least=1), check_count("overlap", overlap)
    if (room := max_tokens - template) < 1:
        raise InvalidValueError(
            f"max_tokens={max_tokens} leaves no room for text beside the template's {template} tokens. "
            "Raise it, or pass add_special_tokens=False."
        )
    if overlap >= room:
        raise InvalidValueError(
            f"overlap={overlap} must be less than the {room} tokens of text in a chunk. "
            "Lower overlap or raise max_tokens."
        )
    return Limits(max_tokens, room, overlap)


def _groups(rows: list[int], counts: list[int]) -> Iterator[list[int]]:
    """Rows of like length, so that little of a batch is padding."""
    rows, start = sorted(rows, key=counts.__getitem__, reverse=True), 0
    while start < len(rows):
        size = max(_MOST_CELLS // counts[rows[start]], 1)
        yield rows[start : start + size]
        start += size


def _offsets(tok: Any, texts: list[str], options: dict[str, Any]) -> list[np.ndarray]:
    """For each text, its tokens' starts and their ends, in two rows that never decrease."""
    batch = tok(
        texts,
        **{name: value for name, value in options.items() if name not in _TEMPLATE_OPTIONS},
        add_special_tokens=False,
        padding_side="right",
        dtype=torch.int32,
        return_offsets_mapping=True,
        return_tensors="np",
    )
    rows = zip(batch["offset_mapping"], batch["attention_mask"].sum(1))
    return [np.ascontiguousarray(np.maximum.accumulate(row[:count]).T) for row, count in rows]


class Cutter:
    """One text. It plans some chunks, and accepts those before the first that proves too long."""

    def __init__(self, row: int, text: str, offsets: np.ndarray, limits: Limits) -> None:
        self.row, self.text, self.limits = row, text, limits
        self.chunks: list[str] = []
        self._starts, self._ends = offsets[0].data, offsets[1].data
        self._latest = Span(0, 0)
        # What tries at the next chunk have shown: it must have fewer tokens, or stop by some place.
        self._room, self._stop = limits.room, len(text)
        self._ahead = 16  # Chunks to plan. It follows how many were accepted, so that few are wasted.

    @property
    def is_done(self) -> bool:
        return self._latest.end == len(self.text)

    def plan(self) -> list[Span]:
        spans = [self._after(self._latest, self._room, self._stop)]
        while len(spans) < self._ahead and spans[-1].end < len(self.text):
            spans.append(self._after(spans[-1], self.limits.room, len(self.text)))
        return spans

    def accept(self, plan: list[Span], counts: list[int]) -> None:
        for accepted, (span, count) in enumerate(zip(plan, counts)):
            if count > self.limits.max_tokens:
                self._shorten(span, count)
                self._ahead = accepted + 2
                return
            self.chunks.append(self.text[span.start : span.end])
            self._latest, self._room, self._stop = span, self.limits.room, len(self.text)
        self._ahead *= 2

    def _shorten(self, span: Span, count: int) -> None:
        """Spaces at the end go first, since alone they may be a token that the whole text has not."""
        if span.end - span.start == 1:
            raise InvalidValueError(
                f"max_tokens={self.limits.max_tokens} is too small for row {{row}}: "
                f"{self.text[span.start]!r}, at position {span.start}, takes {count} tokens alone.",
                row=self.row,
            )
        new = self.text[self._latest.end : span.end]
        if 0 < len(new.rstrip()) < len(new):
            self._stop = self._latest.end + len(new.rstrip())
        else:
            self._room -= count - self.limits.max_tokens

    def _after(self, latest: Span, room: int, stop: int) -> Span:
        """The next chunk, of about `room` tokens. It has at least one character that `latest` has not."""
        start = self._start_after(latest, room)
        if self._reach(start, room) <= latest.end:  # The overlap leaves no room for anything new.
            start = latest.end
        furthest = max(min(self._reach(start, room), stop), latest.end + 1)
        if furthest == len(self.text):
            return Span(start, furthest)
        halfway = self._reach(latest.end, (room - self.limits.overlap + 1) // 2)
        return Span(start, best_cut(self.text, latest.end, min(halfway, furthest), furthest))

    def _reach(self, start: int, count: int) -> int:
        """Where the text is after `count` tokens from a place, the token that it is in included."""
        if count < 1:
            return start
        token = bisect.bisect_right(self._ends, start) + count
        return self._starts[token] if token < len(self._starts) else len(self.text)

    def _start_after(self, latest: Span, room: int) -> int:
        """Goes back by the overlap, but not so far that the next word would not fit."""
        if not self.limits.overlap or not latest.end:
            return latest.end
        needed = bisect.bisect_left(self._starts, word_end(self.text, latest.end))
        left_out = max(bisect.bisect_right(self._ends, latest.end) - self.limits.overlap, needed - room, 1)
        earliest = max(self._ends[min(left_out, len(self._ends)) - 1], latest.start + 1)
        return word_start(self.text, latest.start, min(earliest, latest.end), latest.end)
