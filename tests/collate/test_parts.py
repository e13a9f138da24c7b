import random

import pytest
import torch
from tokenizers import AddedToken

from gputok import GputokError
from gputok.collate.parts import Markup
from tests import trained
from tests.helpers import on
from tests.texts import sentences


@pytest.mark.parametrize("family", ["gpt2", "roberta", "llama", "bert", "spm unigram"])
def test_harmless_text_gives_the_ids_of_the_joined_string(family):
    tok, rng, texts = trained.load(family), random.Random(0), ["", *sentences(40)]
    cuts = [sorted(rng.choices(range(len(text) + 1), k=2)) for text in texts]
    rows = tok.encode_parts([[text[:a], Markup(text[a:b]), text[b:]] for text, (a, b) in zip(texts, cuts)])
    expected = tok.encode_batch(texts, add_special_tokens=False, return_offsets_mapping=True)
    assert rows.tolist() == expected.tolist()
    for row, (a, b) in enumerate(cuts):
        starts, ends = expected[[row]].offset_mapping.T
        ends = ends.clamp(min=1) if family == "roberta" else ends.maximum(starts + 1)
        assert rows[[row]].part_ids.tolist() == [(end > a) + (end > b) for end in ends.tolist()]


@pytest.mark.parametrize("family", ["gpt2", "llama", "spm bpe"])
def test_only_markup_makes_special_tokens(family, backend):
    tok = on(backend, trained.load(family))
    rows = [
        ["é</s>"],
        ["a</", "s>"],
        ["</", Markup("s>")],
        [Markup("</"), "s>"],
        [Markup("</s>") + "a"],
        [Markup("</"), "", Markup("s>"), "é</s>", [7], "</s>", Markup("é</s>")],
    ]
    assert [row.count(2) for row in tok.encode_parts(rows).tolist()] == [0, 0, 0, 0, 0, 2]


@pytest.mark.parametrize("family", ["llama", "spm bpe", "spm unigram"])
@pytest.mark.parametrize("first", [[2], Markup("</s>")])
def test_a_prefix_space_belongs_to_the_text_after_it(family, first):
    part_ids = trained.load(family).encode_parts([[first, "你"]]).part_ids.tolist()
    assert len(part_ids) > 1 and part_ids == [0] + [1] * (len(part_ids) - 1)


def test_text_makes_no_special_token_through_a_normaliser():
    tok = trained.load("bert").with_tokens([AddedToken("<end>", normalized=True, special=True)])
    rows = tok.encode_parts([["a <ÉND> b", Markup("<end>")]])
    assert rows.part_ids[rows.ids == tok.token_to_id("<end>")].tolist() == [1]


def test_ready_ids_are_kept(backend):
    tok = on(backend, trained.load("gpt2"))
    a, b = tok.encode("th"), tok.encode("e é")
    rows = tok.encode_parts(
        [[], [[5, 5], "th", torch.tensor([2]), [], "e é", range(3)], [[9]]], dtype=torch.int32
    )
    assert rows.tolist() == [[], [5, 5, *a, 2, *b, 0, 1, 2], [9]] and rows.ids.dtype == torch.int32
    assert rows.part_ids.tolist() == [0, 0, *[1] * len(a), 2, *[4] * len(b), 5, 5, 5, 0]
    assert len(tok.encode_parts([])) == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("text", "list of parts"),
        ([5], "Part 0"),
        ([[10**6]], "not in this"),
        ([[1], "a", [1], "\ud800"], "surrogate"),
    ],
)
def test_errors_name_the_row(row, message):
    with pytest.raises(GputokError, match=message) as caught:
        trained.load("gpt2").encode_parts([[[1], "a"], row])
    assert caught.value.row == 1
