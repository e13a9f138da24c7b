"""Finds a key's index in a fixed list, by perfect hashing: two loads, and no branch.

    pilots  | a byte for every three keys |     chosen so that no two keys share a slot
    slots   | key, index |                      one word each, and most in use

Lookups miss the cache more than they compute, so the table is as small as it can be. Values stay
with the caller, in the list's order, which keeps the common ones together.
"""

import random
from typing import Any, NamedTuple

import numpy as np

from gputok.errors import UnsupportedError
from gputok.runtime.language import I64, U8, choose, device, shift_right, wrapping_mul
from gputok.structures.tensors import table

MISSING = -1
_SPREAD = 0x2545F4914F6CDD1D


class KeyIndex(NamedTuple):
    pilots: U8
    slots: I64
    buckets: int
    size: int
    factor: int
    index_bits: int

    @device
    def find(self, key: int) -> int:
        return self.index_in(self.slot_for(key), key)

    @device
    def slot_for(self, key: int) -> int:
        hashed = wrapping_mul(key, self.factor)
        pilot = self.pilots[shift_right(hashed, 32) * self.buckets >> 32]
        spread = wrapping_mul(hashed ^ shift_right(hashed, 32) ^ pilot, _SPREAD)
        return shift_right(spread, 32) * self.size >> 32

    @device
    def index_in(self, slot: int, key: int) -> int:
        entry = self.slots[slot]
        return choose(entry >> self.index_bits == key, entry & ~(-1 << self.index_bits), MISSING)


def build_key_index(keys: Any) -> KeyIndex:
    """Keys are not negative. Where one is repeated, its last index counts."""
    given = np.asarray(keys, np.int64)
    index_bits = len(given).bit_length()
    if int(given.max(initial=0)).bit_length() + index_bits > 63:
        raise UnsupportedError("The vocabulary is too large for its tables.")
    keys, from_end = np.unique(given[::-1], return_index=True)
    entries = np.append(keys << index_bits | len(given) - 1 - from_end, MISSING)
    buckets, size, factors = len(keys) // 3 + 1, len(keys) * 9 // 7 + 8, random.Random(0)
    while True:
        factor = factors.getrandbits(63) | 1
        if placed := _place(keys.astype(np.uint64) * np.uint64(factor), buckets, size):
            pilots, slots = table(placed[0], np.uint8), table(entries[placed[1]], np.int64)
            return KeyIndex(pilots, slots, buckets, size, factor, index_bits)
        size += size // 32 + 1


def _scaled(hashes: np.ndarray, size: int) -> np.ndarray:
    return (hashes >> np.uint64(32)).astype(np.int64) * size >> 32


def _place(hashes: np.ndarray, buckets: int, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Each bucket's pilot and each slot's key. The fullest buckets choose first, many at once."""
    bucket = _scaled(hashes, buckets)
    order, folded = np.argsort(bucket), hashes ^ hashes >> np.uint64(32)
    counts = np.bincount(bucket, minlength=buckets)[bucket[order]]
    pilots, owners = np.zeros(buckets, np.uint8), np.full(size, MISSING, np.int32)
    for count in np.unique(counts)[::-1]:
        waiting = order[counts == count].reshape(-1, count)
        for pilot in range(256):
            slots = _scaled((folded[waiting] ^ np.uint64(pilot)) * np.uint64(_SPREAD), size)
            trying = np.flatnonzero((owners[slots] == MISSING).all(axis=1))
            slots, keys = slots[trying], waiting[trying]
            owners[slots] = keys
            won = (owners[slots] == keys).all(axis=1)
            owners[slots[~won]] = MISSING
            owners[slots[won]], pilots[bucket[keys[won, 0]]] = keys[won], pilot
            waiting = np.delete(waiting, trying[won], axis=0)
            if not len(waiting):
                break
        else:
            return None
    return pilots, owners
