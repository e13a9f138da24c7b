"""Joins the results of chunks, which may finish in any order, into one."""

import threading

import numpy as np
import torch

_STEP = 1 << 24  # Tokens. Growing remaps pages rather than copying them, so steps can be even.


class Collector:
    """On the CPU it appends to one growing array, so the result is never held twice."""

    def __init__(self, device: torch.device, dtype: torch.dtype, rows: int, expected: int) -> None:
        self._offsets = torch.empty(rows + 1, dtype=torch.int64, device=device)
        self._parts = [torch.empty(0, dtype=dtype, device=device)]
        self._ids = (
            np.empty(min(expected, _STEP), self._parts[0].numpy().dtype)
            if device.type == "cpu"
            else None
        )
        self._details: list[torch.Tensor] = []
        self._waiting: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = {}
        self._next = self._rows = self._size = 0
        self._lock = threading.Lock()

    def add(
        self, index: int, ids: torch.Tensor, starts: torch.Tensor, details: torch.Tensor | None
    ) -> None:
        """`starts` are those of the rows that begin in this part."""
        self._waiting[index] = ids, starts, details
        while self._next in self._waiting and self._lock.acquire(blocking=False):
            try:
                while self._next in self._waiting:
                    self._append(*self._waiting.pop(self._next))
                    self._next += 1
            finally:
                self._lock.release()

    def _append(
        self, ids: torch.Tensor, starts: torch.Tensor, details: torch.Tensor | None
    ) -> None:
        rows, size = self._rows + starts.numel(), self._size + ids.numel()
        if self._ids is None:
            self._parts.append(ids)
            self._offsets[self._rows : rows] = starts + self._size
        else:
            if size > len(self._ids):
                self._ids.resize(size + min(size, _STEP), refcheck=False)
            self._ids[self._size : size] = ids.numpy()
            np.add(starts.numpy(), self._size, out=self._offsets.numpy()[self._rows : rows])
        if details is not None:
            self._details.append(details)
        self._rows, self._size = rows, size

    def finish(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The ids, their offsets, and their details if they have any."""
        self._offsets[-1] = self._size
        details = torch.cat(self._details) if self._details else None
        if self._ids is None:
            return torch.cat(self._parts), self._offsets, details
        self._ids.resize(self._size, refcheck=False)
        return torch.from_numpy(self._ids), self._offsets, details
