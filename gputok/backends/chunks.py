"""Divides a batch into chunks: runs of whole rows, or parts of one long row."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.interface import Backend
from gputok.backends.request import NO_LIMIT, OFFSETS, WORD_IDS, Frame, Request, Tokens
from gputok.compile.cuts import Cuts
from gputok.inputs.batching import batch_bounds
from gputok.inputs.rows import ADDRESS, COUNT, ENTRY, UTF8, WEIGHT, WIDTH, HostRows
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, device, host_memory
from gputok.spec import FIRST_TEXT
from gputok.stages import utf8
from gputok.structures.tensors import ends_of

_CUT_REACH = 1 << 12  # Text with no cut in so many characters is unlikely to have one soon.


class Chunk(NamedTuple):
    rows: HostRows
    first: int
    stop: int
    weight: int
    opens: bool = True  # Otherwise it continues a row, and starts with the letter before its cut.
    closes: bool = True
    first_char: int = 0  # Where it starts in its row, if offsets are wanted.

    def position(self) -> int:
        """The weight of the rows before it."""
        return int(self.rows.entries()[self.first - 1, WEIGHT]) if self.first else 0

    def own_frame(self, frame: Frame, backend: Backend) -> Frame:
        """A part of a row gets only its own end of the template."""
        if self.opens and self.closes:
            return frame
        text = [slot.id for slot in frame.slots].index(FIRST_TEXT)
        slots = frame.slots[0 if self.opens else text : None if self.closes else text + 1]
        if self.opens:
            return Frame(slots)
        letter = ctypes.c_uint8.from_address(int(self.rows.entries()[self.first, ADDRESS])).value
        return Frame(slots, skip=backend.letter_sizes[letter - ord("a")])


class PartNumbering:
    """Takes chunks in order, and makes the offsets and word ids of a row's parts go on from each other."""

    def __init__(self) -> None:
        self._last_word = 0

    def shifts(self, chunk: Chunk, tokens: Tokens, frame: Frame) -> dict[str, int]:
        """What to add to each column. A part's spare letter ends the last word of the part before."""
        if chunk.opens and chunk.closes:
            return {}
        shift, words = 0, tokens.columns.get(WORD_IDS)
        if words is not None:
            shift = 0 if chunk.opens else self._last_word - int(words[frame.skip - 1])
            self._last_word = 0 if chunk.closes else shift + int(words[int(tokens.ends[0]) - 1])
        return {OFFSETS: chunk.first_char, WORD_IDS: shift}


def whole(rows: HostRows) -> Chunk:
    return Chunk(rows, 0, rows.size, rows.weight)


def divide(backend: Backend, rows: HostRows, weight: int, request: Request, frame: Frame) -> Iterator[Chunk]:
    """Chunks of about `weight`, and under twice that unless a row is longer and cannot be cut."""
    ends = rows.entries()[:, WEIGHT]
    for first, stop in batch_bounds(ends, weight):
        chunk = Chunk(rows, first, stop, int(ends[stop - 1] - (ends[first - 1] if first else 0)))
        if chunk.weight >= 2 * weight and frame.limit == NO_LIMIT and _can_resume(backend, request):
            yield from _parts(chunk, weight, backend.pipeline.cuts, request.offsets)
        else:
            yield chunk


def _can_resume(backend: Backend, request: Request) -> bool:
    """Words are numbered on from the tokens of the letter before a cut, so it must have some."""
    cuts = backend.pipeline.cuts
    if not (cuts.resumable and request.may_cut) or request.sampling is not None:
        return False
    return not request.word_ids or bool(cuts.keeps_letters and all(backend.letter_sizes))


