"""Divides a batch into chunks: runs of whole rows, or parts of one long row."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from gputok.engine.cuts import Cuts
from gputok.engine.rows import COUNT, WEIGHT, HostRows, narrowed, rows_of_entries, seek_cuts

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
        return rows_of_entries(self.rows.entries()[self.first : self.stop].copy(), self.rows.owner)


def divide(rows: HostRows, weight: int, cuts: Callable[[], Cuts] | None) -> Iterator[Chunk]:
    """Chunks of about `weight`, and under twice that unless a row is longer and cannot be cut."""
    entries = rows.entries()
    ends = entries[:, WEIGHT]
    heavy = np.flatnonzero(entries[:, COUNT] >= weight)
    even = np.searchsorted(ends, np.arange(weight, rows.weight, weight), "right")
    for first, stop in pairwise(np.unique(np.concatenate([[0, rows.size], even, heavy, heavy + 1])).tolist()):
        chunk = Chunk(rows, first, stop, int(ends[stop - 1] - (ends[first - 1] if first else 0)))
        if chunk.weight >= 2 * weight and cuts and cuts().resumable:
            yield from _parts(chunk, weight, cuts())
        else:
            yield chunk


def _parts(chunk: Chunk, weight: int, cuts: Cuts) -> Iterator[Chunk]:
    count = chunk.weight - 1
    places = np.arange(weight, count - weight // 2, weight)
    found = _seek(
        chunk.rows, cuts, np.full(len(places), chunk.first), places, 1, min(_CUT_REACH, weight // 2)
    )
    stops = np.append(found[found > 0], count)
    starts = np.append(0, stops[:-1] - 1)
    entry = chunk.rows.entries()[[chunk.first] * len(stops)]
    parts = rows_of_entries(narrowed(entry, starts, stops), chunk.rows.owner)
    for k, size in enumerate((stops - starts).tolist()):
        yield Chunk(parts, k, k + 1, size + 1, opens=k == 0, closes=k + 1 == len(stops))


def shorten(rows: HostRows, cuts: Cuts, units: int, keep_end: bool) -> tuple[HostRows, np.ndarray]:
    """Keeps a little over `units` of each much longer row. Also returns which rows those are."""
    entries = rows.entries()
    long = np.flatnonzero(entries[:, COUNT] > units + units // 4)
    counts = entries[long, COUNT]
    places = counts - units if keep_end else np.full(len(long), units)
    found = _seek(rows, cuts, long, places, -1 if keep_end else 1, _CUT_REACH + units)
    long, counts, found = long[found > 0], counts[found > 0], found[found > 0]
    starts, stops = (found - 1, counts) if keep_end else (0, found)
    entries = entries.copy()
    entries[long] = narrowed(entries[long], starts, stops)
    return rows_of_entries(entries, rows.owner), long


def _seek(
    rows: HostRows, cuts: Cuts, which: np.ndarray, places: np.ndarray, step: int, reach: int
) -> np.ndarray:
    seek_cuts(rows.table, cuts, torch.from_numpy(which), torch.from_numpy(places), len(which), step, reach)
    return places
