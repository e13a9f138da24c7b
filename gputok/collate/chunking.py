"""Cuts texts into chunks that each fit a number of tokens.

The tokens of the whole text tell where to cut. But a chunk may encode a little differently alone, so
every chunk is then counted, and one that is too long is cut again, earlier. Each round plans some
chunks of every unfinished text, and accepts those before the first that proves too long.
"""

from collections.abc import Callable
from itertools import pairwise
from operator import length_hint
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.request import OFFSETS, Frame
from gputok.collate.boundaries import Passage, char_kinds
from gputok.collate.encoder import Encoder
from gputok.collate.options import Plan
from gputok.errors import InvalidValueError, check_count, renumbering
from gputok.inputs.batching import batched
from gputok.inputs.containers import as_list, byte_rows, repaired
from gputok.inputs.text import Text, Texts
from gputok.ragged import Ragged
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, device
from gputok.structures.char_table import CharTable
from gputok.structures.tensors import ends_of

_BATCH = 1 << 21  # Characters whose offsets exist at once, unless a single text has more.
_SECTION = 1 << 16
_FIRST_PLAN = 16  # Chunks. Later plans follow how many were accepted, so that few are wasted.
# A text's record: its codes and its tokens; its latest chunk; what tries at the next have shown, which
# is that it must have fewer tokens, or stop by some place; and how many chunks to plan.
_BASE, _SIZE, _FIRST_TOKEN, _TOKENS, _START, _END, _BUDGET, _STOP, _AHEAD, _RECORD = range(10)
_TEXT, _FROM, _TO, _SPAN = range(4)  # A planned chunk.


class Limits(NamedTuple):
    max_tokens: int
    budget: int  # Tokens of text that fit beside the template.
    overlap: int


def _limits(max_tokens: int, overlap: int, template: int) -> Limits:
    max_tokens, overlap = check_count("max_tokens", max_tokens, least=1), check_count("overlap", overlap)
    if (budget := max_tokens - template) < 1:
        raise InvalidValueError(
            f"max_tokens={max_tokens} leaves no room for text beside the template's {template} tokens. "
            "Raise it, or pass add_special_tokens=False."
        )
    if overlap >= budget:
        raise InvalidValueError(
            f"overlap={overlap} must be less than the {budget} tokens of text in a chunk. "
            "Lower overlap or raise max_tokens."
        )
    return Limits(max_tokens, budget, overlap)


def chunk_texts(
    encoder: Encoder, given: Texts, plan: Plan, max_tokens: int, overlap: int, as_spans: bool
) -> list[list[str]] | list[list[tuple[int, int]]]:
    """`plan` is that of `encode_batch` for a chunk, in int32."""
    limits = _limits(max_tokens, overlap, template=len(plan.frame.slots) - 1)
    texts = (
        repaired(byte_rows(given.data, given.offsets), plan.request.replace_errors)
        if isinstance(given, Text)
        else as_list(given)
    )
    spans: list[list[tuple[int, int]]] = []

    def count(chunks: list[str]) -> torch.Tensor:
        return encoder.ragged(chunks, None, plan, None).lengths.cpu()

    for batch in batched(texts, _BATCH):
        with renumbering(first := len(spans)):
            tokens, is_divided = _locate(encoder, batch, plan, max(_SECTION, 16 * limits.budget))
        rows = np.flatnonzero(is_divided | (np.diff(tokens.offsets.numpy()) > limits.budget)).tolist()
        spans += [[(0, len(text))] if text else [] for text in batch]
        with renumbering([first + row for row in rows]):
            for row, found in zip(rows, _cut(batch, rows, tokens, count, limits) if rows else ()):
                spans[first + row] = found
    return spans if as_spans else [[text[start:end] for start, end in row] for text, row in zip(texts, spans)]


