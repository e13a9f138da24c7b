"""Divides a batch into chunks: runs of whole rows, or parts of one long row."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from gputok.compile.cuts import Cuts
from gputok.inputs.rows import (
    COUNT,
    ENTRY,
    WEIGHT,
    HostRows,
    narrowed,
    rows_of_entries,
    seek_cuts,
    shorten_rows,
)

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
    reach = min(_CUT_REACH, weight // 2)
    seek_cuts(chunk.rows.table, cuts, chunk.first, torch.from_numpy(places), len(places), reach)
    stops = np.append(places[places > 0], count)
    starts = np.append(0, stops[:-1] - 1)
    entry = chunk.rows.entries()[[chunk.first] * len(stops)]
    parts = rows_of_entries(narrowed(entry, starts, stops), chunk.rows.owner)
    for k, size in enumerate((stops - starts).tolist()):
        yield Chunk(parts, k, k + 1, size + 1, opens=k == 0, closes=k + 1 == len(stops))


def shorten(rows: HostRows, cuts: Cuts, units: int, keep_end: bool) -> tuple[HostRows, np.ndarray]:
    """Keeps a little over `units` of each much longer row. Also returns which rows those are."""
    end = ENTRY * rows.size
    out = np.empty(end + 2 + rows.size, np.int64)
    table = torch.from_numpy(out)
    shorten_rows(rows.table, rows.size, cuts, units, _CUT_REACH + units, keep_end, table)
    weight, count = out.data[end : end + 2]
    return HostRows(table, rows.size, weight, rows.owner), out[end + 2 : end + 2 + count]
