import functools
import itertools
import random

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers

from gputok import GputokError, Ragged, Tokenizer
from tests import trained
from tests.decoders.drawn import padded
from tests.helpers import assert_rows, events, on
from tests.texts import TRICKY, sentences

FAMILIES = ["gpt2", "roberta", "bert", "t5", "llama", "spm unigram"]
TEXTS = [*sentences(25), *(text[:200] for text in TRICKY[::5]), "", " ", "a <s> b </s>", "𝔘 é  你好\n"]
load = functools.cache(trained.load)


def groups_of(target, source, ids, **options):
    """For one row: each group as the source's tokens and the target's, and those in no group."""
    result = target.retokenize(torch.tensor([ids]), source, return_alignment=True, **options)
    sides = (source, ids, result.source_group_ids[0]), (target, result.ids.tolist(), result.group_ids)
    return [
        tuple(
            " ".join(tok.id_to_token(k) for k, g in zip(row, groups) if g == group)
            for tok, row, groups in sides
        )
        for group in [*range(max(result.group_ids.tolist(), default=-1) + 1), -1]
    ]


def words(vocabulary, **parts):
    """A tokenizer that takes the longest word that fits, and whose decoder joins them."""
    ids = {word: k for k, word in enumerate(["?", *vocabulary])}
    reference = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="?", continuing_subword_prefix=""))
    for name, part in {"decoder": decoders.Fuse(), **parts}.items():
        setattr(reference, name, part)
    return Tokenizer.from_bytes(reference.to_str().encode(), "cpu")


@pytest.mark.parametrize("first", FAMILIES)
def test_it_is_decoding_and_then_encoding(first):
    source, rng = load(first), random.Random(0)
    rows = source.encode_batch(TEXTS).tolist() + [rng.choices(range(len(source)), k=9) for _ in range(20)]
    texts = source.batch_decode(rows, skip_special_tokens=True)
    ids, mask = padded(rows, rng)
    for target in map(load, FAMILIES):
        for options in ({}, {"max_length": 7, "truncation_side": "left", "dtype": torch.int32}):
            expected = target.encode_batch(texts, split_special_tokens=True, **options)
            for aligns in (False, True):
                found = target.retokenize(ids, source, mask, return_alignment=aligns, **options)
                assert_rows(texts, found.tolist(), expected.tolist())
                assert found.ids.dtype == expected.ids.dtype and found.offset_mapping is None


def test_like_the_references_with_no_strings_between(backend, monkeypatch):
    source, target = on(backend, load("llama")), on(backend, load("bert"))
    rows = source.encode_batch(TEXTS)
    texts = trained.reference("llama").decode_batch(rows.tolist())
    reference = trained.reference("bert")
    reference.encode_special_tokens = True
    host = load("bert").retokenize(rows.to("cpu"), load("llama"), return_alignment=True)
    monkeypatch.setattr("gputok.Text.tolist", None)
    found = target.retokenize(rows, source, return_alignment=True)
    assert (
        found.tolist()
        == target.retokenize(rows, source).tolist()
        == [e.ids for e in reference.encode_batch(texts)]
    )
    assert found.group_ids.tolist() == host.group_ids.tolist()
    assert found.source_group_ids.tolist() == host.source_group_ids.tolist()
    assert backend != "simulated" or "run_item" in {event.name for event in events(target)}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(["gpt2", "llama"], ["gpt2", "roberta"])))
def test_groups_end_at_every_boundary_that_both_sides_have(first, second):
    source, target, rng = load(first), load(second), random.Random(0)
    target = target.with_tokens(["e t", "ing ", "  "])  # So that its boundaries differ from the source's.
    rows = source.encode_batch(TEXTS, split_special_tokens=True).tolist()
    ids, mask = padded(rows, rng)
    result = target.retokenize(ids, source, mask, return_alignment=True)
    assert (
        result.source_group_ids.shape == ids.shape
        and (result.source_group_ids[(mask == 0) | (ids < 0)] == -1).all()
    )
    tables = source.token_bytes(True), target.token_bytes(True)
    for k, text in enumerate(source.batch_decode(rows, skip_special_tokens=True)):
        data, sides = text.encode(), (rows[k], result[k].tolist())
        # Counted from the end, since the start may have lost a space.
        ends = [
            [len(data) - sum(len(table[index]) for index in row[at:]) for at in range(len(row) + 1)]
            for table, row in zip(tables, sides)
        ]
        cuts = [end for end in {*ends[0]} & {*ends[1]} if 0 < end < len(data) and data[end] & 0xC0 != 0x80]
        expected = [
            [
                sum(cut < end for cut in cuts) if max(start, 0) < end else -1
                for start, end in itertools.pairwise(side)
            ]
            for side in ends
        ]
        assert result.source_group_ids[k][(mask[k] != 0) & (ids[k] >= 0)].tolist() == expected[0], text
        assert result[[k]].group_ids.tolist() == expected[1], text


