"""Decides which tokens of which text go into each row: words, pairs, truncation and windows.

Nothing is moved here. Only the starts and ends change, by tensor operations on their device.
"""

from collections.abc import Sequence, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch

from gputok.backends.request import NO_LIMIT, WORD_IDS, Tokens
from gputok.collate.options import Plan
from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.inputs.containers import as_list
from gputok.structures.tensors import ends_of


def rows_of_words(rows: Any) -> Sequence[Any]:
    """One list of words is one row."""
    rows = as_list(rows)
    return [rows] if rows and isinstance(rows[0], str) else rows


def flatten_words(rows: Sequence[Any]) -> tuple[tuple[str, ...], np.ndarray]:
    """All the words, and where each row's start among them. The words are checked as they are read."""
    if not set(map(type, rows)) <= {list, tuple}:
        for number, row in enumerate(rows):
            if isinstance(row, str) or not isinstance(row, Sized):
                raise InvalidTypeError(
                    f"With is_split_into_words, row {{row}} must be a list of strings: {row!r:.60}",
                    row=number,
                )
    return tuple(chain.from_iterable(rows)), ends_of(list(map(len, rows)))


def group_words(words: Tokens, bounds: np.ndarray, numbers_them: bool) -> Tokens:
    """Rows from words, whose tokens must lie end to end. With `numbers_them` they get word ids."""
    firsts = torch.from_numpy(bounds).to(words.ids.device)
    edges = torch.cat([words.starts.new_zeros(1), words.ends[: words.rows]])
    offsets, columns = edges[firsts], dict(words.columns)
    if numbers_them:  # A count that goes up at each word, and back to zero at each row.
        steps = torch.zeros(len(words.ids) + 1, dtype=torch.int32, device=firsts.device)
        steps.index_add_(0, edges[1:], steps.new_ones(1).expand(words.rows))
        steps.index_add_(0, offsets[1:], -firsts.diff().int())
        columns[WORD_IDS] = steps.cumsum_(0)[:-1]
    return Tokens(words.ids, offsets[:-1], offsets[1:], len(offsets) - 1, None, columns)


def side_by_side(first: Tokens, second: Tokens) -> Tokens:
    """One `Tokens` whose second half holds the second text of each pair."""
    if first.rows != second.rows:
        raise InvalidValueError(
            f"text has {first.rows} rows but text_pair has {second.rows}. They must be as many."
        )
    shift = len(first.ids)
    return Tokens(
        ids=torch.cat([first.ids, second.ids]),
        starts=torch.cat([first.starts, second.starts + shift]),
        ends=torch.cat([first.ends, second.ends + shift]),
        rows=first.rows,
        columns={name: torch.cat([values, second.columns[name]]) for name, values in first.columns.items()},
    )


def fit(tokens: Tokens, plan: Plan) -> tuple[Tokens, torch.Tensor | None]:
    """Truncates, or cuts into windows. With those, also returns the input row that each is from."""
    samples = torch.arange(tokens.rows, device=tokens.ids.device) if plan.has_windows else None
    if plan.budget == NO_LIMIT:
        return tokens, samples
    starts, ends = (edges.view(1 + plan.pair, tokens.rows) for edges in (tokens.starts, tokens.ends))
    lengths = ends - starts
    kept, skipped = _shares(lengths, plan), torch.zeros_like(lengths)
    if plan.has_windows:
        samples, skipped = _windows(lengths, kept, plan.stride)
        starts, ends, kept = starts[:, samples], ends[:, samples], kept[:, samples]
    if plan.frame.keep_end:
        starts, ends = torch.maximum(starts, ends - skipped - kept), ends - skipped
    else:
        starts, ends = starts + skipped, torch.minimum(ends, starts + skipped + kept)
    return Tokens(tokens.ids, starts.ravel(), ends.ravel(), starts.shape[1], None, tokens.columns), samples


def _shares(lengths: torch.Tensor, plan: Plan) -> torch.Tensor:
    """[text, row]: how many tokens of each text fit in a row."""
    budget = plan.budget
    if not plan.pair or not budget:
        return lengths.clamp(max=budget)
    first, second = lengths
    if plan.strategy == "longest_first":
        # Half each, with an odd token for the longer; but the other's spare space is free to use.
        half = (budget + (first > second)) // 2
        first = torch.minimum(first, torch.maximum(half, budget - second))
        return torch.stack([first, torch.minimum(second, budget - first)])
    cut = int(plan.strategy == "only_second")
    kept = lengths.clone()
    kept[cut] = torch.minimum(lengths[cut], budget - lengths[1 - cut])
    _refuse_any(
        (kept[cut] < 1) & (first + second > budget),
        f"the text that {plan.strategy!r} keeps whole leaves no room for the other. "
        'Raise max_length, or use truncation="longest_first".',
    )
    return kept


def _windows(lengths: torch.Tensor, kept: torch.Tensor, stride: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each window's input row, and [text, window]: how many tokens come before it."""
    spare, step = lengths - kept, kept - stride
    _refuse_any(
        ((spare > 0) & (step < 1)).any(0),
        f"a window has no more than stride={stride} tokens of a text. Lower stride or raise max_length.",
    )
    counts = 1 - (-spare // step.clamp(min=1))
    totals = counts.prod(0)
    samples = torch.repeat_interleave(totals)
    number = torch.arange(len(samples), device=samples.device) - (totals.cumsum(0) - totals)[samples]
    if len(lengths) == 1:
        return samples, number * step[:, samples]
    # The reference's order: (0, 0), then (1, 0), (1, 1)... (2, 0)..., and last (0, 1), (0, 2)...
    total, seconds = totals[samples], counts[1, samples]
    cell = torch.where(number > total - seconds, number - total + seconds, number + seconds - 1) * (
        number > 0
    )
    return samples, torch.stack([cell // seconds, cell % seconds]) * step[:, samples]


def _refuse_any(faulty: torch.Tensor, problem: str) -> None:
    if faulty.any():
        raise InvalidValueError(f"In row {{row}}, {problem}", row=int(faulty.nonzero()[0]))
