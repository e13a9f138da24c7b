import os
from collections import Counter

import numpy as np
import pytest
import torch

from gputok import CorpusDataset, GputokError, PackedLoader
from gputok.corpus.permutation import shuffle_documents
from tests.loader.helpers import corpus_of, split_at_eos


def order(count, seed, first=0, size=None):
    documents = torch.empty(size or count, dtype=torch.int64)
    key = int(np.random.default_rng(seed).integers(1 << 63))
    shuffle_documents(count, key, first, len(documents), documents)
    return documents.numpy()


@pytest.mark.parametrize("count", [1, 2, 3, 255, 256, 257, 1023, 1024, 100_003])
def test_the_order_has_each_document_once(count):
    assert np.array_equal(np.sort(order(count, count)), np.arange(count))


def test_every_order_of_a_few_documents_is_as_likely():
    counts = Counter(tuple(order(4, seed)) for seed in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 50  # Chi-squared, at 0.1%.


@pytest.mark.parametrize("count", [1 << 17, 3 * 10**10])
def test_neighbours_come_from_unrelated_places(count):
    tenths = order(count, 0, count - 100_000, 100_000) * 10 // count
    pairs = np.bincount(tenths[::2] * 10 + tenths[1::2], minlength=100)
    assert ((pairs - 500) ** 2 / 500).sum() < 149  # Chi-squared, at 0.1%.


def test_each_seed_and_epoch_has_its_own_order_across_all_shards(small_windows, tok, corpus):
    numbers = {tuple(ids.tolist()): number for number, ids in enumerate(corpus)}

    def epoch(seed, number):
        (loader := PackedLoader(corpus, tok, 2, 64, seed=seed, drop_last=False)).set_epoch(number)
        return tuple(numbers[document] for document in split_at_eos(loader))

    orders = {epoch(seed, number) for seed, number in [(0, 0), (0, 0), (0, 1), (1, 0), (-1, 0)]}
    assert len(orders) == 4
    assert len(corpus.manifest["shards"]) > 4
    for shuffled in orders:
        assert tuple(sorted(shuffled)) == epoch(None, 3) == tuple(range(len(corpus)))
        assert {number // 100 for number in shuffled[:37]} == {0, 1, 2, 3}


@pytest.mark.parametrize("pointer", [-2, 1 << 40, (1 << 63) - 1])
def test_a_corrupt_index_is_named_and_never_followed(pointer, tok, tmp_path):
    corpus_of(["one", "two", "three"], tok, tmp_path)
    with (tmp_path / "shards/shard-0000000.idx").open("r+b") as index:
        index.seek(34 + 3 * 4 + 8)
        index.write(pointer.to_bytes(8, "little", signed=True))
    with pytest.raises(GputokError, match=r"shard-0000000\.idx is corrupt"):
        list(PackedLoader(CorpusDataset(tmp_path / "shards"), tok, 1, 2, seed=0))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="open files are counted through /proc")
def test_mapped_shards_hold_no_open_files(tok, corpus):
    batches = iter(PackedLoader(CorpusDataset(corpus._folder), tok, 2, 8, seed=0))
    next(batches)
    files = map(os.path.realpath, os.scandir("/proc/self/fd"))
    assert not [file for file in files if file.startswith(str(corpus._folder))]
