"""A call's options, against transformers."""

import itertools

import numpy as np
import pytest
import torch

import gputok
from gputok import GputokError, Tokenizer
from tests import trained
from tests.helpers import on
from tests.texts import sentences

TEXTS, PAIRS = [*sentences(9, 1), "", " Hello  world "], [*sentences(9, 2), "to be", ""]
EVERYTHING = {f"return_{name}": True for name in ("offsets_mapping", "special_tokens_mask")}
GRID = list(
    itertools.product(
        [{"padding": True}, {"padding": "max_length"}, {"padding": True, "pad_to_multiple_of": 8}],
        ["longest_first", "only_first", "only_second"],
        [24, 41],
        ["right", "left"],
        [False, True],
        [{}, {"return_overflowing_tokens": True}, {"return_overflowing_tokens": True, "stride": 3}],
    )
)


def assert_same_batch(tok, reference, *texts, **options):
    expected = reference(*texts, **options, **EVERYTHING, return_tensors="pt")
    batch = tok(*texts, **options, **EVERYTHING, return_word_ids=True, return_sequence_ids=True)
    assert set(batch) == {*expected, "word_ids", "sequence_ids"}
    plain = tok(*texts, **options)
    for name, tensor in expected.items():
        assert batch[name].tolist() == tensor.tolist(), (name, options)
        assert plain.get(name, tensor).tolist() == tensor.tolist(), (name, options)
    for row, encoding in enumerate(expected.encodings):
        assert batch.word_ids(row) == encoding.word_ids, options
        is_text = [not special for special in encoding.special_tokens_mask]
        assert [text is not None for text in batch.sequence_ids(row)] == is_text
        if "return_overflowing_tokens" not in options and any(is_text):
            assert batch.sequence_ids(row) == encoding.sequence_ids, options


def assert_same_over_the_grid(tok, reference):
    for padding, strategy, length, side, paired, windows in GRID:
        if (strategy == "only_second" and not paired) or (length % 8 and len(padding) > 1):
            continue
        reference.truncation_side = tok.truncation_side = reference.padding_side = tok.padding_side = side
        first, second = (
            [text[:8] if strategy == name else text for text in texts]
            for name, texts in (("only_second", TEXTS), ("only_first", PAIRS))
        )
        if strategy == "longest_first" and paired and windows.get("stride"):
            first = second = [text for text in TEXTS if len(text) > 40]
        assert_same_batch(
            tok,
            reference,
            first,
            second if paired else None,
            truncation=strategy,
            max_length=length,
            **padding,
            **windows,
        )


@pytest.mark.parametrize("family", ["bert", "roberta", "t5", "gpt2"])
def test_grid(family, backend):
    reference = trained.transformers_twin(family)
    assert_same_over_the_grid(on(backend, Tokenizer.from_transformers(reference, "cpu")), reference)


@pytest.mark.parametrize("name", ["bert-base-uncased", "roberta-base", "t5-small", "gpt2"])
def test_grid_on_real_files(data, name):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(data / "tokenizers" / name)
    reference.pad_token = reference.pad_token or reference.eos_token
    assert_same_over_the_grid(Tokenizer.from_transformers(reference, "cpu"), reference)


@pytest.mark.parametrize("family", ["bert", "roberta", "t5"])
def test_words(family, backend):
    reference = trained.transformers_twin(family)
    tok, words = (
        on(backend, Tokenizer.from_transformers(reference, "cpu")),
        [[*text.split(), "", "a b"] for text in TEXTS],
    )
    assert_same_batch(tok, reference, words, is_split_into_words=True, padding=True)
    assert_same_batch(
        tok,
        reference,
        words,
        words[::-1],
        is_split_into_words=True,
        padding=True,
        truncation=True,
        max_length=21,
    )
    assert (
        tok.encode(words[0], is_split_into_words=True, max_length=9)
        == reference(words[0], is_split_into_words=True, truncation=True, max_length=9).input_ids
    )


def test_targets_become_labels():
    reference = trained.transformers_twin("t5")
    batch = Tokenizer.from_transformers(reference, "cpu")(TEXTS, text_target=PAIRS, max_length=12)
    expected = reference(PAIRS, padding=True, truncation=True, max_length=12, return_tensors="pt")
    assert torch.equal(batch.labels, expected.input_ids.masked_fill(expected.attention_mask == 0, -100))


def test_masks_come_from_lengths_even_where_eos_pads(backend):
    tok = on(backend, trained.load("gpt2", eos_token="</s>", padding_side="left"))
    a = tok.token_to_id("a")
    batch = tok(
        ["a</s>", ""],
        add_eos=True,
        return_labels=True,
        return_position_ids=True,
        return_length=True,
        dtype=torch.int32,
    )
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[a, 2, 2], [2, 2, 2]],
        "attention_mask": [[1, 1, 1], [0, 0, 1]],
        "position_ids": [[0, 1, 2], [0, 0, 0]],
        "length": [3, 1],
        "labels": [[a, 2, 2], [-100, -100, 2]],
    }
    assert (batch.input_ids.dtype, batch.labels.dtype, batch.input_ids.device) == (
        torch.int32,
        torch.int64,
        tok.device,
    )