def _locate(encoder: Encoder, texts: list[str], plan: Plan, size: int) -> tuple[Ragged, np.ndarray]:
    """The texts' tokens with their offsets, and which texts were tokenized in sections of `size`.

    That keeps memory small even where a text has no exact cuts. The few tokens that it changes do no
    harm, since every chunk is counted afterwards.
    """
    sizes = np.fromiter(map(length_hint, texts), np.int64, len(texts))
    counts, sections = (sizes.clip(1) + size - 1) // size, texts
    if counts.max() > 1:
        sections = []
        for text, count in zip(texts, counts.tolist()):
            is_long = count > 1 and isinstance(text, str)
            sections += [text[k * size : (k + 1) * size] for k in range(count)] if is_long else [text] * count
    firsts, locating = (
        ends_of(counts),
        plan._replace(request=plan.request._replace(offsets=True), frame=Frame()),
    )
    try:
        with renumbering(lambda section: int(firsts.searchsorted(section, "right")) - 1):
            tokens = encoder.ragged(sections, None, locating, None).to("cpu")
    except InvalidValueError as error:  # For a lone surrogate, this gives its position in the whole text.
        with renumbering(error.row or 0):
            repaired(texts[error.row or 0 :][:1], plan.request.replace_errors)
        raise
    bounds, offsets = tokens.offsets.numpy(), tokens.columns[OFFSETS].numpy()
    for row in np.flatnonzero(counts > 1).tolist():
        for k in range(1, counts[row]):
            offsets[bounds[firsts[row] + k] : bounds[firsts[row] + k + 1]] += k * size
    tokens.offsets = torch.from_numpy(bounds[firsts])
    return tokens, counts > 1


def _cut(
    batch: list[str],
    rows: list[int],
    tokens: Ragged,
    count: Callable[[list[str]], torch.Tensor],
    limits: Limits,
) -> list[list[tuple[int, int]]]:
    """The spans of the rows that do not fit whole."""
    texts, bounds = [batch[row] for row in rows], tokens.offsets.numpy()
    ends, records = ends_of(list(map(len, texts))), np.zeros((len(texts), _RECORD), np.int64)
    records[:, _BASE], records[:, _SIZE], records[:, _STOP] = ends[:-1], np.diff(ends), np.diff(ends)
    records[:, _FIRST_TOKEN], records[:, _TOKENS] = bounds[rows], np.diff(bounds)[rows]
    records[:, _BUDGET], records[:, _AHEAD] = limits.budget, _FIRST_PLAN
    codes = np.empty(ends[-1], np.int32)
    for text, (start, end) in zip(texts, pairwise(ends.tolist())):
        codes[start:end] = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.int32)
    cutter = Cutter(
        torch.from_numpy(codes),
        char_kinds(),
        tokens.columns[OFFSETS].contiguous(),
        torch.from_numpy(records),
        len(texts),
        limits,
    )
    sort_offsets(cutter)
    accepted = []
    while most := int(np.minimum(records[:, _AHEAD], records[:, _SIZE] - records[:, _END]).sum()):
        planned = np.full((most, _SPAN), -1, np.int64)
        plan_chunks(cutter, torch.from_numpy(planned))
        planned = planned[planned[:, _TEXT] >= 0]
        chunks = [texts[text][start:end] for text, start, end in zip(*planned.T.tolist())]
        counts, is_kept = count(chunks), np.zeros(len(planned), np.int64)
        accept_chunks(cutter, torch.from_numpy(planned), len(planned), counts, torch.from_numpy(is_kept))
        for k in np.flatnonzero(is_kept < 0)[:1]:
            raise InvalidValueError(
                f"max_tokens={limits.max_tokens} is too small for row {{row}}: "
                f"{chunks[k]!r}, at position {planned[k, _FROM]}, takes {counts[k]} tokens alone.",
                row=planned[k, _TEXT],
            )
        accepted.append(planned[is_kept > 0])
    found = np.concatenate(accepted)
    found = found[found[:, _TEXT].argsort(kind="stable")]
    spans, firsts = (
        list(zip(*found[:, _FROM:].T.tolist())),
        found[:, _TEXT].searchsorted(np.arange(len(texts) + 1)),
    )
    return [spans[first:stop] for first, stop in pairwise(firsts.tolist())]


