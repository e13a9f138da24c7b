import random

import numpy as np
import pytest

from gputok import PackedLoader
from gputok.loader.best_fit import pack_whole
from gputok.loader.window import COLUMNS, IDS, LENGTH, Window
from tests.loader.helpers import spans


def rooms_left(lengths, seq_len):
    """The padding in each row that has any."""
    table = np.zeros((len(lengths), COLUMNS), np.int64)
    table[:, IDS], table[:, LENGTH] = 8, lengths
    packed = pack_whole(Window({}, table, 2, None), seq_len).spans
    return sorted(packed[packed[:, IDS] == 0, LENGTH].tolist())


@pytest.mark.parametrize("seq_len", [1, 8, 63, 64, 65, 256, 1000, 70_000])
def test_it_is_best_fit_decreasing(seq_len):
    lengths, rooms = random.Random(seq_len).choices(range(seq_len + 1), k=300), []
    for length in sorted(filter(None, lengths), reverse=True):
        room = min((room for room in rooms if room >= length), default=seq_len)
        if room < seq_len:
            rooms.remove(room)
        rooms.append(room - length)
    assert rooms_left(lengths, seq_len) == sorted(filter(None, rooms))


@pytest.mark.parametrize(("median", "seq_len"), [(40, 512), (300, 2048), (1000, 4096)])
def test_lengths_like_those_of_chats_waste_under_two_percent(median, seq_len):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.7, 4096).astype(int)
    assert sum(rooms_left(lengths, seq_len)) < 0.02 * lengths.sum()


@pytest.mark.parametrize("seq_len", [100, 1024])
def test_only_long_documents_are_cut_and_they_are_counted(seq_len, small_windows, tok, chats):
    expected = [
        (ids[at : at + seq_len].tolist(), [-100, *chats.labels(k)[at + 1 : at + seq_len].tolist()])
        for k, ids in enumerate(chats)
        for at in range(0, len(ids), seq_len)
    ]
    loader = PackedLoader(chats, tok, 3, seq_len, seed=0, packing="whole", drop_last=False)
    assert sorted(spans(loader)) == sorted(expected)
    assert loader.long_documents == sum(len(ids) > seq_len for ids in chats)
    assert bool(loader.long_documents) == (seq_len == 100)


def test_texts_are_packed_whole_too(tok, texts):
    loader = PackedLoader(iter(texts), tok, 3, 512, packing="whole", drop_last=False)
    assert sorted(ids for ids, _ in spans(loader)) == sorted(tok.encode_batch(texts, add_eos=True).tolist())
