"""Finds stop strings in ids, by running Aho and Corasick's automaton over each token's bytes.

The automaton's state depends only on the last `longest - 1` bytes, so a search can begin anywhere in a
row, after backing up that far. Nothing depends on the vocabulary, so new stop strings cost little.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, I64, U8, device
from gputok.stages.decoding.gather import UNKNOWN, Gather, size_of, start_of
from gputok.structures.tensors import table

NO_STOP, UNKNOWN_ID = -1, -2  # What a row gives in place of a number of tokens.


class StopAutomaton(NamedTuple):
    classes: U8  # By byte. Those that are in no stop string share class 0.
    moves: I32  # [state, class]: `2 * where the next state's moves begin + whether a stop string ends`.
    longest: int  # In bytes.


class StopSearch(NamedTuple):
    gather: Gather
    automaton: StopAutomaton

    @device
    def bounds(self, row: int) -> tuple[int, int]:
        """Nobody has checked the offsets, since that would wait for the device."""
        rows = self.gather.rows
        start = min(max(rows.offsets[row], 0), rows.cells)
        return start, min(max(rows.offsets[row + 1], start), rows.cells)

    @device
    def scan(self, row_start: int, start: int, stop: int) -> tuple[int, int]:
        """Reads some cells of a row, up to the first that completes a stop string or has an unknown id.

        Returns how many tokens it read; and that again, UNKNOWN_ID or NO_STOP.
        """
        gather, automaton = self.gather, self.automaton
        while start < stop and gather.inner_entry(start) & gather.skipped:
            start += 1
        begin, wanted = start, (automaton.longest - 1 if start < stop else 0)
        while begin > row_start and wanted > 0:
            begin -= 1
            entry = gather.inner_entry(begin)
            wanted -= 0 if entry & gather.skipped else size_of(entry)
        state = tokens = 0
        for at in range(begin, stop):
            entry, is_complete = gather.inner_entry(at), False
            if entry & gather.skipped:
                continue
            for k in range(start_of(entry), start_of(entry) + size_of(entry)):
                move = automaton.moves[state + automaton.classes[gather.table.data[k]]]
                state, is_complete = move >> 1, is_complete | (move & 1 != 0)
            if entry & UNKNOWN:
                state = 0
            if at >= start:
                tokens += 1
                if is_complete or entry & UNKNOWN:
                    return tokens, (tokens if is_complete else UNKNOWN_ID)
        return tokens, NO_STOP


class FirstStops(NamedTuple):
    """A job: for each row, the tokens up to and with the one that completes a stop string."""

    search: StopSearch
    found: I64

    @device
    def run(self, row: int) -> None:
        start, stop = self.search.bounds(row)
        self.found[row] = self.search.scan(start, start, stop)[1]


class LastTokenStops(NamedTuple):
    """A job: for each row of a matrix, whether its last token completes a stop string."""

    search: StopSearch
    width: int
    found: U8

    @device
    def run(self, row: int) -> None:
        start, stop = row * self.width, (row + 1) * self.width
        self.found[row] = self.search.scan(start, max(stop - 1, start), stop)[1] > 0


def build_stop_automaton(stops: Sequence[bytes]) -> StopAutomaton:
    used = sorted(set(b"".join(stops)))
    classes = np.zeros(256, np.int64)
    classes[used] = np.arange(1, len(used) + 1)
    children: list[dict[int, int]] = [{}]
    ends = []
    for stop in stops:
        node = 0
        for symbol in classes[list(stop)].tolist():
            node = children[node].setdefault(symbol, len(children))
            if node == len(children):
                children.append({})
        ends.append(node)
    moves, is_end = np.zeros((len(children), len(used) + 1), np.int32), np.zeros(len(children), bool)
    is_end[ends] = True
    # A node moves as its longest proper suffix does, except to its children. Shorter nodes come first.
    queue = [(0, 0)]
    for node, suffix in queue:
        moves[node] = moves[suffix]
        is_end[node] |= is_end[suffix]
        for symbol, child in children[node].items():
            queue.append((child, moves[node, symbol]))
            moves[node, symbol] = child
    cells = ((moves * moves.shape[1]) << 1) | is_end[moves]
    return StopAutomaton(table(classes, np.uint8), table(cells), max(map(len, stops), default=0))
