"""Makes the tensors that tables are built of."""

import contextlib
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
Allocator = Callable[[int, torch.dtype], torch.Tensor]  # Makes a flat buffer of so many elements.
_HUGE_PAGE = 1 << 21


def on_huge_pages(size: int) -> torch.Tensor:
    """Bytes that take fewer page faults to fill, and fewer misses of the TLB to probe at random."""
    if size < _HUGE_PAGE // 8 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, (size + 2 * _HUGE_PAGE - 1) & -_HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE
    return torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=start)


def table(values: Any, dtype: type = np.int32) -> torch.Tensor:
    """A flat CPU tensor, aligned to a cache line. Never empty, so never a null pointer."""
    array: np.ndarray = np.asarray(values, dtype).reshape(-1)
    tensor = on_huge_pages(max(array.nbytes, array.itemsize)).view(getattr(torch, array.dtype.name))
    tensor.numpy()[:] = array if array.size else 0
    return tensor


def zeros(count: int) -> torch.Tensor:
    return table(np.broadcast_to(np.int64(0), count), np.int64)


def byte_table(data: bytes) -> torch.Tensor:
    """Bytes, followed by enough zeros that a word can be loaded from any of them."""
    return table(np.frombuffer(data + bytes(16), np.uint8), np.uint8)


def ends_of(lengths: Any) -> np.ndarray:
    """Offsets from lengths: [2, 3] gives [0, 2, 5]."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
