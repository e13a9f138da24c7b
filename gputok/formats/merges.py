"""Merges for formats that rank tokens rather than pairs."""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from gputok.errors import UnsupportedError
from gputok.limits import MAX_MERGES


def merges_by_splitting(ids: Mapping[str, int], ranks: Mapping[str, int]) -> np.ndarray:
    """Any two neighbours that make a token merge, at that token's rank: "abc" is a+bc or ab+c."""
    find = ids.get
    merges = [
        (left, right, rank, ids[token])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if (left := find(token[:cut])) is not None and (right := find(token[cut:])) is not None
    ]
    if len(merges) > MAX_MERGES:
        raise UnsupportedError(f"There are more than {MAX_MERGES:,} merges.")
    return np.fromiter(chain.from_iterable(merges), np.int64, 4 * len(merges)).reshape(-1, 4)
