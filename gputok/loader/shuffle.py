"""Finds the documents at any places of a shuffled corpus, without a table of the order.

The order is a Feistel network, which maps each number of so many bits to another, one to one. A
result beyond the last document is mapped again until it is in range. So the order takes no memory,
and does not depend on any library's random numbers. Loader states rely on it: it must never change.
"""

from typing import NamedTuple

import numpy as np
import torch

from gputok.corpus.dataset import CorpusDataset, mapped_shards
from gputok.errors import FormatError
from gputok.loader.window import COLUMNS, IDS, LENGTH, MASK
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    I64,
    choose,
    device,
    highest_bit,
    host_memory,
    load_word,
    low_bits,
    shift_right,
    wrapping_mul,
)
from gputok.structures.tensors import ends_of, table

IN_ORDER = -1  # As a seed.
_ROUNDS = 3  # Each changes both halves of the number.
_LEAST_BITS = 8  # With fewer, some orders of a tiny corpus would be likelier than others.


class _Shards(NamedTuple):
    """An entry for each shard of a corpus."""

    firsts: I64  # The number of its first document; and after the last shard, the count of them.
    lengths: I64  # This and the next three are addresses in its maps.
    pointers: I64
    ids: I64
    masks: I64  # 0 if it has none.
    tokens: I64
    shards: int
    id_shift: int  # From a count of ids to one of bytes.


@device
def _mix(value: int) -> int:
    """A hash in which every bit of the value affects the high bits."""
    value = wrapping_mul(value ^ shift_right(value, 29), 0x3C79AC492BA7B653)
    return wrapping_mul(value ^ shift_right(value, 32), 0x1C69B3F74AC4AE35)


@device
def _permute(number: int, count: int, key: int) -> int:
    bits = max(highest_bit(count - 1) + 1, _LEAST_BITS)
    half = bits >> 1
    while True:
        high, low = number >> half, number & low_bits(half)
        for step in range(_ROUNDS):
            high ^= shift_right(_mix(low ^ key ^ (2 * step << 40)), 32) & low_bits(bits - half)
            low ^= shift_right(_mix(high ^ key ^ ((2 * step + 1) << 40)), 32) & low_bits(half)
        number = high << half | low
        if number < count:
            return number


@device
def _shard_of(corpus: _Shards, document: int) -> int:
    shard, candidates = 0, corpus.shards
    while candidates > 1:
        half = candidates >> 1
        shard = choose(corpus.firsts[shard + half] <= document, shard + half, shard)
        candidates -= half
    return shard


@Kernel
def locate_documents(item: int, corpus: _Shards, seed: int, start: int, count: int, spans: I64) -> None:
    """Writes the spans of `count` documents. One that lies outside its shard gets `-1 - shard` as length."""
    documents = corpus.firsts[corpus.shards]
    repeat, place = start // documents, start % documents
    for k in range(count):
        spans[COLUMNS * k] = place if seed == IN_ORDER else _permute(place, documents, _mix(seed ^ repeat))
        place += 1
        if place == documents:
            repeat, place = repeat + 1, 0
    # This loop is apart so that the processor can wait for several documents' entries at once.
    for k in range(count):
        shard = _shard_of(corpus, spans[COLUMNS * k])
        document = spans[COLUMNS * k] - corpus.firsts[shard]
        length = load_word(host_memory(corpus.lengths[shard], 1), 4 * document) & 0xFFFFFFFF
        first = load_word(host_memory(corpus.pointers[shard], 1), 8 * document) >> corpus.id_shift
        is_inside = first >= 0 and first + length <= corpus.tokens[shard]
        spans[COLUMNS * k + IDS] = corpus.ids[shard] + (first << corpus.id_shift)
        spans[COLUMNS * k + MASK] = corpus.masks[shard] + first if corpus.masks[shard] else 0
        spans[COLUMNS * k + LENGTH] = length if is_inside else -1 - shard


class ShuffledCorpus:
    """A corpus as an endless row of documents: each time through it, they have a new order."""

    def __init__(self, corpus: CorpusDataset, id_bytes: int, seed: int) -> None:
        self._shards, self._seed = mapped_shards(corpus), seed
        for shard in self._shards:
            if shard.ids.itemsize != id_bytes or not len(shard.lengths):
                raise FormatError(f"{shard.prefix}.idx does not agree with the manifest.")
        addresses = (
            table([0 if view is None else view.ctypes.data for view in views], np.int64)
            for views in zip(*((s.lengths, s.pointers, s.ids, s.mask) for s in self._shards))
        )
        self._table = _Shards._make(
            [
                table(ends_of([len(shard.lengths) for shard in self._shards]), np.int64),
                *addresses,
                table([len(shard.ids) for shard in self._shards], np.int64),
                len(self._shards),
                id_bytes.bit_length() - 1,
            ]
        )

    def spans(self, start: int, stop: int) -> np.ndarray:
        spans = np.empty((stop - start, COLUMNS), np.int64)
        locate_documents(self._table, self._seed, start, stop - start, torch.from_numpy(spans))
        if (least := spans[:, LENGTH].min(initial=0)) < 0:
            raise self._shards[-1 - least].corrupt()
        return spans
