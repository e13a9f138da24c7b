"""Cuts many items into batches of about one size."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from operator import length_hint
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def batched(
    items: Iterable[Item], size: int, size_of: Callable[[Item], int] = length_hint, most_items: int = 0
) -> Iterator[list[Item]]:
    """Lists that each end with the item that brings them to `size`, or to `most_items` if that is given.

    An item counts one more than its size, so that empty ones fill a batch too. No item is read before
    the batch that it belongs to is asked for.
    """
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size_of(item) + 1
        if total >= size or len(batch) == most_items:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def batch_bounds(ends: np.ndarray, size: int) -> list[tuple[int, int]]:
    """The first and the stop of each batch, for items whose running total of sizes is known.

    A batch has less than twice `size`, or else is one item.
    """
    total = int(ends[-1]) if len(ends) else 0
    places = np.arange(size, total, size)
    crossing = np.searchsorted(ends, places, "right")  # The item that holds each place.
    large = crossing[ends[crossing] - np.where(crossing, ends[crossing - 1], 0) >= size]
    return list(pairwise(np.unique(np.concatenate([[0, len(ends)], crossing, large + 1])).tolist()))
