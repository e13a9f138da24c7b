"""Copies one rank's share of the windows into batches.

The windows' tokens, end to end, are cut into steps, and each step into one batch for each rank:

    | rank 0 | rank 1 | rank 0 | rank 1 | ...
    |     step 0      |     step 1      |
"""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.request import IGNORED_ID
from gputok.loader.window import COLUMNS, IDS, LENGTH, MASK, State, Window, range_of
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, U8, Ints, choose, device, host_memory, prefetch
from gputok.structures.tensors import ends_of

_GROUP_TOKENS = 1 << 17  # A rank's batches are made this many tokens at a time, to spread Python's cost.
_SPANS_AHEAD = 12  # Shuffled documents are far apart in memory, so each is fetched this much early.


class BatchShape(NamedTuple):
    seq_len: int
    batch_size: int
    rank: int
    world_size: int
    pad_id: int

    @property
    def step_tokens(self) -> int:
        return self.world_size * self.batch_size * self.seq_len


class Place(NamedTuple):
    """A point in an epoch: so many tokens after the start of a window."""

    key: State
    tokens: int = 0
    long_documents: int = 0  # How many began before that point.


class Group(NamedTuple):
    """Batches that were made together. Each tensor is [batches, batch_size, seq_len]."""

    tensors: dict[str, torch.Tensor]
    places: list[Place]  # After each batch.


class _Tensors(NamedTuple):
    input_ids: Ints
    labels: I64
    position_ids: Ints


class _Spans(NamedTuple):
    table: I64  # `Window.spans`.
    starts: I64  # The token at which each starts; and after the last, their total.
    size: int
    id_bytes: int


@device
def _prefetch_span(spans: _Spans, span: int) -> None:
    """Two cache lines of ids hold most of a short document. The processor follows a long one by itself."""
    ids = host_memory(spans.table[COLUMNS * span + IDS], 1)
    prefetch(ids, 0)
    prefetch(ids, min(spans.table[COLUMNS * span + LENGTH] * spans.id_bytes, 64))
    if spans.table[COLUMNS * span + MASK]:
        prefetch(host_memory(spans.table[COLUMNS * span + MASK], 1), 0)


@device
def _copy_ids(ids: Ints, count: int, out: _Tensors, at: int) -> None:
    for k in range(count):
        token = ids[k]
        out.input_ids[at + k] = token
        out.labels[at + k] = token
        out.position_ids[at + k] = k


@device
def _copy_span(spans: _Spans, span: int, skip: int, count: int, pad_id: int, out: _Tensors, at: int) -> None:
    """Positions count from 0, and the first token has no label, since nothing before it predicts it."""
    ids, mask = spans.table[COLUMNS * span + IDS], spans.table[COLUMNS * span + MASK]
    if ids == 0:
        for k in range(count):
            out.input_ids[at + k] = pad_id
            out.labels[at + k] = IGNORED_ID
            out.position_ids[at + k] = k
    elif spans.id_bytes == 2:
        _copy_ids(host_memory(ids + 2 * skip, 2), count, out, at)
    else:
        _copy_ids(host_memory(ids + 4 * skip, 4), count, out, at)
    if mask:
        has_label = host_memory(mask + skip, 1)
        for k in range(count):
            out.labels[at + k] = choose(has_label[k] != 0, out.labels[at + k], IGNORED_ID)
    out.labels[at] = IGNORED_ID


