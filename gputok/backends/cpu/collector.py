"""Joins the results of chunks, which may finish in any order, into one."""

import threading
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.request import Joined
from gputok.structures.tensors import CPU

_STEP = 1 << 24  # Tokens. Growing remaps pages rather than copying them, so steps can be even.


class Part(NamedTuple):
    ids: torch.Tensor
    starts: torch.Tensor  # Of the rows that begin in this part.
    locations: torch.Tensor | None
    share: float  # Of the whole batch's text.


class Collector:
    """It appends to one growing array, so the result is never held twice."""

    def __init__(self, dtype: torch.dtype, rows: int) -> None:
        self._offsets = torch.empty(rows + 1, dtype=torch.int64, device=CPU)
        self._empty = torch.empty(0, dtype=dtype, device=CPU)
        self._ids = self._empty.numpy()
        self._locations: list[torch.Tensor] = []
        self._waiting: dict[int, Part] = {}
        self._next = self._rows = self._size = 0
        self._share = 0.0
        self._lock = threading.Lock()

    def add(self, index: int, part: Part) -> None:
        self._waiting[index] = part
        while self._next in self._waiting and self._lock.acquire(blocking=False):
            try:
                while self._next in self._waiting:
                    self._append(self._waiting.pop(self._next))
                    self._next += 1
            finally:
                self._lock.release()

    def _append(self, part: Part) -> None:
        rows, size = self._rows + part.starts.numel(), self._size + part.ids.numel()
        self._share += part.share
        self._ids = self._with_room(self._ids, size) if size > len(self._ids) else self._ids
        self._ids[self._size : size] = part.ids.numpy()
        np.add(part.starts.numpy(), self._size, out=self._offsets.numpy()[self._rows : rows])
        if part.locations is not None:
            self._locations.append(part.locations)
        self._rows, self._size = rows, size

    def _with_room(self, ids: np.ndarray, size: int) -> np.ndarray:
        """Room for what the parts so far suggest. Unlike NumPy's, torch's memory starts untouched."""
        if size > _STEP:
            ids = ids if ids.base is None else ids[: self._size].copy()
            ids.resize(size + _STEP, refcheck=False)
            return ids
        larger = self._empty.new_empty(min(int(1.3 * size / min(self._share, 1)), _STEP)).numpy()
        larger[: self._size] = ids[: self._size]
        return larger

    def finish(self) -> Joined:
        self._offsets[-1] = self._size
        locations = torch.cat(self._locations) if self._locations else None
        if self._ids.base is None:
            self._ids.resize(self._size, refcheck=False)
        return Joined(torch.from_numpy(self._ids[: self._size]), self._offsets, locations)
