"""Makes the tensors that tables are built of."""

from typing import Any

import numpy as np
import torch


def table(values: Any, dtype: type = np.int32) -> torch.Tensor:
    """A flat CPU tensor in torch's own aligned memory. Never empty, so never a null pointer."""
    array: np.ndarray = np.asarray(values, dtype).reshape(-1)
    tensor = torch.empty(max(array.size, 1), dtype=getattr(torch, array.dtype.name), device="cpu")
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
