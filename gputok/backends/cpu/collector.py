"""Joins the results of chunks, which may finish in any order, into one.

A chunk's place is known once all before it have been counted. Its thread then writes it there, straight
from the workspace and outside any lock. One that finishes too early is copied, and waits.
"""

import threading
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.chunks import Chunk, PartNumbering
from gputok.backends.cpu.collate import CpuCollator
from gputok.backends.request import Frame, Joined, Tokens

_SPARE = 1.5  # Times what the first chunks suggest. Pages that are never written cost nothing.
_STEP = 1 << 24  # The most tokens that a later growth adds in advance, since it has to clear them.


class ChunkResult(NamedTuple):
    chunk: Chunk
    tokens: Tokens  # They lie end to end.
    frame: Frame
    size: int  # In its frame.


class _Place(NamedTuple):
    part: ChunkResult
    token: int
    row: int
    shifts: dict[str, int]


class Collector:
    """It fills one growing array for each column, so the result is never held twice."""

    def __init__(self, collator: CpuCollator, dtype: torch.dtype, rows: int, weight: int) -> None:
        self._collator, self._weight = collator, weight
        self._dtype = np.int64 if dtype == torch.int64 else np.int32
        self._offsets = torch.from_numpy(np.empty(rows + 1, np.int64))
        self._arrays: dict[str, np.ndarray] = {}  # NumPy asks for huge pages, which fault far less often.
        self._waiting: dict[int, ChunkResult] = {}
        self._numbering = PartNumbering()
        self._next = self._rows = self._size = self._weight_seen = self._capacity = self._writers = 0
        self._lock = threading.Lock()
        self._unused = threading.Condition(self._lock)

    def add(self, index: int, part: ChunkResult) -> None:
        """The part's tokens are not needed after this."""
        if index != self._next:
            part = part._replace(tokens=_copied(part.tokens))
        with self._lock:
            self._waiting[index], places = part, []
            while self._next in self._waiting:
                places.append(self._claim(self._waiting.pop(self._next)))
            if not places:
                return
            while self._size > self._capacity or not self._arrays:
                self._unused.wait() if self._writers else self._grow(part.tokens)
            self._writers += 1
        try:
            for part, token, row, shifts in places:
                self._collator.join_into(self._result, part.tokens, part.frame, token, row, shifts)
        finally:
            with self._lock:
                self._writers -= 1
                self._unused.notify_all()

    def finish(self) -> Joined:
        self._offsets.numpy()[-1] = self._size
        self._resize(self._size)
        return self._result

    def _claim(self, part: ChunkResult) -> _Place:
        chunk = part.chunk
        shifts = self._numbering.shifts(chunk, part.tokens, part.frame)
        place = _Place(part, self._size, self._rows if chunk.opens else -1, shifts)
        self._rows += part.tokens.rows * chunk.opens
        self._next, self._size = self._next + 1, self._size + part.size
        self._weight_seen += chunk.weight
        return place

    def _grow(self, sample: Tokens) -> None:
        expected = max(int(_SPARE * self._size * self._weight / self._weight_seen), self._size)
        if not self._arrays:
            for name, values in {"ids": sample.ids, **sample.columns}.items():
                self._arrays[name] = np.empty((expected, *values.shape[1:]), self._dtype)
        self._resize(min(expected, self._size + _STEP) if self._capacity else expected)

    def _resize(self, capacity: int) -> None:
        """Large arrays are remapped rather than copied."""
        for array in self._arrays.values():
            array.resize((capacity, *array.shape[1:]), refcheck=False)
        columns = {name: torch.from_numpy(array) for name, array in self._arrays.items()}
        self._result, self._capacity = Joined(columns.pop("ids"), self._offsets, columns), capacity


def _copied(tokens: Tokens) -> Tokens:
    def copy(values: torch.Tensor, count: int) -> torch.Tensor:
        return torch.from_numpy(values.numpy()[:count].copy())

    offsets = copy(tokens.starts, tokens.rows + 1)
    size = offsets.numpy()[-1]
    columns = {name: copy(values, size) for name, values in tokens.columns.items()}
    return Joined(copy(tokens.ids, size), offsets, columns).as_tokens()
