"""Rows of ids of different lengths, without padding."""

import array
import contextlib
import copy
import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence, Sized
from itertools import pairwise
from typing import Any, overload

import numpy as np
import torch

from gputok.backends.request import FILLERS, OFFSETS
from gputok.errors import InvalidTypeError, InvalidValueError, RowIndexError
from gputok.structures.tensors import ends_of

_INDEX_TYPES = (torch.int32, torch.int64)
_BY_ROW = "overflow_to_sample_mapping", "source_group_ids"


class Ragged:
    """Row k is `ids[offsets[k] : offsets[k + 1]]`. Both are flat integer tensors on one device.

    It may carry columns, each with an entry for every id. One that was not asked for is None.
    """

    offset_mapping: torch.Tensor | None = None  # [tokens, 2], in code points of the row's text.
    word_ids: torch.Tensor | None = None
    labels: torch.Tensor | None = None
    part_ids: torch.Tensor | None = None
    group_ids: torch.Tensor | None = None
    token_type_ids: torch.Tensor | None = None
    sequence_ids: torch.Tensor | None = None
    special_tokens_mask: torch.Tensor | None = None
    # These two have an entry for every row: the text that a window is from, and the groups of the ids
    # that a row was retokenized from.
    overflow_to_sample_mapping: torch.Tensor | None = None
    source_group_ids: "torch.Tensor | Ragged | None" = None

    def __init__(self, ids: torch.Tensor, offsets: torch.Tensor, **columns: torch.Tensor | None) -> None:
        for tensor in (ids, offsets):
            if not isinstance(tensor, torch.Tensor) or tensor.dtype not in _INDEX_TYPES or tensor.dim() != 1:
                raise InvalidTypeError("A Ragged's ids and offsets must be flat tensors of int32 or int64.")
        if not offsets.numel() or ids.device != offsets.device:
            raise InvalidValueError("A Ragged needs rows + 1 offsets, on the same device as its ids.")
        self.ids, self.offsets = ids, offsets
        for name, column in columns.items():
            if column is not None:
                setattr(self, name, _checked_column(name, column, ids))

    @property
    def columns(self) -> dict[str, torch.Tensor]:
        """Those that it has, by name."""
        return {name: column for name in FILLERS if (column := getattr(self, name)) is not None}

    @property
    def lengths(self) -> torch.Tensor:
        return self.offsets.diff()

    @property
    def device(self) -> torch.device:
        return self.ids.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Ragged":
        return self._changed(lambda held: held.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> "Ragged":
        return self._changed(lambda held: held.pin_memory())

    def _changed(self, change: Callable[[Any], Any]) -> "Ragged":
        changed = copy.copy(self)
        vars(changed).update({name: change(held) for name, held in vars(self).items() if held is not None})
        return changed

    def tolist(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:end] for start, end in pairwise(self.offsets.tolist())]

    def __len__(self) -> int:
        return self.offsets.numel() - 1

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self.ids[start:end] for start, end in pairwise(self.offsets.tolist()))

    @overload
    def __getitem__(self, index: int) -> torch.Tensor: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | torch.Tensor) -> "Ragged": ...

    def __getitem__(self, index: Any) -> "torch.Tensor | Ragged":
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
        tokens = shifts + torch.arange(len(shifts), device=self.device)
        taken = Ragged(self.ids[tokens], offsets, **{name: c[tokens] for name, c in self.columns.items()})
        vars(taken).update(
            {name: held[rows] for name in _BY_ROW if (held := getattr(self, name)) is not None}
        )
        return taken

    def __repr__(self) -> str:
        ids = self.ids
        return f"Ragged(rows={len(self)}, tokens={ids.numel()}, dtype={ids.dtype}, device={ids.device})"


def _checked_column(name: str, column: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    if name not in FILLERS:
        raise InvalidTypeError(f"A Ragged has no column {name!r}. It can have: {', '.join(FILLERS)}.")
    if not isinstance(column, torch.Tensor) or column.dtype not in _INDEX_TYPES:
        raise InvalidTypeError(f"A Ragged's {name} must be a tensor of int32 or int64.")
    if column.shape != ((len(ids), 2) if name == OFFSETS else ids.shape) or column.device != ids.device:
        raise InvalidValueError(f"A Ragged's {name} needs an entry for every id, on the same device.")
    return column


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

    Where `mask` is 0, ids are left out. A `Ragged` keeps its columns.
    """
    columns = {}
    if isinstance(rows, Ragged):
        ids, offsets = rows.ids, rows.offsets.to(torch.int64, copy=True)
        if bool((offsets.diff() < 0).any() | (offsets[0] < 0) | (offsets[-1] > len(ids))):
            raise InvalidValueError("A Ragged's offsets must never decrease, and must lie within its ids.")
        used = slice(int(offsets[0]), int(offsets[-1]))
        columns = {name: _checked_column(name, column, ids)[used] for name, column in rows.columns.items()}
        ids, offsets = ids[used], offsets - used.start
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
        columns = {name: column[kept] for name, column in columns.items()}
    return Ragged(ids.to(torch.int64).contiguous(), offsets, **columns)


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