@pytest.mark.parametrize("second", FAMILIES)
def test_both_sides_have_every_group_in_order(second):
    target, rng = load(second), random.Random(0)
    for source, side in itertools.product(map(load, FAMILIES), [None, "left", "right"]):
        rows = source.encode_batch(TEXTS).tolist() + [rng.choices(range(len(source)), k=9) for _ in range(20)]
        options = {"max_length": 9, "truncation_side": side} if side else {}
        result = target.retokenize(rows, source, return_alignment=True, **options)
        assert result.source_group_ids.lengths.tolist() == list(map(len, rows))
        for sides in zip(result.source_group_ids.tolist(), Ragged(result.group_ids, result.offsets).tolist()):
            ours, theirs = (
                [key for key, _ in itertools.groupby(g for g in groups if g >= 0)] for groups in sides
            )
            assert ours == theirs == list(range(len(ours)))


def test_what_a_normaliser_drops_or_composes():
    source = words(["E", "\u0301", "\u0301t", "t", " ", "\n", ".\n", "\u1100", "\u1161"])
    target = words(
        "éet.가",
        normalizer=normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()]),
        pre_tokenizer=pre_tokenizers.Whitespace(),
    )

    def groups(*tokens):
        return groups_of(target, source, list(map(source.token_to_id, tokens)))

    assert groups("E", "\u0301", "t") == [("E \u0301", "é"), ("t", "t"), ("", "")]
    assert groups("E", "\u0301t", "t") == [("E \u0301t", "é t"), ("t", "t"), ("", "")]
    assert groups("\u1100", "\u1161", "t") == [("\u1100 \u1161", "가"), ("t", "t"), ("", "")]
    assert groups("\n", "t", "\n", "E", ".\n", "t", "\n") == [
        ("\n t", "t"),
        ("\n E", "e"),
        (".\n", "."),
        ("t \n", "t"),
        ("", ""),
    ]
    assert groups("\n") == [("\n", "")]


def test_a_character_in_bytes_is_one_group_and_special_tokens_are_in_none():
    source, target = load("llama"), load("roberta")
    ids = [
        source.token_to_id(token) for token in ["<s>", "▁", "a", "<0xC4>", "<0xA6>", "a", "<0xFF>", "</s>"]
    ]
    assert groups_of(target, source, ids) == [
        ("a", "a"),
        ("<0xC4> <0xA6>", "Ä ¦"),
        ("a", "a"),
        ("<0xFF>", "ï ¿ ½"),
        ("<s> ▁ </s>", "<s> </s>"),
    ]
    options = {"skip_special_tokens": False, "split_special_tokens": False, "add_special_tokens": False}
    assert groups_of(target, source, ids[-1:], **options) == [("</s>", "</s>"), ("", "")]


def test_a_group_that_truncation_cuts_is_no_group():
    source, target = words(["ab", "c", "de"]), words("abcde")
    assert groups_of(target, source, [1, 2, 3], max_length=4) == [("ab", "a b"), ("c", "c"), ("de", "d")]
    assert groups_of(target, source, [1, 2, 3], max_length=3) == [("ab", "a b"), ("c", "c"), ("de", "")]
    left = groups_of(target, source, [1, 2, 3], max_length=4, truncation_side="left")
    assert left == [("c", "c"), ("de", "d e"), ("ab", "b")]


def test_other_columns_and_no_rows():
    source, target = load("gpt2"), load("roberta")
    options = {"return_offsets_mapping": True, "return_word_ids": True}
    found = target.retokenize(source.encode_batch(TEXTS), source, return_alignment=True, **options)
    expected = target.encode_batch(
        source.batch_decode(source.encode_batch(TEXTS), None, True), split_special_tokens=True, **options
    )
    assert torch.equal(found.offset_mapping, expected.offset_mapping) and torch.equal(
        found.word_ids, expected.word_ids
    )
    assert torch.equal(
        found.group_ids,
        target.retokenize(source.encode_batch(TEXTS), source, return_alignment=True).group_ids,
    )
    empty = target.retokenize(torch.zeros(0, 4).long(), source, return_alignment=True, max_length=5)
    assert (len(empty), empty.source_group_ids.shape) == (0, (0, 4))


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[5], [5, 600]], {}, "Row 1 has the id 600"),
        ([[5]], {"source": "gpt2"}, "source must be"),
        ([[5]], {"is_split_into_words": True}, "whole texts"),
        ([[5]], {"max_lenght": 3}, "max_length"),
        (
            [[5]],
            {"return_alignment": True, "return_overflowing_tokens": True, "max_length": 4},
            "cannot go with",
        ),
    ],
)
def test_mistakes(ids, options, message):
    with pytest.raises(GputokError, match=message):
        load("bert").retokenize(ids, **{"source": load("gpt2")} | options)


def test_everything_stays_on_the_device(fake_gpu):
    source, target = load("gpt2"), load("bert")
    batch, options = source(TEXTS[:5], padding_side="left"), {"return_alignment": True, "max_length": 9}
    expected = target.retokenize(batch.input_ids, source, batch.attention_mask, **options)
    ids, mask = batch.input_ids.to("cuda"), batch.attention_mask.to("cuda")
    for own in (source.to("cuda"), source):
        found = target.to("cuda").retokenize(ids, own, mask, **options)
        for name in ("ids", "group_ids", "source_group_ids"):
            assert (
                getattr(found, name).is_cuda
                and getattr(found, name).tolist() == getattr(expected, name).tolist()
            )