def test_bos_and_eos_are_ensured_once_and_survive_truncation():
    tok = trained.load("roberta", bos_token="<s>", eos_token="</s>")
    bare = tok.encode(TEXTS[0], add_special_tokens=False)
    assert tok.encode(TEXTS[0], add_bos=True, add_eos=True) == [0, *bare, 2]
    assert tok.encode(TEXTS[0], add_bos=False) == [*bare, 2]
    assert tok.encode(TEXTS[0], add_special_tokens=False, add_bos=True) == [0, *bare]
    assert tok.encode(TEXTS[0], max_length=4, truncation_side="left") == [0, *bare[-2:], 2]
    assert tok.encode(TEXTS[0], max_length=2) == [0, 2]
    assert tok.encode(TEXTS[0], max_length=4, truncation=False) == [0, *bare, 2]


def test_empty_batches_and_numpy(backend):
    tok = on(backend, trained.load("gpt2"))
    assert tok([]).input_ids.shape == (0, 0)
    assert tok([], padding="max_length", max_length=4).input_ids.shape == (0, 4)
    assert tok([""], return_offsets_mapping=True).offset_mapping.shape == (1, 0, 2)
    windows = tok([], [], max_length=4, return_overflowing_tokens=True, return_word_ids=True)
    assert windows["word_ids"].shape == (0, 0)
    assert tok.encode_batch([]).tolist() == tok.batch_decode([]) == []
    assert isinstance(tok("a", return_tensors="np").input_ids, np.ndarray)
    assert set(tok("a", return_attention_mask=False, return_token_type_ids=True)) == {
        "input_ids",
        "token_type_ids",
    }


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"max_length": 8, "stride": 6, "return_overflowing_tokens": True}, "Lower stride"),
        ({"max_length": 1}, "shorter than the template"),
        ({"text_pair": ["a"]}, "as many"),
        ({"text_target": ["a"]}, "as many"),
        ({"max_lenght": 8}, "Did you mean 'max_length'"),
        ({"truncation": True}, "needs max_length"),
        ({"padding": "max_length"}, "needs max_length"),
        ({"padding": "max_length", "max_length": 4, "truncation": False}, "truncation=True"),
        ({"padding": False}, "encode_batch"),
        ({"padding": "max_length", "max_length": 1 << 40}, "cells"),
        ({"truncation": "only_second", "max_length": 8}, "text_pair"),
        ({"text_pair": PAIRS, "truncation": "only_first", "max_length": 8}, "In row 0"),
        ({"max_length": 2.5}, "whole number"),
        ({"max_length": [8]}, "whole number"),
        ({"padding_side": "top"}, "'right' or 'left'"),
        ({"dtype": torch.float32}, "int32"),
        ({"dropout": 0.1}, "BPE"),
        ({"add_bos": True, "is_split_into_words": True, "text_pair": [1]}, "bos_token"),
        ({"return_labels": "assistant"}, "apply_chat_template"),
    ],
)
def test_impossible_options_say_what_to_change(options, advice):
    with pytest.raises(GputokError, match=advice):
        trained.load("bert")(TEXTS, **options)


def test_pad_sequences_and_attention_mask():
    rows = [[5, 6, 7], [], [8]]
    for given in (
        rows,
        [torch.tensor(row, dtype=torch.int32) for row in rows],
        gputok.Ragged(torch.tensor([9, 5, 6, 7, 8]), torch.tensor([1, 4, 4, 5])),
    ):
        batch = gputok.pad_sequences(given, 0)
        assert batch.input_ids.tolist() == [[5, 6, 7], [0, 0, 0], [8, 0, 0]]
        assert torch.equal(batch.attention_mask, gputok.attention_mask(batch.input_ids, 0))
    assert gputok.pad_sequences(rows, -100, 2, "left").input_ids.tolist() == [[5, 6], [-100, -100], [-100, 8]]
    with pytest.raises(ValueError, match="offsets"):
        gputok.pad_sequences(gputok.Ragged(torch.tensor([1]), torch.tensor([0, 9])), 0)


def test_ragged_indexing():
    rows = trained.load("gpt2").encode_batch(TEXTS)
    listed = rows.tolist()
    assert rows.lengths.tolist() == list(map(len, listed))
    assert (rows[-1].tolist(), rows[torch.tensor(2)].tolist()) == (listed[-1], listed[2])
    assert rows[[3, 9, -1]].tolist() == [listed[3], listed[9], listed[-1]]
    assert (rows[::-2].tolist(), rows[[]].tolist()) == (listed[::-2], [])
    assert rows[rows.lengths > 9].tolist() == [row for row in listed if len(row) > 9]
    with pytest.raises(IndexError):
        rows[len(rows)]


def test_dropout_is_reproducible_on_any_schedule(backend):
    tok, texts = trained.load("gpt2"), sentences(300)

    def run(tok, seed, chance=0.3):
        return tok.encode_batch(texts, dropout=chance, generator=torch.Generator().manual_seed(seed)).tolist()

    other = on(backend, tok, chunk=999)
    assert run(other, 1) == run(tok, 1) != run(tok, 2)
    assert other.batch_decode(run(other, 1)) == texts
    assert list(map(len, run(other, 1, 1.0))) == [len(text.encode()) for text in texts]
    reference = trained.reference("gpt2")
    reference.model.dropout = 0.3
    expected = sum(len(encoding) for encoding in reference.encode_batch(texts * 5)) / 5
    assert sum(map(len, run(other, 3))) == pytest.approx(expected, rel=0.03)
