"""Offsets and word ids of rows that are divided among runs, and as columns without padding."""

import pytest
import torch

from gputok import Text, Tokenizer, pad_sequences
from gputok.backends import chunks
from tests import trained
from tests.conformance.test_random_pipelines import ADDED, draw_pipeline
from tests.helpers import assert_rows, on, twin_of, unpadded
from tests.texts import odd_texts, seeds, sentences

BOTH = {"return_offsets_mapping": True, "return_word_ids": True}


def by_row(rows, name):
    return [part.tolist() for part in getattr(rows, name).split(rows.lengths.tolist())]


def assert_positions(tok, reference, texts, pack=list):
    rows, encodings = tok.encode_batch(pack(texts), **BOTH), reference.encode_batch(texts)
    assert_rows(texts, rows.tolist(), [e.ids for e in encodings])
    offsets = [list(map(list, e.offsets)) for e in encodings]
    assert_rows(texts, by_row(rows, "offset_mapping"), offsets, "offsets")
    words = [[-1 if word is None else word for word in e.word_ids] for e in encodings]
    assert_rows(texts, by_row(rows, "word_ids"), words, "word ids")


@pytest.fixture
def parts(monkeypatch):
    """The number of parts of each row that is divided."""
    counts, divide = [], chunks._parts

    def counting(*arguments):
        counts.append(len(found := list(divide(*arguments))))
        return found

    monkeypatch.setattr(chunks, "_parts", counting)
    return counts


@pytest.mark.parametrize("pack", [list, Text.from_strings])
@pytest.mark.parametrize("family", ["gpt2", "roberta", "bert", "t5", "llama"])
def test_long_rows_are_divided(family, pack, backend, parts):
    texts = [" ".join(sentences(30, 1)), "short", " </s> é ".join(sentences(40, 2))]
    assert_positions(on(backend, trained.load(family), chunk=500), trained.reference(family), texts, pack)
    assert (parts and max(parts) > 2) or (pack is not list and backend != "cpu")


@pytest.mark.parametrize("seed", seeds(40))
def test_long_rows_of_random_pipelines(seed):
    reference, tok = twin_of(draw_pipeline(seed), "checked", chunk=150)
    mixed = [text for pair in zip(sentences(40, seed), odd_texts(40, seed, ADDED)) for text in pair]
    assert_positions(tok, reference, [" ".join(mixed[:40]), " ".join(mixed[41:])])


@pytest.mark.parametrize("start", ["\x01", "\x01\x02\x03", "it</s>\x01"])
def test_a_row_whose_offsets_lag_behind(start, backend):
    """The reference forgets characters that the charsmap removes from the start of a piece."""
    reference, texts = trained.reference("t5"), [start + "the " + " ".join(sentences(40)), "\x01a", "½\x01 a"]
    assert reference.encode("\x01the").offsets[0][0] == 0
    assert_positions(on(backend, trained.load("t5"), chunk=500), reference, texts)


@pytest.mark.parametrize("family", ["roberta", "bert"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 9, "truncation_side": "left"},
        {"max_length": 12, "return_overflowing_tokens": True, "stride": 2},
        {"is_split_into_words": True, "dtype": torch.int32},
    ],
)
@pytest.mark.parametrize("paired", [False, True])
def test_columns_are_the_padded_results_without_padding(family, options, paired, backend):
    tok, texts = on(backend, trained.load(family)), ["", *sentences(12)]
    texts = [text.split() for text in texts] if "is_split_into_words" in options else texts
    names = "token_type_ids", "sequence_ids", "special_tokens_mask"
    options = options | BOTH | {f"return_{name}": True for name in names}
    pairs = texts[::-1] if paired else None
    rows, batch = tok.encode_batch(texts, pairs, **options), tok(texts, pairs, **options)
    assert rows.tolist() == unpadded(batch, "input_ids")
    assert set(rows.columns) == {"offset_mapping", "word_ids", *names}
    for name in rows.columns:
        assert by_row(rows, name) == unpadded(batch, name), name
        assert by_row(rows[[2, 0]], name) == unpadded(batch, name)[2::-2], name
        assert pad_sequences(rows, tok.pad_token_id)[name].tolist() == batch[name].tolist(), name
    if "stride" in options:
        assert rows.overflow_to_sample_mapping.equal(batch.overflow_to_sample_mapping)


def test_an_error_carries_its_row():
    tok, words = Tokenizer.default("cpu"), [["fine"], [], ["also", "\ud800"]]
    for call, row in (
        (lambda: tok(["fine", 3]), 1),
        (lambda: tok.count(["a" * 3_000_000] * 3 + ["\ud800"]), 3),
        (lambda: tok.encode_batch(words, is_split_into_words=True), 2),
    ):
        with pytest.raises((TypeError, ValueError), match=f"Row {row} ") as caught:
            call()
        assert caught.value.row == row
