"""A window: some thousands of documents, which are planned together.

A window depends only on its source and its `key`, never on the number of ranks or on the windows
before it. So a place in an epoch is a key and a count of tokens, and resuming plans just one window.
Planning reads only the documents' lengths. Their ids stay where they are until a batch needs them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from gputok.runtime.language import I64, choose, device

# The columns of `Window.spans`. A span is a document, a part of one, or padding.
IDS = 0  # The address of its first id, or 0 for padding.
MASK = 1  # The address of a byte for each id, which is 1 if it has a label; or 0 if all have.
LENGTH = 2
COLUMNS = 3

State = dict[str, Any]  # A loader's state, or a part of it. With shards it is all JSON.


class Window(NamedTuple):
    key: State  # From which its source can make it again. It is stored in the loader's state.
    spans: np.ndarray  # [spans, COLUMNS] of int64, in the order in which they fill the rows.
    id_bytes: int  # 2 or 4.
    memory: object  # Keeps alive what the addresses point to.
    long_starts: tuple[int, ...] = ()  # The token at which each document longer than a row starts.


class WindowSource(Protocol):
    @property
    def identity(self) -> State:
        """All that decides the windows, so that a state from another source can be refused."""

    @property
    def first_key(self) -> State: ...

    def resume(self, state: State) -> None:
        """Takes the settings that the caller left open from a state that is being loaded."""

    def windows(self, epoch: int, key: State) -> Iterator[Window]:
        """From that key to the end of the epoch."""


@device
def range_of(value: int, starts: I64, count: int) -> int:
    """Which of `count` ranges with these starts holds the value: a binary search, with no branch."""
    found, candidates = 0, count
    while candidates > 1:
        half = candidates >> 1
        found = choose(starts[found + half] <= value, found + half, found)
        candidates -= half
    return found
