import numpy as np
import pytest
import torch

from gputok import GputokError, Text
from gputok.collate import counting
from tests import trained
from tests.texts import TRICKY, sentences

TEXTS = [*sentences(300), "", *TRICKY[:40]]


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(counting, "_SLICE", 2000)
    monkeypatch.setattr(counting, "_ARROW_ROWS", 100)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_special_tokens": False},
        {"max_length": 9},
        {"split_special_tokens": True},
        {"dtype": torch.int32},
    ],
)
def test_counts_are_the_lengths(options):
    tok = trained.load("roberta")
    for texts in (TEXTS, "one text", []):
        found, expected = tok.count(texts, **options), tok.encode_batch(texts, **options).lengths
        assert found.equal(expected) and found.dtype == expected.dtype


def test_containers():
    tok, pa = trained.load("gpt2"), pytest.importorskip("pyarrow")
    arrays = pa.array(TEXTS), pa.chunked_array([TEXTS[:7], TEXTS[7:]]), pa.array(TEXTS).dictionary_encode()
    for texts in (iter(TEXTS), np.array(TEXTS, object), Text.from_strings(TEXTS), *arrays):
        assert tok.count(texts).equal(tok.encode_batch(TEXTS).lengths)


def test_words_and_dropout():
    tok, words = trained.load("roberta"), [text.split() for text in TEXTS]
    for rows in (words, " ".join(TEXTS).split()):
        expected = tok.encode_batch(rows, is_split_into_words=True).lengths
        assert tok.count(rows, is_split_into_words=True).equal(expected)
    first, second = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = tok.encode_batch(TEXTS, dropout=0.3, generator=first).lengths
    assert tok.count(TEXTS, dropout=0.3, generator=second).equal(expected)


@pytest.mark.parametrize("pack", [list, iter, Text.from_strings])
def test_few_ids_exist_at_once(pack, monkeypatch):
    tok, sizes = trained.load("gpt2"), []
    encode = tok._encoder.ragged

    def noting(*arguments):
        sizes.append(len((ragged := encode(*arguments)).ids))
        return ragged

    monkeypatch.setattr(tok._encoder, "ragged", noting)
    assert tok.count(pack(sentences(2000))).sum() == sum(sizes)
    assert max(sizes) < 2000 < sum(sizes) / 10


@pytest.mark.parametrize("bad", [None, 7, "\ud800"])
def test_an_error_names_its_row_in_the_whole_input(bad):
    with pytest.raises(GputokError, match=f"Row {len(TEXTS)} "):
        trained.load("gpt2").count([*TEXTS, bad])


def test_an_unknown_option():
    with pytest.raises(GputokError, match="padding"):
        trained.load("gpt2").count([], padding=True)
