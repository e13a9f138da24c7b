"""Groups rows of about one length into padded batches, under a budget of cells.

With `max_tokens=12`, rows of 6, 2, 5, 2, 14 and 1 tokens give batches of [14], [6, 5] and [2, 2, 1].
"""

import bisect
from collections.abc import Iterator, Sized
from itertools import groupby
from typing import cast

import numpy as np
import torch

from gputok.batch import Batch
from gputok.collate.encoder import Encoder
from gputok.collate.layouts import FittedRows
from gputok.collate.options import Plan
from gputok.errors import check_count
from gputok.inputs.batching import batched
from gputok.inputs.containers import as_list, is_arrow
from gputok.inputs.text import Text, Texts
from gputok.limits import MAX_PADDED_CELLS
from gputok.structures.tensors import ends_of

# A batch ends early rather than be more padding than this. A few cells cost less than another batch does.
_PADDING_SHARE, _PADDING_CELLS = 0.04, 256
_CELLS_AT_ONCE = 1 << 16


def length_batches(
    encoder: Encoder,
    texts: Texts,
    pairs: Texts | None,
    max_tokens: int,
    plan: Plan,
    generator: torch.Generator | None,
) -> Iterator[tuple[torch.Tensor, Batch]]:
    """Everything is tokenized at once, and each batch is padded when it is asked for."""
    max_tokens = min(check_count("max_tokens", max_tokens, least=1), MAX_PADDED_CELLS)
    if isinstance(texts, str) and pairs is not None and not isinstance(pairs, str):
        pairs = pairs if isinstance(pairs, Text) or is_arrow(pairs) else as_list(pairs)
        texts = [texts] * len(cast(Sized, pairs))
    return _padded(encoder.fitted(texts, pairs, plan, generator), max_tokens)


def _padded(rows: FittedRows, max_tokens: int) -> Iterator[tuple[torch.Tensor, Batch]]:
    plan, lengths = rows.plan, rows.lengths().cpu().numpy()
    order = _longest_first(lengths)
    lengths, rows = lengths[order], rows.take(order)
    indices = torch.from_numpy(order) if rows.samples is None else rows.samples.cpu().long()
    widths = np.maximum(lengths, plan.width if plan.padding == "max_length" else 0)
    is_exact = plan.padding == "do_not_pad"
    widths = widths if is_exact else -(-widths // plan.multiple) * plan.multiple
    # Neighbouring batches of one width are padded together, to spread Python's cost.
    for width, alike in groupby(_bounds(widths, max_tokens, is_exact), lambda bounds: int(widths[bounds[0]])):
        for group in batched(alike, _CELLS_AT_ONCE // max(width, 1), lambda bounds: bounds[1] - bounds[0]):
            first, last = group[0][0], group[-1][1]
            padded = _between(rows, first, last, int(lengths[first])).padded()
            for start, stop in group:
                part = slice(start - first, stop - first)
                yield (
                    indices[start:stop],
                    padded
                    if len(group) == 1
                    else Batch({name: value[part] for name, value in padded.items()}),
                )


def _between(rows: FittedRows, start: int, stop: int, longest: int) -> FittedRows:
    """With the length of the longest known, they are padded without waiting for the device."""
    tokens, samples = rows.tokens, None if rows.samples is None else rows.samples[start:stop]
    starts, ends = (
        edges.view(2, -1)[:, start:stop].contiguous().view(-1) if rows.plan.pair else edges[start:stop]
        for edges in (tokens.starts, tokens.ends)
    )
    longest -= len(rows.plan.frame.slots) - 1
    return rows._replace(
        tokens=tokens._replace(starts=starts, ends=ends, rows=stop - start, longest=longest), samples=samples
    )


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    """Stable. NumPy sorts values of up to 16 bits in linear time, so they are made as narrow as can be."""
    longest = lengths.max(initial=0)
    return np.argsort((longest - lengths).astype(np.min_scalar_type(longest)), kind="stable")


def _bounds(widths: np.ndarray, max_tokens: int, is_exact: bool) -> Iterator[tuple[int, int]]:
    """The first row and the stop of each batch. `widths` never rise, so the padding's share never falls."""
    totals, start = ends_of(widths), 0

    def pads_too_much(stop: int) -> bool:
        cells = (stop - start) * int(widths[start])
        padding = cells - int(totals[stop] - totals[start])
        return padding > (0 if is_exact else max(_PADDING_SHARE * cells, _PADDING_CELLS))

    while start < len(widths):
        stop = min(start + max(max_tokens // max(int(widths[start]), 1), 1), len(widths))
        if pads_too_much(stop):
            stop = bisect.bisect_left(range(stop), True, start + 1, key=pads_too_much) - 1
        yield start, stop
        start = stop