class Cutter(NamedTuple):
    codes: I32
    kinds: CharTable
    offsets: I32  # [token, 2]
    records: I64  # [text, _RECORD]
    texts: int
    limits: Limits

    @device
    def passage(self, record: int) -> Passage:
        return Passage(self.codes, self.records[record + _BASE], self.records[record + _SIZE], self.kinds)

    @device
    def offset(self, record: int, token: int, side: int) -> int:
        """Where a text's token starts, for side 0, or ends."""
        return self.offsets[2 * (self.records[record + _FIRST_TOKEN] + token) + side]

    @device
    def tokens_before(self, record: int, side: int, place: int) -> int:
        """How many of a text's tokens have that side before a place."""
        low, high = 0, self.records[record + _TOKENS]
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if self.offset(record, middle, side) < place else (low, middle)
        return low

    @device
    def reach(self, record: int, start: int, count: int) -> int:
        """Where the text is after `count` tokens from a place, the token that it is in included."""
        token = self.tokens_before(record, 1, start + 1) + count
        if count < 1:
            return start
        return (
            self.offset(record, token, 0)
            if token < self.records[record + _TOKENS]
            else self.records[record + _SIZE]
        )

    @device
    def next_chunk(
        self, record: int, last_start: int, last_end: int, budget: int, stop: int
    ) -> tuple[int, int]:
        """It has about `budget` tokens, and at least one character that the last chunk has not."""
        passage, start = self.passage(record), self.start_after(record, last_start, last_end, budget)
        furthest = self.reach(record, start, budget)
        if furthest <= last_end:  # The overlap leaves no place for anything new.
            start, furthest = last_end, self.reach(record, last_end, budget)
        furthest = max(min(furthest, stop), last_end + 1)
        if furthest == passage.size:
            return start, furthest
        halfway = self.reach(record, last_end, (budget - self.limits.overlap + 1) // 2)
        return start, passage.best_cut(last_end, min(halfway, furthest), furthest)

    @device
    def start_after(self, record: int, last_start: int, last_end: int, budget: int) -> int:
        """Goes back by the overlap, but not so far that the next word would not fit."""
        passage, overlap = self.passage(record), self.limits.overlap
        if not overlap or not last_end:
            return last_end
        needed = self.tokens_before(record, 0, passage.word_end(last_end))
        left_out = max(max(self.tokens_before(record, 1, last_end + 1) - overlap, needed - budget), 1)
        earliest = max(
            self.offset(record, min(left_out, self.records[record + _TOKENS]) - 1, 1), last_start + 1
        )
        return passage.word_start(last_start, min(earliest, last_end), last_end)


@Kernel
def sort_offsets(item: int, cutter: Cutter) -> None:
    """Makes the starts, and the ends, of each text's tokens never decrease."""
    for record in range(0, _RECORD * cutter.texts, _RECORD):
        first, start, end = cutter.records[record + _FIRST_TOKEN], 0, 0
        for cell in range(2 * first, 2 * (first + cutter.records[record + _TOKENS]), 2):
            start, end = max(start, cutter.offsets[cell]), max(end, cutter.offsets[cell + 1])
            cutter.offsets[cell], cutter.offsets[cell + 1] = start, end


@Kernel
def plan_chunks(item: int, cutter: Cutter, planned: I64) -> None:
    records, out = cutter.records, 0
    for text in range(cutter.texts):
        record = _RECORD * text
        start, end = records[record + _START], records[record + _END]
        budget, stop = records[record + _BUDGET], records[record + _STOP]
        for _ in range(records[record + _AHEAD]):
            if end == records[record + _SIZE]:
                break
            start, end = cutter.next_chunk(record, start, end, budget, stop)
            planned[out + _TEXT], planned[out + _FROM], planned[out + _TO] = text, start, end
            budget, stop, out = cutter.limits.budget, records[record + _SIZE], out + _SPAN


@Kernel
def accept_chunks(item: int, cutter: Cutter, planned: I64, size: int, counts: I64, is_kept: I64) -> None:
    """`is_kept` gets 1 for each chunk that is accepted, and -1 for one character that is too long."""
    records, last_text, accepted, has_failed = cutter.records, -1, 0, False
    for k in range(size):
        text, start, end = planned[_SPAN * k + _TEXT], planned[_SPAN * k + _FROM], planned[_SPAN * k + _TO]
        record, excess = _RECORD * text, counts[k] - cutter.limits.max_tokens
        if text != last_text:
            last_text, accepted, has_failed = text, 0, False
        if has_failed:
            continue
        if excess <= 0:
            records[record + _START], records[record + _END], is_kept[k] = start, end, 1
            records[record + _BUDGET], records[record + _STOP] = cutter.limits.budget, records[record + _SIZE]
            records[record + _AHEAD], accepted = records[record + _AHEAD] + 1, accepted + 1
            continue
        # Spaces at the end go first, since alone they may be a token that the whole text has not.
        solid = cutter.passage(record).before_spaces(records[record + _END], end)
        if records[record + _END] < solid < end:
            records[record + _STOP] = solid
        else:
            records[record + _BUDGET] -= excess
        records[record + _AHEAD], is_kept[k], has_failed = accepted + 2, -(end - start == 1), True
