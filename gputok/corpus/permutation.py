"""A random order of documents, any part of which can be computed without a table of it.

The order is a Feistel network, which maps the cells of a grid to each other, one to one. A
result beyond the last document is mapped again until it is in range. So the order takes no memory,
and does not depend on any library's random numbers. Loader states and held-out sets rely on it: it
must never change.
"""

import hashlib

import numpy as np
import torch

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, choose, device, highest_bit, low_bits, shift_right, wrapping_mul

_ROUNDS = 3  # Each moves both the row and the column.
_LEAST_SIDE_BITS = 4  # In a smaller grid, some orders of a tiny corpus would be likelier than others.


@device
def _hash(value: int, key: int, step: int) -> int:
    """32 bits, each of which depends on all of the arguments."""
    mixed = wrapping_mul(value ^ key ^ (step << 40), 0x3C79AC492BA7B653)
    return shift_right(wrapping_mul(mixed ^ shift_right(mixed, 32), 0x1C69B3F74AC4AE35), 32)


@device
def _permute(number: int, count: int, key: int) -> int:
    """Takes the number as a row and a column in a nearly square grid, and moves each by the other's hash."""
    column_bits = max((highest_bit(count) + 1) >> 1, _LEAST_SIDE_BITS)
    rows = max((count >> column_bits) + 1, 1 << _LEAST_SIDE_BITS)
    row, column = number >> column_bits, number & low_bits(column_bits)
    for step in range(_ROUNDS):
        row += shift_right(wrapping_mul(_hash(column, key, 2 * step), rows), 32)
        row = choose(row >= rows, row - rows, row)
        column ^= _hash(row, key, 2 * step + 1) & low_bits(column_bits)
    return (row << column_bits) | column


@Kernel
def shuffle_documents(item: int, count: int, key: int, first: int, size: int, documents: I64) -> None:
    """Writes which of `count` documents are at `size` places from `first`."""
    for k in range(size):  # This loop has no branch, so it is vectorised.
        documents[k] = _permute(first + k, count, key)
    for k in range(size):
        while documents[k] >= count:
            documents[k] = _permute(documents[k], count, key)


def shuffled(count: int, seed: object, start: int, stop: int) -> np.ndarray:
    """Which of `count` documents are at these places. `repr` must spell `seed` alike in every process."""
    key = int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:8]) >> 1
    documents = np.empty(stop - start, np.int64)
    shuffle_documents(count, key, start, len(documents), torch.from_numpy(documents))
    return documents
