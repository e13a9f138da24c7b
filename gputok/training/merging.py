"""Learns merges: again and again, the commonest pair of neighbours becomes a token.

    l o w ×5    l o w e r ×2      (l, o) occurs 7 times, and so does (o, w)
    lo w        lo w e r
    low         low e r

Of pairs that tie, the one with the smaller ids goes first, as in tokenizers.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from gputok.backends.program import Launcher, Program
from gputok.limits import MAX_TOKEN_BYTES
from gputok.structures.tensors import ends_of
from gputok.training.cells import SymbolCells, large_buffer
from gputok.training.pairs import (
    BEST,
    INDEX_WORDS,
    PLACES_PER_TOKEN,
    TALLY,
    TOKEN,
    PairIndex,
    count_tokens,
    find_best,
    index_pairs,
    merge_best,
)
from gputok.training.queue import ENTRY, FLOOR_COUNT, FLOOR_PAIR, NO_PAIR, QUEUE_WORDS, PairQueue, halves_of

# The queue's size. A smaller one runs dry, and needs a new index; a larger one misses the cache.
QUEUED_PER_MERGE, LEAST_QUEUED = 3, 1 << 14
WIDE_FROM = 1 << 31  # So many cells need 64-bit places.
_REPORT_EVERY = 256
_BYTE_TOKEN = re.compile("<0x[+0-9A-Fa-f][0-9A-Fa-f]>")  # All that the ByteFallback decoder takes for one.


@dataclass
class Learnt:
    """A vocabulary as it grows."""

    prefix: str = ""  # Marks a token that continues a word. A merge drops it from its right half.
    tokens: list[str] = field(default_factory=list)
    ids: dict[str, int] = field(default_factory=dict)
    merges: list[tuple[int, int]] = field(default_factory=list)
    too_long: set[tuple[int, int]] = field(default_factory=set)  # Pairs passed over: no token may be so long.
    has_byte_fallback: bool = False
    # Pairs passed over because they spell a token such as <0x41>, which would decode as that byte.
    byte_spellings: set[tuple[int, int]] = field(default_factory=set)

    def add(self, token: str) -> int:
        """The token's id, which is the next one free if it is new."""
        if (index := self.ids.setdefault(token, len(self.tokens))) == len(self.tokens):
            self.tokens.append(token)
        return index

    def add_all(self, tokens: Iterable[str]) -> list[int]:
        return [self.add(token) for token in tokens]

    def joined(self, left: int, right: int) -> str:
        return self.tokens[left] + self.tokens[right].removeprefix(self.prefix)

    def passes_over(self, pair: tuple[int, int], token: str) -> bool:
        """Whether the pair must not be merged into this token. If so, that is noted."""
        if len(token) > MAX_TOKEN_BYTES:
            self.too_long.add(pair)
        elif self.has_byte_fallback and _BYTE_TOKEN.fullmatch(token):
            self.byte_spellings.add(pair)
        else:
            return False
        return True


def learn_merges(
    learnt: Learnt,
    cells: SymbolCells,
    size: int,
    min_frequency: int,
    launcher: Launcher,
    report: Callable[[int], None],
) -> None:
    """Merges until there are `size` tokens, or no pair occurs `min_frequency` times."""
    has_more = True
    while has_more and len(learnt.tokens) < size:
        has_more = _Merger(learnt, cells, size, min_frequency, launcher).run(report)


class _Merger:
    """An index of the cells as they are now. Kernels find and merge pairs, and Python names the tokens."""

    def __init__(
        self, learnt: Learnt, cells: SymbolCells, size: int, min_frequency: int, launcher: Launcher
    ) -> None:
        self._learnt, self._size = learnt, size
        self._finding, self._merging = Program(launcher), Program(launcher)
        counts, words = np.zeros(len(learnt.tokens), np.int64), self._finding.settings
        launcher.launch(count_tokens, 1, cells, torch.from_numpy(counts))
        # Every merge uses up a token of the text, which bounds the memory whatever size is asked for.
        wanted = min(size - len(counts), int(counts.sum()))
        queued = max(QUEUED_PER_MERGE * wanted, LEAST_QUEUED) + 2 * len(
            learnt.too_long | learnt.byte_spellings
        )
        index = PairIndex(
            cells=cells,
            queue=PairQueue(large_buffer(ENTRY * queued, np.int64), words(QUEUE_WORDS), queued),
            places=large_buffer(
                PLACES_PER_TOKEN * counts.sum(), np.int64 if cells.size >= WIDE_FROM else np.int32
            ),
            tallies=large_buffer(TALLY * (len(counts) + wanted), np.int64),
            neighbours=launcher.empty(len(counts) + wanted + 1, torch.int32),
            state=words(INDEX_WORDS),
        )
        self._state, self._queue = index.state.numpy().data, index.queue.state.numpy().data
        self._queue[FLOOR_COUNT], self._queue[FLOOR_PAIR] = max(min_frequency, 1) - 1, NO_PAIR
        launcher.launch(index_pairs, 1, index, torch.from_numpy(counts.max() + ends_of(counts)), len(counts))
        self._merging.add(merge_best, index)
        for program in (self._finding, self._merging):
            program.add(find_best, index)

    def run(self, report: Callable[[int], None]) -> bool:
        """Merges for as long as this index serves. Returns whether a new one could find more."""
        learnt, state = self._learnt, self._state
        find, merge_and_find = self._finding.link(), self._merging.link()
        find()
        while (known := len(learnt.tokens)) < self._size:
            if state[BEST] == NO_PAIR:
                return self._queue[FLOOR_PAIR] != NO_PAIR  # Whether the queue has dropped any pairs.
            pair = halves_of(state[BEST])
            if learnt.passes_over(pair, token := learnt.joined(*pair)):
                find()
                continue
            learnt.merges.append(pair)
            state[TOKEN] = learnt.add(token)
            merge_and_find()
            if state[TOKEN] < known:
                return True  # The token existed, as a special one may, so its pairs are now listed twice.
            if known % _REPORT_EVERY == 0:
                report(known)
        return False
