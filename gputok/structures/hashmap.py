"""A cuckoo hash map from non-negative int64 to int64. A lookup is two loads and no branch."""

import random
from typing import Any, NamedTuple

import numpy as np

from gputok.runtime.language import I64, device, shift_right, wrapping_mul
from gputok.structures.tensors import table

MISSING = -1


class HashMap(NamedTuple):
    """`slots` is | key | value | pairs, a power of two of them. A key is in one of its two."""

    slots: I64
    shift: int
    first_factor: int
    second_factor: int

    @device
    def get(self, key: int) -> int:
        mixed = key ^ shift_right(key, 29)
        first = 2 * shift_right(wrapping_mul(mixed, self.first_factor), self.shift)
        second = 2 * shift_right(wrapping_mul(mixed, self.second_factor), self.shift)
        # All ones, which is MISSING, unless the key is there.
        in_first = self.slots[first + 1] | -(self.slots[first] != key)
        return in_first & (self.slots[second + 1] | -(self.slots[second] != key))


def build_hash_map(keys: Any, values: Any) -> HashMap:
    """Where a key is repeated, its last value counts."""
    keys, last = np.unique(np.asarray(keys, np.int64)[::-1], return_index=True)
    values = np.asarray(values, np.int64)[::-1][last]
    mixed = (keys ^ keys >> 29).astype(np.uint64)
    bits = max(len(keys) * 9 // 4, 2).bit_length()
    factors, attempts = random.Random(0), 0
    while True:
        shift = 64 - bits - attempts // 4
        pair = [factors.getrandbits(63) | 1 for _ in range(2)]
        homes = (np.outer(np.array(pair, np.uint64), mixed) >> np.uint64(shift)).astype(np.int64)
        owners = _settle(homes, 1 << 64 - shift)
        if owners is not None:
            entries = np.column_stack([np.append(keys, MISSING), np.append(values, MISSING)])
            return HashMap(table(entries.take(owners, axis=0), np.int64), shift, *pair)
        attempts += 1


def _settle(homes: np.ndarray, size: int) -> np.ndarray | None:
    """The key in each slot, or -1. All homeless keys move in at once, evicting who was there."""
    owners = np.full(size, -1, np.int32)
    side = np.zeros(homes.shape[1], np.int8)
    homeless = np.arange(homes.shape[1])
    for _ in range(500):
        if not len(homeless):
            return owners
        slots = homes[side[homeless], homeless]
        evicted = owners[slots]
        owners[slots] = homeless
        won = owners[slots] == homeless
        homeless = np.concatenate([homeless[~won], evicted[won & (evicted >= 0)]])
        side[homeless] ^= 1
    return None