@Kernel
def fill_batches(
    item: int, spans: _Spans, first: int, shape: BatchShape, start: int, stop: int, out: _Tensors
) -> None:
    """Writes this rank's share of tokens `start` to `stop` of a group. `start` is the window's `first`."""
    batch_tokens = shape.batch_size * shape.seq_len
    step_tokens = batch_tokens * shape.world_size
    for step in range(start // step_tokens, (stop - 1) // step_tokens + 1):
        batch_start = step * step_tokens + shape.rank * batch_tokens
        begin, end = max(batch_start, start), min(batch_start + batch_tokens, stop)
        token, at, left = first + begin - start, step * batch_tokens + begin - batch_start, end - begin
        span, column = range_of(token, spans.starts, spans.size), at % shape.seq_len
        while left > 0:
            while spans.starts[span + 1] <= token:
                span += 1
            _prefetch_span(spans, min(span + _SPANS_AHEAD, spans.size - 1))
            count = min(spans.starts[span + 1] - token, shape.seq_len - column)
            _copy_span(spans, span, token - spans.starts[span], count, shape.pad_id, out, at)
            token, at, left = token + count, at + count, left - count
            column = 0 if column + count == shape.seq_len else column + count


@Kernel
def mark_labelled_rows(item: int, spans: _Spans, column: int, seq_len: int, rows: U8) -> None:
    """Sets `rows[k]` if row k gets a label from this window, which starts at `column` of row 0."""
    for span in range(spans.size):
        start, mask = column + spans.starts[span], spans.table[COLUMNS * span + MASK]
        length = spans.table[COLUMNS * span + LENGTH] if spans.table[COLUMNS * span + IDS] else 0
        at = 1  # The first token of a span has no label, and neither has that of a row.
        while at < length:
            row = (start + at) // seq_len
            if start + at > row * seq_len and (mask == 0 or host_memory(mask, 1)[at] != 0):
                rows[row] = 1
                at = (row + 1) * seq_len - start
            at += 1


def labelled_rows(window: Window, tokens_before: int, seq_len: int) -> np.ndarray:
    """For each row that the window reaches into, whether it gives that row a label."""
    spans, column = _spans_of(window), tokens_before % seq_len
    rows = np.zeros(-(-(column + int(spans.starts[-1])) // seq_len), np.uint8)
    mark_labelled_rows(spans, column, seq_len, torch.from_numpy(rows))
    return rows.view(bool)


def _spans_of(window: Window) -> _Spans:
    table, starts = map(torch.from_numpy, (window.spans, ends_of(window.spans[:, LENGTH])))
    return _Spans(table, starts, len(table), window.id_bytes)


class Batcher:
    """Takes windows, from a place in the first of them on, and gives groups of at most `steps` batches."""

    def __init__(self, shape: BatchShape, dtype: torch.dtype, start: Place, steps: int | None = None) -> None:
        self._shape, self._dtype = shape, dtype
        self._skip, self._long_documents = start.tokens, start.long_documents
        self._steps = steps or max(_GROUP_TOKENS // (shape.batch_size * shape.seq_len), 1)
        self._filled = 0  # Tokens of the group that have been passed, of all the ranks.
        self._end = start  # The place after the last token so far.

    def groups(self, windows: Iterable[Window], drop_last: bool) -> Iterator[Group]:
        for window in windows:
            yield from self._take(window)
        if not drop_last and (missing := -self._filled % self._shape.step_tokens):
            end, padding = self._end, np.zeros((1, COLUMNS), np.int64)
            padding[0, LENGTH] = missing
            yield from (group._replace(places=[end]) for group in self._take(Window({}, padding, 0, None)))

    def _take(self, window: Window) -> Iterator[Group]:
        """Yields the steps that the window completes. One that it only begins waits for the next."""
        step, spans = self._shape.step_tokens, _spans_of(window)
        size = int(spans.starts[-1])
        at, self._skip = min(self._skip, size), max(self._skip - size, 0)
        long_before = self._long_documents - bisect.bisect_left(window.long_starts, at)

        def place(tokens: int) -> Place:
            return Place(window.key, tokens, long_before + bisect.bisect_left(window.long_starts, tokens))

        while at < size:
            start = self._filled
            if not start:
                self._out = self._allocate()
            stop = min(start + size - at, self._steps * step)
            fill_batches(spans, at, self._shape, start, stop, self._out)
            first, last = start // step, stop // step
            if first < last:
                tensors = {name: tensor[first:last] for name, tensor in self._out._asdict().items()}
                yield Group(tensors, [place(at + (k + 1) * step - start) for k in range(first, last)])
            at, self._filled = at + stop - start, stop % (self._steps * step)
        self._end = place(size)
        self._long_documents = self._end.long_documents

    def _allocate(self) -> _Tensors:
        size = self._steps, self._shape.batch_size, self._shape.seq_len
        dtypes = self._dtype, torch.int64, self._dtype
        return _Tensors(*(torch.empty(size, dtype=dtype, device="cpu") for dtype in dtypes))