def _parts(chunk: Chunk, weight: int, cuts: Cuts, counts_chars: bool) -> Iterator[Chunk]:
    count = chunk.weight - 1
    places = np.arange(weight, count - weight // 2, weight)
    reach = min(_CUT_REACH, weight // 2)
    seek_cuts(chunk.rows.table, cuts, chunk.first, torch.from_numpy(places), len(places), reach)
    stops = np.append(places[places > 0], count)
    starts = np.append(0, stops[:-1] - 1)
    entry = chunk.rows.entries()[[chunk.first] * len(stops)]
    parts = chunk.rows.with_entries(_narrowed(entry, starts, stops))
    firsts = ends_of(count_chars(parts.entries()) - 1) if counts_chars else starts
    for k, (size, first) in enumerate(zip((stops - starts).tolist(), firsts.tolist())):
        yield Chunk(parts, k, k + 1, size + 1, k == 0, k + 1 == len(stops), first)


def shorten(rows: HostRows, cuts: Cuts, units: int, keep_end: bool) -> tuple[HostRows, np.ndarray]:
    """Keeps a little over `units` of each much longer row. Also returns which rows those are."""
    end = ENTRY * rows.size
    out = np.empty(end + 2 + rows.size, np.int64)
    table = torch.from_numpy(out)
    shorten_rows(rows.table, rows.size, cuts, units, _CUT_REACH + units, keep_end, table)
    weight, count = out.data[end : end + 2]
    return rows._replace(table=table, weight=weight), out[end + 2 : end + 2 + count]


@device
def _unit(table: I64, entry: int, index: int) -> int:
    address, width = table[entry + ADDRESS], table[entry + WIDTH]
    if width < 2:
        return host_memory(address, 1)[index]
    return host_memory(address, 2)[index] if width == 2 else host_memory(address, 4)[index]


@device
def _is_among(letters: int, unit: int) -> bool:
    return 0 <= unit - 0x61 < 26 and (letters >> (unit - 0x61)) & 1 != 0


@device
def _nearest_cut(table: I64, entry: int, cuts: Cuts, at: int, step: int, reach: int) -> int:
    """Goes along a row, by `step`, to a cut's space; or gives -1 if none is within reach."""
    stop = at + step * reach
    while at != stop and 0 < at < table[entry + COUNT] - 2:
        if (
            _unit(table, entry, at) == 0x20
            and _is_among(cuts.before, _unit(table, entry, at - 1))
            and _is_among(cuts.after, _unit(table, entry, at + 1))
            and _is_among(-1, _unit(table, entry, at + 2))
        ):
            return at
        at += step
    return -1


def count_chars(entries: np.ndarray) -> np.ndarray:
    """The characters in each of some rows, or parts of rows."""
    counts = entries[:, COUNT].copy()
    if (entries[:, WIDTH] == UTF8).any():
        count_utf8_chars(torch.from_numpy(entries.ravel()), len(entries), torch.from_numpy(counts))
    return counts


@Kernel
def count_utf8_chars(item: int, table: I64, rows: int, counts: I64) -> None:
    for row in range(rows):
        data, inner = host_memory(table[ENTRY * row + ADDRESS], 1), 0
        for k in range(counts[row] if table[ENTRY * row + WIDTH] == UTF8 else 0):
            inner += utf8.is_continuation(data[k])
        counts[row] -= inner


@Kernel
def seek_cuts(item: int, table: I64, cuts: Cuts, row: int, places: I64, count: int, reach: int) -> None:
    """Moves each place in the row on to its nearest cut."""
    for k in range(count):
        places[k] = _nearest_cut(table, ENTRY * row, cuts, places[k], 1, reach)


@Kernel
def shorten_rows(
    item: int, table: I64, count: int, cuts: Cuts, units: int, reach: int, keep_end: int, out: I64
) -> None:
    """Fills `out` with the new table, its total weight, how many rows were cut, and which."""
    weight, listed = 0, 0
    for row in range(count):
        entry = ENTRY * row
        start, stop, width = 0, table[entry + COUNT], table[entry + WIDTH]
        if stop > units + units // 4:
            cut = _nearest_cut(
                table, entry, cuts, stop - units if keep_end else units, 1 - 2 * keep_end, reach
            )
            if cut > 0:
                start, stop = (cut - 1, stop) if keep_end else (0, cut)
                out[ENTRY * count + 2 + listed], listed = row, listed + 1
        weight += stop - start + 1
        out[entry + ADDRESS], out[entry + WIDTH] = table[entry + ADDRESS] + start * max(width, 1), width
        out[entry + COUNT], out[entry + WEIGHT] = stop - start, weight
    out[ENTRY * count], out[ENTRY * count + 1] = weight, listed


def _narrowed(entries: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Entries for the units [start, stop) of each row."""
    parts = entries.copy()
    parts[:, ADDRESS] += starts * np.maximum(entries[:, WIDTH], 1)
    parts[:, COUNT] = stops - starts
    return parts
