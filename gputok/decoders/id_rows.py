"""Whatever a caller passes as rows of ids, in the form that the kernels read."""

from collections.abc import Iterable
from typing import TypeAlias, TypeGuard

import numpy as np
import torch

from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.inputs.id_lists import read_id_lists
from gputok.ragged import Ragged, as_ragged, flat_ids
from gputok.stages.decoding.gather import IdRows
from gputok.structures.tensors import CPU

Ids: TypeAlias = Iterable[int] | np.ndarray | torch.Tensor  # One row.
IdBatch: TypeAlias = Iterable[Ids] | np.ndarray | torch.Tensor | Ragged  # Also the type of a mask.

_NO_MASK = torch.zeros(1, dtype=torch.uint8, device=CPU)


def is_matrix(rows: object) -> TypeGuard[torch.Tensor | np.ndarray]:
    return isinstance(rows, torch.Tensor | np.ndarray) and rows.ndim == 2


def one_row(ids: np.ndarray) -> IdRows:
    offsets = torch.from_numpy(np.array((0, len(ids)), np.int64))
    return IdRows(torch.from_numpy(ids), offsets, _NO_MASK, False, 1, len(ids))


def id_rows(rows: IdBatch, mask: IdBatch | None, device: torch.device, may_sync: bool = True) -> IdRows:
    """Padding stays in place. Unless it `may_sync`, the offsets of a `Ragged` on a GPU are not checked."""
    if is_matrix(rows):
        ids, (count, width) = _cells(rows).to(device, torch.int64), rows.shape
        offsets = torch.arange(count + 1, device=device) * width
    elif arrays := read_id_lists(rows):
        ids, offsets = (torch.from_numpy(part).to(device) for part in arrays)
    else:
        is_unchecked = isinstance(rows, Ragged) and rows.device != CPU and not may_sync
        ragged = rows if is_unchecked and isinstance(rows, Ragged) else as_ragged(rows)
        ids, offsets = (part.to(device, torch.int64).contiguous() for part in (ragged.ids, ragged.offsets))
    if mask is None:
        return IdRows(
            ids,
            offsets,
            _NO_MASK if device == CPU else ids.new_empty(0, dtype=torch.uint8),
            False,
            len(offsets) - 1,
            len(ids),
        )

    if isinstance(mask, torch.Tensor | np.ndarray) and is_matrix(rows):
        flags, fits = torch.as_tensor(mask != 0), mask.shape == rows.shape
    else:
        listed = as_ragged((mask != 0) * 1 if isinstance(mask, torch.Tensor | np.ndarray) else mask)
        flags, fits = listed.ids != 0, torch.equal(listed.offsets.to(device), offsets)
    if not fits or flags.numel() != len(ids):
        raise InvalidValueError("attention_mask must have the same shape as the ids.")
    flags = flags.to(device).contiguous().view(-1).view(torch.uint8)
    return IdRows(ids, offsets, flags, True, len(offsets) - 1, len(ids))


def _cells(matrix: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(matrix, np.ndarray):
        return torch.from_numpy(flat_ids(matrix.ravel()))
    if matrix.is_floating_point() or matrix.is_complex() or matrix.dtype == torch.bool:
        raise InvalidTypeError(f"Ids must be integers, not {matrix.dtype}.")
    return matrix.contiguous().view(-1)
