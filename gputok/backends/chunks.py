"""Divides a batch into chunks: runs of whole rows, or parts of one long row."""

import ctypes
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.interface import Backend
from gputok.backends.request import NO_LIMIT, Frame, Request
from gputok.compile.cuts import Cuts
from gputok.inputs.rows import ADDRESS, COUNT, ENTRY, WEIGHT, WIDTH, HostRows
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, device, host_memory
from gputok.spec import FIRST_TEXT

_CUT_REACH = 1 << 12  # Text with no cut in so many characters is unlikely to have one soon.


class Chunk(NamedTuple):
    rows: HostRows
    first: int
    stop: int
    weight: int
    opens: bool = True  # Otherwise it continues a row, and starts with the letter before its cut.
    closes: bool = True

    def own_rows(self) -> HostRows:
        if (self.first, self.stop) == (0, self.rows.size):
            return self.rows
        return self.rows.with_entries(self.rows.entries()[self.first : self.stop].copy())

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


def whole(rows: HostRows) -> Chunk:
    return Chunk(rows, 0, rows.size, rows.weight)


def divide(backend: Backend, rows: HostRows, weight: int, request: Request, frame: Frame) -> Iterator[Chunk]:
    """Chunks of about `weight`, and under twice that unless a row is longer and cannot be cut."""
    may_cut = not request.is_aligned and frame.limit == NO_LIMIT
    entries = rows.entries()
    ends = entries[:, WEIGHT]
    heavy = np.flatnonzero(entries[:, COUNT] >= weight)
    even = np.searchsorted(ends, np.arange(weight, rows.weight, weight), "right")
    for first, stop in pairwise(np.unique(np.concatenate([[0, rows.size], even, heavy, heavy + 1])).tolist()):
        chunk = Chunk(rows, first, stop, int(ends[stop - 1] - (ends[first - 1] if first else 0)))
        if chunk.weight >= 2 * weight and may_cut and backend.compiled.cuts.resumable:
            yield from _parts(chunk, weight, backend.compiled.cuts)
        else:
            yield chunk


def _parts(chunk: Chunk, weight: int, cuts: Cuts) -> Iterator[Chunk]:
    count = chunk.weight - 1
    places = np.arange(weight, count - weight // 2, weight)
    reach = min(_CUT_REACH, weight // 2)
    seek_cuts(chunk.rows.table, cuts, chunk.first, torch.from_numpy(places), len(places), reach)
    stops = np.append(places[places > 0], count)
    starts = np.append(0, stops[:-1] - 1)
    entry = chunk.rows.entries()[[chunk.first] * len(stops)]
    parts = chunk.rows.with_entries(_narrowed(entry, starts, stops))
    for k, size in enumerate((stops - starts).tolist()):
        yield Chunk(parts, k, k + 1, size + 1, opens=k == 0, closes=k + 1 == len(stops))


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
    return 0 <= unit - 0x61 < 26 and letters >> unit - 0x61 & 1 != 0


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
