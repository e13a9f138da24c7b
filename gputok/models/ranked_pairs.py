"""The merges in the form that suits many lookups at once, on a CPU.

Half of all lookups find nothing, so a small filter comes first. A slot of the index then holds the
pair's rank, and the merged token is read only for the pairs that are merged.
"""

from typing import NamedTuple

import numpy as np

from gputok.models.merging import Merges
from gputok.runtime.language import I32, I64, device, shift_right, wrapping_mul
from gputok.structures.key_index import MISSING, KeyIndex
from gputok.structures.tensors import table

_FILTER_BITS = 8  # At least so many for each pair.


class RankedPairs(NamedTuple):
    ranks: KeyIndex  # In place of an index it has a rank: equal for equal ranks, and in their order.
    merged: I32  # By slot.
    filter: I64  # A bit for the hash of each key.
    filter_shift: int

    @device
    def may_hold(self, key: int) -> int:
        bit = shift_right(wrapping_mul(key, self.ranks.factor), self.filter_shift)
        return (self.filter[bit >> 6] >> (bit & 63)) & 1


def build_ranked_pairs(merges: Merges) -> RankedPairs:
    index, results = merges.pairs, merges.results.numpy()[1:]
    slots = index.slots.numpy().copy()
    used = np.flatnonzero(slots != MISSING)
    keys, pairs = np.divmod(slots[used], 1 << index.index_bits)
    ranks, merged = results >> 32, np.zeros(len(slots), np.int32)
    slots[used] = (keys << index.index_bits) | ranks.searchsorted(ranks)[pairs]
    merged[used] = results[pairs] & 0xFFFFFFFF
    bits = max(_FILTER_BITS * len(used), 64).bit_length()
    is_set = np.zeros(1 << bits, bool)
    is_set[(keys.astype(np.uint64) * np.uint64(index.factor)) >> np.uint64(64 - bits)] = True
    words = np.packbits(is_set, bitorder="little").view(np.int64)
    return RankedPairs(
        index._replace(slots=table(slots, np.int64)), table(merged), table(words, np.int64), 64 - bits
    )
