"""Decodes rows of ids to a `Text`, on one device.

A table does all of nearly every decoder. What is left of the others is done here, a step at a time, on
tokens that lie end to end in tensors.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gputok.backends.decoding import DecodeDriver, ItemJob
from gputok.decoders.steps import CLEAN_UPS
from gputok.decoders.tables import Tabulated, table_of_bytes
from gputok.errors import IncompleteSequenceError, InvalidValueError
from gputok.inputs.text import Text
from gputok.limits import IGNORED_ID
from gputok.spec import DecoderStep, Pattern, Replace, Step
from gputok.stages.decoding import edits
from gputok.stages.decoding.edits import Edit, EditJob, needle
from gputok.stages.decoding.gather import (
    EACH_FRAGMENT,
    EACH_TOKEN_OF_RUN,
    UNKNOWN,
    Gather,
    IdRows,
    TokenTable,
)

_NO_PREFIX = b"\xff"  # No token begins with this.


class Decoded(NamedTuple):
    """Rows of valid UTF-8."""

    data: torch.Tensor
    offsets: torch.Tensor
    ends: torch.Tensor | None  # If asked for: where each cell's text starts, and where the last one's ends.


class _Tokens(NamedTuple):
    data: torch.Tensor
    offsets: torch.Tensor  # Of each token in `data`.
    rows: torch.Tensor  # Of each row among the tokens.
    ends: torch.Tensor | None  # As in `Decoded`.

    @property
    def sizes(self) -> torch.Tensor:
        return self.offsets.diff()

    @property
    def opens_row(self) -> torch.Tensor:
        return torch.zeros_like(self.offsets, dtype=torch.bool).index_fill_(0, self.rows, True)

    def fused(self) -> "_Tokens":
        rows = torch.arange(len(self.rows), device=self.rows.device)
        return self._replace(offsets=self.offsets[self.rows], rows=rows)

    def keeping(self, is_kept: torch.Tensor) -> "_Tokens":
        """Each token that is not kept gives its bytes, if it has any, to the one before."""
        before = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))
        offsets = torch.cat([self.offsets[:-1][is_kept], self.offsets[-1:]])
        return self._replace(offsets=offsets, rows=before[self.rows])


def unknown_id_error(index: int, size: int, row: int | None) -> InvalidValueError:
    subject = "Cannot decode" if row is None else "Row {row} has"
    return InvalidValueError(
        f"{subject} the id {index}, which is not in this vocabulary of size {size}. "
        'Pass unknown_ids="skip" to leave such ids out.',
        row=row,
    )


def incomplete_error(row: int) -> IncompleteSequenceError:
    return IncompleteSequenceError(
        'The ids of row {row} stop inside a character. Pass errors="replace", or use decode_stream.', row=row
    )


def edits_of(step: DecoderStep) -> list[Edit]:
    """In their order. A pattern that is no plain string has none, since it runs as a normaliser does."""

    def replace(old: str, new: str, first: bool = False, last: bool = False) -> Edit:
        return edits.ReplaceString(needle(old.encode()), needle(new.encode()), first, last)

    clean_ups = [replace(old, new) for old, new in CLEAN_UPS]
    match step:
        case ("spaced", _):
            return [edits.SpaceWords(needle(_NO_PREFIX))]
        case ("word_piece", (str(prefix), bool(cleans))):
            return [edits.SpaceWords(needle(prefix.encode())), *clean_ups * cleans]
        case ("metaspace", (str(mark), bool(prepends))):
            return [replace(mark, " ", first=prepends)]
        case ("word_suffix", (str(suffix),)):
            return [replace(suffix, " ", last=True)]
        case ("replace", (Pattern(old, "literal"), str(new))):
            return [replace(old, new)]
        case ("strip", (str(char), int(left), int(right))):
            return [edits.StripEnds(needle(char.encode()), min(left, 1 << 62), min(right, 1 << 62))]
        case ("ctc", (str(pad), str(delimiter), bool(cleans))):
            return [edits.EmptyRepeats(), replace(pad, ""), *[*clean_ups, replace(delimiter, " ")] * cleans]
        case ("byte_level", _):
            return [edits.build_read_byte_chars()]
        case ("byte_fallback", _):
            return [edits.build_read_byte_tokens()]
    return []


def _as_normalizer(step: DecoderStep) -> tuple[Step, ...]:
    match step:
        case ("replace", (Pattern() as pattern, str(content))) if pattern.dialect != "literal":
            return (Replace(pattern, content),)
    return ()


class BatchDecoder:
    """A decoder's tables on one device. Any number of threads may call it."""

    def __init__(self, tabulated: Tabulated, driver: DecodeDriver) -> None:
        self.tabulated, self.driver = tabulated, driver
        self.table = driver.tables(tabulated.table)
        self._steps = [(step, list(map(driver.tables, edits_of(step)))) for step in tabulated.steps_left]

    def decode(self, rows: IdRows, skipped: int, is_strict: bool, with_ends: bool = False) -> Decoded:
        """The offsets must run from 0 to the number of cells."""
        is_fused = self.tabulated.is_fused
        data, offsets, ends, unknown, faulty = self.driver.gather(
            Gather(self.table, rows, skipped), with_ends or not is_fused
        )
        if unknown is not None:
            row = int(torch.searchsorted(rows.offsets, unknown, right=True)) - 1
            raise unknown_id_error(int(rows.ids[unknown]), self.table.size, row)
        if is_strict and faulty is not None:
            raise incomplete_error(faulty)
        if self.tabulated.is_complete:
            return Decoded(data, offsets, ends)

        if is_fused:
            tokens = _Tokens(data, offsets, torch.arange(len(offsets), device=offsets.device), ends)
        else:
            assert ends is not None
            tokens = _Tokens(data, ends, rows.offsets, ends if with_ends else None)
            tokens = tokens.keeping(self._is_token(rows, skipped))
        for step, own_edits in self._steps:
            tokens = self._apply(step, own_edits, tokens, is_strict)
        tokens = tokens.fused()
        if self.tabulated.denormalizer:
            tokens = self._normalized(self.tabulated.denormalizer, tokens)
        if tokens.ends is not None:  # Text that a step made from nothing could seem to be the next row's.
            tokens.ends[rows.offsets] = tokens.offsets
        return Decoded(tokens.data, tokens.offsets, tokens.ends)

    def jobs(self) -> list[ItemJob]:
        """One of each type that `decode` can run."""
        text, words = self.table.data, self.table.entries
        kinds = {type(edit): edit for _, own_edits in self._steps for edit in own_edits}
        return [EditJob(edit, text, words, text, text, words, words, 0, 0) for edit in kinds.values()]

    def normalizers(self) -> list[tuple[Step, ...]]:
        """The steps that `decode` runs as a normaliser's."""
        found = [*(_as_normalizer(step) for step in self.tabulated.steps_left), self.tabulated.denormalizer]
        return list(filter(None, found))

    def _is_token(self, rows: IdRows, skipped: int) -> torch.Tensor:
        size = self.table.size
        indices = rows.ids.masked_fill((rows.ids < 0) | (rows.ids >= size), size)
        is_token = ((self.table.entries[indices] & (skipped | UNKNOWN)) == 0) & (rows.ids != IGNORED_ID)
        return is_token & (rows.mask != 0) if rows.has_mask else is_token

    def _apply(
        self, step: DecoderStep, own_edits: Sequence[Edit], tokens: _Tokens, is_strict: bool
    ) -> _Tokens:
        match step:
            case ("fuse", _):
                return tokens.fused()
            case ("replace", _) if normalizer := _as_normalizer(step):
                return self._normalized(normalizer, tokens)
            case ("byte_level", _):
                return self._repaired(self._edited(tokens, own_edits[0]).fused(), EACH_FRAGMENT, is_strict)[0]
            case ("byte_fallback", _):
                return self._with_runs_joined(tokens, self._edited(tokens, own_edits[0]), is_strict)
            case ("ctc", _):
                edited = self._edited(tokens, own_edits[0])
                is_empty = tokens.sizes == 0
                repeats_empty = is_empty & is_empty.roll(1) & ~tokens.opens_row[:-1]
                tokens = edited.keeping((edited.sizes == tokens.sizes) & ~repeats_empty)
                tokens = functools.reduce(self._edited, own_edits[1:], tokens)
                return tokens.keeping(tokens.sizes > 0)
        return functools.reduce(self._edited, own_edits, tokens)

    def _edited(self, tokens: _Tokens, edit: Edit) -> _Tokens:
        driver, data, count = self.driver, tokens.data, len(tokens.offsets) - 1
        offsets, opens_row = torch.zeros_like(tokens.offsets), tokens.opens_row.view(torch.uint8)
        job = EditJob(edit, data, tokens.offsets, opens_row, data, offsets, offsets, False, False)
        driver.for_each(count, job, len(data))
        (size,) = driver.read(offsets.cumsum_(0)[-1:])
        origins = offsets if tokens.ends is None else driver.empty(size, torch.int64)
        job = job._replace(new_data=driver.empty(size, torch.uint8), origins=origins, writes=True)
        driver.for_each(count, job._replace(has_origins=tokens.ends is not None), len(data))
        ends = None if tokens.ends is None else torch.searchsorted(origins, tokens.ends)
        return _Tokens(job.new_data, offsets, tokens.rows, ends)

    def _normalized(self, steps: tuple[Step, ...], tokens: _Tokens) -> _Tokens:
        text, origins = self.driver.normalize(steps, Text(tokens.data, tokens.offsets))
        ends = None if tokens.ends is None else torch.searchsorted(origins.long().cummax(0)[0], tokens.ends)
        return _Tokens(text.data, text.offsets, tokens.rows, ends)

    def _with_runs_joined(self, spelt: _Tokens, tokens: _Tokens, is_strict: bool) -> _Tokens:
        """A run of byte tokens becomes one token, unless it is faulty. Then each is a U+FFFD of its own."""
        is_byte = tokens.sizes != spelt.sizes
        continues = is_byte & is_byte.roll(1) & ~tokens.opens_row[:-1]
        repaired, moved = self._repaired(tokens.keeping(~continues), EACH_TOKEN_OF_RUN, is_strict)
        tokens = repaired._replace(offsets=moved[tokens.offsets], rows=tokens.rows)
        return tokens.keeping(~continues | (tokens.sizes > 1))

    def _repaired(self, tokens: _Tokens, replaces: int, is_strict: bool) -> tuple[_Tokens, torch.Tensor]:
        """Makes each token UTF-8. Also gives the new place of each byte."""
        data, count = tokens.data, len(tokens.offsets) - 1
        rows = IdRows(data.long(), tokens.offsets, data, False, count, len(data))
        table = self._byte_tables[replaces]
        data, offsets, moved, _, faulty = self.driver.gather(Gather(table, rows, UNKNOWN), True)
        if is_strict and faulty is not None:
            raise incomplete_error(int(torch.searchsorted(tokens.rows, faulty, right=True)) - 1)
        assert moved is not None
        return _Tokens(data, offsets, tokens.rows, None if tokens.ends is None else moved[tokens.ends]), moved

    @functools.cached_property
    def _byte_tables(self) -> dict[int, TokenTable]:
        return {kind: self.driver.tables(table_of_bytes(kind)) for kind in (EACH_FRAGMENT, EACH_TOKEN_OF_RUN)}
