"""Joins the results of chunks, which may finish in any order, into one."""

import threading
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.request import Joined
from gputok.structures.tensors import CPU

_STEP = 1 << 24  # Tokens. Growing remaps pages rather than copying them, so steps can be even.


class Part(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray  # Of the rows that begin in this part.
    locations: torch.Tensor | None
    share: float  # Of the whole batch's text.


class Collector:
    """It appends to one growing array, so the result is never held twice."""

    def __init__(self, dtype: torch.dtype, rows: int) -> None:
        self._offsets = np.empty(rows + 1, np.int64)
        self._ids = np.empty(0, torch.empty(0, dtype=dtype, device=CPU).numpy().dtype)
        self._locations: list[torch.Tensor] = []
        self._waiting: dict[int, Part] = {}
        self._next = self._rows = self._size = 0
        self._share = 0.0
        self._lock = threading.Lock()

    def add(self, index: int, part: Part) -> None:
        """The part's arrays are not needed after this. They are copied once if its turn has come."""
        if index == self._next:
            with self._lock:
                self._append(part)
        else:
            self._waiting[index] = part._replace(ids=part.ids.copy(), starts=part.starts.copy())
        while self._next in self._waiting and self._lock.acquire(blocking=False):
            try:
                while self._next in self._waiting:
                    self._append(self._waiting.pop(self._next))
            finally:
                self._lock.release()

    def _append(self, part: Part) -> None:
        rows, size = self._rows + len(part.starts), self._size + len(part.ids)
        self._share += part.share
        if size > len(self._ids):
            self._make_room(size)
        self._ids[self._size : size] = part.ids
        np.add(part.starts, self._size, out=self._offsets[self._rows : rows])
        if part.locations is not None:
            self._locations.append(part.locations)
        self._rows, self._size, self._next = rows, size, self._next + 1

    def _make_room(self, size: int) -> None:
        """Room for what the parts so far suggest. NumPy asks for huge pages, which fault far less often."""
        if size > _STEP:
            self._ids.resize(size + _STEP, refcheck=False)
            return
        larger = np.empty(min(int(1.3 * size / min(self._share, 1)), _STEP), self._ids.dtype)
        larger[: self._size] = self._ids[: self._size]
        self._ids = larger

    def finish(self) -> Joined:
        self._offsets[-1] = self._size
        locations = torch.cat(self._locations) if self._locations else None
        self._ids.resize(self._size, refcheck=False)
        return Joined(torch.from_numpy(self._ids), torch.from_numpy(self._offsets), locations)
