"""Learns merges: again and again, the commonest pair of neighbours becomes a token.

low ×5  lower ×2      (l, o) occurs 7 times, and so does (o, w)
lo w    lo w e r      of equals, tokenizers takes the pair with the smaller ids
low     low e r
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from gputok.backends.cpu.program import Launcher, Program
from gputok.limits import MAX_TOKEN_BYTES
from gputok.structures.tensors import ends_of
from gputok.training.cells import Cells
from gputok.training.pairs import (
    BEST,
    INDEX_WORDS,
    IS_FULL,
    TALLY,
    PairIndex,
    count_tokens,
    find_best,
    index_pairs,
    merge_best,
)
from gputok.training.queue import ENTRY, FLOOR_COUNT, FLOOR_PAIR, NO_PAIR, QUEUE_WORDS, PairQueue, halves_of

QUEUED_PER_MERGE = 4  # With fewer, the queue often runs dry and has to be filled again.
WIDE_FROM = 1 << 31  # So many cells need 64-bit places.
_REPORT_EVERY = 256


@dataclass
class Learnt:
    """A vocabulary as it grows."""

    prefix: str = ""  # Marks a token that continues a word. A merge drops it from its right half.
    tokens: list[str] = field(default_factory=list)
    ids: dict[str, int] = field(default_factory=dict)
    merges: list[tuple[int, int]] = field(default_factory=list)

    def add(self, token: str) -> int:
        """The token's id, which is the next one free if it is new."""
        if (index := self.ids.setdefault(token, len(self.tokens))) == len(self.tokens):
            self.tokens.append(token)
        return index

    def add_all(self, tokens: Iterable[str]) -> list[int]:
        return [self.add(token) for token in tokens]

    def joined(self, left: int, right: int) -> str:
        return self.tokens[left] + self.tokens[right].removeprefix(self.prefix)


def learn_merges(
    learnt: Learnt,
    cells: Cells,
    size: int,
    min_frequency: int,
    launcher: Launcher,
    report: Callable[[int], None],
) -> None:
    """Merges until there are `size` tokens, or no pair occurs `min_frequency` times."""
    too_long: set[tuple[int, int]] = set()
    has_more = True
    while has_more and len(learnt.tokens) < size:
        # Every merge uses up a cell, which bounds the memory whatever size is asked for.
        wanted = min(size - len(learnt.tokens), cells.size)
        merger = _Merger(cells, len(learnt.tokens), wanted, len(too_long), min_frequency, launcher)
        has_more = _merge_while_indexed(merger, learnt, size, too_long, report)
        del merger  # Before the next takes as much memory again.
    if too_long:
        warnings.warn(
            f"Left out merges that would make tokens of over {MAX_TOKEN_BYTES:,} characters.", stacklevel=4
        )


def _merge_while_indexed(
    merger: "_Merger",
    learnt: Learnt,
    size: int,
    too_long: set[tuple[int, int]],
    report: Callable[[int], None],
) -> bool:
    """Merges for as long as one index serves. Returns whether a new one could find more."""
    while (known := len(learnt.tokens)) < size:
        if (pair := merger.best_pair()) is None:
            return merger.has_dropped_pairs()
        if len(token := learnt.joined(*pair)) > MAX_TOKEN_BYTES:
            too_long.add(pair)
            continue
        learnt.merges.append(pair)
        index = learnt.add(token)
        # A merge may spell a token that exists, such as a special one. Its old pairs then gain places.
        if not merger.merge(index) or index < known:
            return True
        if known % _REPORT_EVERY == 0:
            report(known)
    return False


class _Merger:
    """An index of the cells as they are now, and the kernels that work on it."""

    def __init__(
        self, cells: Cells, tokens: int, wanted: int, unusable: int, min_frequency: int, launcher: Launcher
    ) -> None:
        """There are `tokens` so far, and may be `wanted` more. `unusable` pairs will be passed over."""
        counts = np.zeros(tokens, np.int64)
        launcher.launch(count_tokens, 1, cells, torch.from_numpy(counts))
        spare = max(int(counts.max()), int(counts.sum()) // 2)  # Room for the lists that merges make.
        capacity, queued = int(counts.sum()) + spare + 1, QUEUED_PER_MERGE * (wanted + unusable)
        self._finding, self._merging = Program(launcher), Program(launcher)
        words = self._finding.settings
        index = PairIndex(
            cells,
            PairQueue(launcher.empty(ENTRY * queued, torch.int64), words(QUEUE_WORDS), queued),
            launcher.empty(capacity, torch.int64 if cells.size >= WIDE_FROM else torch.int32),
            capacity,
            torch.from_numpy(np.zeros(TALLY * (tokens + wanted), np.int64)),
            launcher.empty(tokens + wanted + 1, torch.int32),
            words(INDEX_WORDS),
        )
        token = words(1)
        self._state, self._queue, self._token = (
            t.numpy().data for t in (index.state, index.queue.state, token)
        )
        self._queue[FLOOR_COUNT], self._queue[FLOOR_PAIR] = max(min_frequency, 1) - 1, NO_PAIR
        launcher.launch(index_pairs, 1, index, torch.from_numpy(spare + ends_of(counts)), tokens)
        self._finding.add(find_best, index)
        self._merging.add(merge_best, index, token)
        self._find_best, self._merge_best = self._finding.link(), self._merging.link()

    def best_pair(self) -> tuple[int, int] | None:
        self._find_best()
        return None if self._state[BEST] == NO_PAIR else halves_of(self._state[BEST])

    def merge(self, token: int) -> bool:
        """Makes the best pair this token. Returns whether the index had room for the new pairs."""
        self._token[0] = token
        self._merge_best()
        return not self._state[IS_FULL]

    def has_dropped_pairs(self) -> bool:
        return self._queue[FLOOR_PAIR] != NO_PAIR
