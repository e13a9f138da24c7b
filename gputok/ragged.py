"""Rows of ids of different lengths, without padding."""

import array
import contextlib
import functools
import operator
import struct
from collections.abc import Iterator, Sized
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from gputok.errors import InvalidTypeError, InvalidValueError, RowIndexError
from gputok.structures.tensors import ends_of

_INDEX_TYPES = (torch.int32, torch.int64)


class Ragged:
    """Row k is `ids[offsets[k] : offsets[k + 1]]`. Both are flat integer tensors on one device."""

    def __init__(self, ids: torch.Tensor, offsets: torch.Tensor) -> None:
        for tensor in (ids, offsets):
            if not isinstance(tensor, torch.Tensor) or tensor.dtype not in _INDEX_TYPES or tensor.dim() != 1:
                raise InvalidTypeError("A Ragged's ids and offsets must be flat tensors of int32 or int64.")
        if not offsets.numel() or ids.device != offsets.device:
            raise InvalidValueError("A Ragged needs rows + 1 offsets, on the same device as its ids.")
        self.ids, self.offsets = ids, offsets

    @property
    def lengths(self) -> torch.Tensor:
        return self.offsets.diff()

    @property
    def device(self) -> torch.device:
        return self.ids.device

    def to(self, device: Any, non_blocking: bool = False) -> "Ragged":
        return Ragged(
            *(t.to(torch.device(device), non_blocking=non_blocking) for t in (self.ids, self.offsets))
        )

    def pin_memory(self) -> "Ragged":
        return Ragged(self.ids.pin_memory(), self.offsets.pin_memory())

    def tolist(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:end] for start, end in pairwise(self.offsets.tolist())]

    def __len__(self) -> int:
        return self.offsets.numel() - 1

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self.ids[start:end] for start, end in pairwise(self.offsets.tolist()))

    def __getitem__(self, index: Any) -> Any:
        """A row's ids for an integer; a new `Ragged` for a slice, a mask or several indices."""
        try:
            if isinstance(index, slice):
                index = list(range(len(self))[index])
            elif not getattr(index, "ndim", isinstance(index, Sized)):
                row = range(len(self))[operator.index(index)]
                return self.ids[self.offsets[row] : self.offsets[row + 1]]
            chosen = index.cpu() if isinstance(index, torch.Tensor) else index
            rows = torch.from_numpy(np.arange(len(self))[np.asarray(chosen) if len(chosen) else []]).to(
                self.device
            )
        except (IndexError, TypeError) as error:
            raise RowIndexError(f"{index!r:.60} does not index {len(self)} rows.") from error
        lengths = self.lengths[rows]
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        shifts = (self.offsets[rows] - offsets[:-1]).repeat_interleave(lengths)
        return Ragged(self.ids[shifts + torch.arange(len(shifts), device=self.device)], offsets)

    def __repr__(self) -> str:
        ids = self.ids
        return f"Ragged(rows={len(self)}, tokens={ids.numel()}, dtype={ids.dtype}, device={ids.device})"


def flat_ids(ids: Any) -> np.ndarray:
    """One row, or one id, as an int64 array."""
    if isinstance(ids, torch.Tensor) and not ids.is_floating_point():
        ids = ids.cpu().numpy()
    if isinstance(ids, np.ndarray | np.integer | int):
        ids = np.atleast_1d(ids)
        if ids.ndim != 1:
            raise InvalidValueError(
                f"Expected one row of ids, not the shape {ids.shape}. For several, use batch_decode."
            )
        if ids.dtype.kind == "i" or (ids.dtype.kind == "u" and ids.itemsize < 8):
            return ids.astype(np.int64)
        ids = ids.tolist()
    return np.frombuffer(bytearray(_packed(ids)), np.int64)


def _packed(ids: Any) -> bytes:
    try:
        ids = ids if isinstance(ids, list | tuple) else list(None if isinstance(ids, str | bytes) else ids)  # type: ignore[arg-type]
        return struct.pack(f"{len(ids)}q", *ids)
    except (struct.error, TypeError) as error:
        if isinstance(ids, list | tuple) and all(type(index) is int for index in ids):
            raise InvalidValueError(f"The id {max(ids, key=abs)} is out of range.") from None
        raise InvalidTypeError(f"Expected a row of integer ids, not {ids!r:.60}.") from error


def as_ragged(rows: Any, mask: Any = None) -> Ragged:
    """Checked, contiguous int64 rows from lists, arrays, tensors or a `Ragged`, on their device.

    Where `mask` is 0, ids are left out.
    """
    if isinstance(rows, Ragged):
        ids, offsets = rows.ids, rows.offsets.to(torch.int64, copy=True)
        if bool((offsets.diff() < 0).any() | (offsets[0] < 0) | (offsets[-1] > len(ids))):
            raise InvalidValueError("A Ragged's offsets must never decrease, and must lie within its ids.")
        ids, offsets = ids[offsets[0] : offsets[-1]], offsets - offsets[0]
    elif isinstance(rows, torch.Tensor | np.ndarray) and rows.ndim == 2:
        ids = rows.ravel() if isinstance(rows, torch.Tensor) else torch.from_numpy(flat_ids(rows.ravel()))
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise InvalidTypeError(f"Ids must be integers, not {ids.dtype}.")
        offsets = torch.arange(len(rows) + 1, device=ids.device) * rows.shape[1]
    else:
        ids, offsets = _joined(rows)
    if mask is not None:
        flags = as_ragged(mask.long() if isinstance(mask, torch.Tensor) else mask * 1).to(ids.device)
        if not torch.equal(flags.offsets, offsets):
            raise InvalidValueError("attention_mask must have the same shape as the ids.")
        kept = flags.ids != 0
        ids, offsets = ids[kept], torch.cat([offsets[:1], kept.cumsum(0)])[offsets]
    return Ragged(ids.to(torch.int64).contiguous(), offsets)


def _joined(rows: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(rows, str | bytes | dict) or not hasattr(rows, "__iter__") or getattr(rows, "ndim", 1) != 1:
        raise InvalidTypeError(f"Expected rows of ids, not {type(rows).__name__}.")
    rows = list(rows)
    if rows and (isinstance(rows[0], int) or getattr(rows[0], "ndim", 1) == 0):
        raise InvalidTypeError("Expected rows of ids, but found single ids. For one row, use decode.")
    if set(map(type, rows)) == {list}:
        with contextlib.suppress(OverflowError, TypeError):  # Ids that are not negative convert fastest.
            flat = np.asarray(array.array("I", functools.reduce(operator.iadd, rows, [])), np.int64)
            return torch.from_numpy(flat), torch.from_numpy(ends_of(list(map(len, rows))))
    parts = [_packed(row) if type(row) is list else flat_ids(row).tobytes() for row in rows]
    ids = torch.from_numpy(np.frombuffer(bytearray().join(parts), np.int64))
    offsets = torch.from_numpy(ends_of(list(map(len, parts))) // 8)
    device = rows[0].device if rows and isinstance(rows[0], torch.Tensor) else ids.device
    return ids.to(device), offsets.to(device)
