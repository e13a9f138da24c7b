"""BPE's merges as a cuckoo hash table, in which most lookups make one load.

    entry:  | right, left | rank and _LOOK_ON, merged |        32 bits each: one 16-byte load

A pair is in one of two places. _LOOK_ON says that some pair whose first place this is lies in its
second. The model's own table is smaller, which suits a CPU's caches, but takes three loads that
each wait for the one before.
"""

from typing import Any, NamedTuple

import numpy as np

from gputok.models.merging import NO_MERGE, Merges
from gputok.runtime.language import I64, choose, device
from gputok.runtime.warp import load_vector
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import table

_LOOK_ON = 1 << 30
_ROUNDS = 200


class PairTable(NamedTuple):
    entries: I64
    size: int
    factor: int

    @device
    def look_up(self, left: int, right: int) -> tuple[int, int]:
        """The rank, or NO_MERGE, and the merged id."""
        first, second = _places(left, right, self.factor, self.size)
        key = (left << 32) | (right & 0xFFFFFFFF)
        found, result = load_vector(self.entries, 2 * first)
        # With no branch, several lookups overlap. Lanes that are done all load entry 0, which is cheap.
        looks_on = (found != key) & ((result & _LOOK_ON) != 0)
        other, others_result = load_vector(self.entries, 2 * choose(looks_on, second, 0))
        result = choose(found == key, result, choose(other == key, others_result, NO_MERGE))
        return result & NO_MERGE, result >> 32


@device
def _places(left: Any, right: Any, factor: int, size: int) -> tuple[Any, Any]:
    """Also takes arrays. Every step keeps to 32 bits."""
    mixed = (left * factor + right * 0x2C1B3C6D) & 0xFFFFFFFF
    first = ((mixed ^ (mixed >> 15)) * 0x297A2D39) & 0xFFFFFFFF
    second = ((first ^ (first >> 13) ^ right) * 0x1B873593) & 0xFFFFFFFF
    return (first * (size & 0x7FFFFFFF)) >> 32, (second * (size & 0x7FFFFFFF)) >> 32


def build_pair_table(merges: Merges) -> PairTable:
    left, right, rank, merged = merges.listed()
    size, factors = len(left) * 12 // 5 + 8, np.random.default_rng(0)
    while True:
        factor = int(factors.integers(1 << 30)) | 1
        choices = np.stack(_places(left, right, factor, size))
        if (owners := _place(choices, size)) is not None:
            keys, results = np.append((left << 32) | right, -1), np.append((merged << 32) | rank, NO_MERGE)
            entries = np.column_stack([keys[owners], results[owners]])
            entries[choices[0][owners[choices[0]] != np.arange(len(left))], 1] |= _LOOK_ON
            return PairTable(table(entries, np.int64), size, factor)
        size += size // 16


def _place(choices: np.ndarray, size: int) -> np.ndarray | None:
    """Each place's pair. All homeless pairs move in at once, and any pushed out try their other place."""
    owners, sides = np.full(size, MISSING), np.zeros(choices.shape[1], np.intp)
    homeless = np.arange(choices.shape[1])
    for _ in range(_ROUNDS):
        if not len(homeless):
            return owners
        places = choices[sides[homeless], homeless]
        evicted = owners[places]
        owners[places] = homeless
        won = owners[places] == homeless
        homeless = np.concatenate([homeless[~won], evicted[won & (evicted != MISSING)]])
        sides[homeless] ^= 1
    return None
