"""Finds the ids of the documents at any places of a shuffled corpus."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from gputok.corpus.dataset import CorpusDataset, mapped_shards, stored_numbers
from gputok.corpus.permutation import shuffled
from gputok.errors import FormatError
from gputok.loader.window import COLUMNS, IDS, LENGTH, MASK, range_of
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, host_memory, load_word
from gputok.structures.tensors import ends_of, table


class _Shards(NamedTuple):
    """An entry for each shard of a corpus."""

    firsts: I64  # The number of its first document; and after the last shard, the count of them.
    pointers: I64  # This and the next two are addresses in its maps.
    ids: I64
    masks: I64  # 0 if it has none.
    tokens: I64
    shards: int
    id_shift: int  # From a count of ids to one of bytes.


@Kernel
def locate_documents(item: int, corpus: _Shards, documents: I64, count: int, spans: I64) -> None:
    """Writes their spans. One that lies outside its shard gets `-1 - shard` as its length.

    A document ends where the next one starts, so finding it costs one cache miss.
    """
    for k in range(count):
        shard = range_of(documents[k], corpus.firsts, corpus.shards)
        pointers, at = host_memory(corpus.pointers[shard], 1), 8 * (documents[k] - corpus.firsts[shard])
        is_last = documents[k] + 1 == corpus.firsts[shard + 1]
        start = load_word(pointers, at) >> corpus.id_shift
        stop = corpus.tokens[shard] if is_last else load_word(pointers, at + 8) >> corpus.id_shift
        is_inside = 0 <= start <= stop <= corpus.tokens[shard]
        spans[COLUMNS * k + IDS] = corpus.ids[shard] + (start << corpus.id_shift) if is_inside else 0
        spans[COLUMNS * k + MASK] = corpus.masks[shard] + start if corpus.masks[shard] else 0
        spans[COLUMNS * k + LENGTH] = stop - start if is_inside else -1 - shard


class ShuffledCorpus:
    """A corpus as an endless row of documents: each time through it, they have a new order.

    `seed` is anything that `repr` spells the same in every process, or None to keep them in order.
    """

    def __init__(self, corpus: CorpusDataset, id_bytes: int, seed: object) -> None:
        self._corpus, self._shards, self._seed = corpus, mapped_shards(corpus), seed
        self._count: int = corpus.manifest["documents"]
        for shard in self._shards:
            if shard.ids.itemsize != id_bytes or not len(shard.pointers):
                raise FormatError(f"{shard.prefix}.idx does not agree with the manifest.")

        def column(values: Iterable[int]) -> torch.Tensor:
            return table(list(values), np.int64)

        firsts = ends_of([len(shard.pointers) for shard in self._shards])
        self._table = _Shards(
            firsts=column(firsts),
            pointers=column(shard.pointers.ctypes.data for shard in self._shards),
            ids=column(shard.ids.ctypes.data for shard in self._shards),
            masks=column(0 if shard.mask is None else shard.mask.ctypes.data for shard in self._shards),
            tokens=column(len(shard.ids) for shard in self._shards),
            shards=len(self._shards),
            id_shift=id_bytes.bit_length() - 1,
        )

    def spans(self, start: int, stop: int) -> np.ndarray:
        documents = stored_numbers(self._corpus, self._documents(start, stop))
        spans = np.empty((stop - start, COLUMNS), np.int64)
        locate_documents(self._table, torch.from_numpy(documents), len(documents), torch.from_numpy(spans))
        if (least := spans[:, LENGTH].min(initial=0)) < 0:
            raise self._shards[-1 - least].corrupt()
        return spans

    def _documents(self, start: int, stop: int) -> np.ndarray:
        """The numbers of those at these places in the endless row."""
        documents = np.empty(stop - start, np.int64)
        for repeat in range(start // self._count, -(-stop // self._count)):
            offset = repeat * self._count
            first = max(start - offset, 0)
            part = documents[offset + first - start :][: self._count - first]
            if self._seed is None:
                part[:] = np.arange(first, first + len(part))
            else:
                part[:] = shuffled(self._count, (self._seed, repeat), first, first + len(part))
        return documents
