import itertools
import statistics

import pytest

from gputok import GputokError, Text
from gputok.collate import chunking
from tests import trained
from tests.helpers import on
from tests.texts import TRICKY, odd_texts, sentences

PROSE = " ".join(sentences(150))


@pytest.mark.parametrize("family", trained.FAMILIES)
@pytest.mark.parametrize("most", [24, 100])
def test_chunks_fit_and_join_to_the_text(family, most):
    tok, texts = trained.load(family), [PROSE, "", *(text[:2000] for text in TRICKY), *odd_texts(60)]
    texts = [text.replace("ﷺ", "") for text in texts]  # NFKC makes a whole phrase of it.
    chunked = tok.chunk(texts, max_tokens=most)
    assert ["".join(chunks) for chunks in chunked] == texts
    everything = list(itertools.chain(*chunked))
    assert all(everything) and tok.encode_batch(everything).lengths.max() <= most
    assert statistics.mean(tok.count(chunked[0][:-1]).tolist()) > 0.8 * most
    assert all(len(chunks) <= 1 for chunks, count in zip(chunked, tok.count(texts)) if count <= most)


@pytest.mark.parametrize("family", ["roberta", "bert", "llama"])
@pytest.mark.parametrize("endings", [["\n\n", "\n", ". ", " "], ["\r\n\r\n", "\r\n", "?” "], ["。", "，"]])
def test_cuts_prefer_the_larger_boundary(family, endings):
    tok = trained.load(family)
    for k, ending in enumerate(endings):
        unit = "the" + "".join(f"{lesser}people" for lesser in endings[k + 1 :]) + ending
        (chunks,) = tok.chunk(unit * 90, 60)
        assert len(chunks) > 1
        assert all(chunk.strip(" ") == (unit * chunk.count("the")).strip(" ") for chunk in chunks)


def test_an_early_paragraph_does_not_leave_a_chunk_empty():
    tok = trained.load("gpt2")
    assert tok.count(tok.chunk("Title\n\n" + "the " * 200, 50)[0][0]) > 45


@pytest.mark.parametrize(
    "character", ["你", "e\u0301\u0323", "👩🏽\u200d🚀", "🇫🇷", "\u1112\u1161\u11ab", "\r\n"]
)
@pytest.mark.parametrize("overlap", [0, 17])
def test_a_character_is_never_cut(character, overlap):
    (chunks,) = trained.load("gpt2").chunk(character * 99, 41, overlap)
    assert len(chunks) > 1 and {chunk.replace(character, "") for chunk in chunks} == {""}


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "llama"])
@pytest.mark.parametrize("overlap", [12, 37])
def test_overlap(family, overlap):
    tok, words = trained.load(family), [str(number) for number in range(300)]
    (chunks,) = tok.chunk(" ".join(words), 40, overlap)
    assert tok.count(chunks).max() <= 40
    assert list(dict.fromkeys(" ".join(chunks).split())) == words
    shared = [set(a.split()) & set(b.split()) for a, b in itertools.pairwise(chunks)]
    counts = tok.count([" ".join(common) for common in shared], add_special_tokens=False).tolist()
    assert statistics.mean(counts) > overlap / 2 and max(counts) <= overlap + 1


@pytest.mark.parametrize("overlap", [0, 5])
def test_offsets_say_where_each_chunk_lies(overlap, backend):
    tok, texts = on(backend, trained.load("bert")), ["𝔘 " + PROSE[:900], "", "short"]
    spans = tok.chunk(texts, 30, overlap, return_offsets=True)
    assert [[text[a:b] for a, b in row] for text, row in zip(texts, spans)] == tok.chunk(texts, 30, overlap)
    assert spans[1:] == [[], [(0, 5)]] and (spans[0][0][0], spans[0][-1][1]) == (0, len(texts[0]))
    assert any(b > c for (_, b), (c, _) in itertools.pairwise(spans[0])) == bool(overlap)


def test_options_and_containers():
    tok = trained.load("roberta")
    assert tok.chunk([" the the"], 1, add_special_tokens=False) == [[" the", " the"]]
    assert tok.chunk("</s>", 3) == [["</s>"]] != tok.chunk("</s>", 3, split_special_tokens=True)
    assert tok.chunk(Text.from_strings([PROSE, ""]), 30) == tok.chunk(iter([PROSE, ""]), 30)
    assert "".join(tok.chunk("a \ud800 " * 30, 9, errors="replace")[0]) == "a \ud800 " * 30


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("a", {"max_tokens": 2}, "no room .* template's 2"),
        (["a", "the 𝔘"], {"max_tokens": 5}, "too small for row 1: '𝔘', at position 4, takes 6"),
        ("a", {"max_tokens": 9, "overlap": 7}, "overlap=7"),
        ("a", {"max_tokens": 9.5}, "whole number"),
        ("a", {"max_tokens": 9, "max_length": 9}, "max_length"),
        (["a", None], {"max_tokens": 9}, "Row 1"),
    ],
)
def test_errors(texts, options, message):
    with pytest.raises(GputokError, match=message):
        trained.load("roberta").chunk(texts, **options)


def test_a_long_run_of_line_ends_that_have_no_tokens():
    text = "word " * 40 + "\r" * 300_000 + " word" * 100
    assert "".join(trained.load("bert").chunk(text, 64)[0]) == text


@pytest.mark.parametrize("family", ["gpt2", "spm unigram"])
def test_a_text_with_no_exact_cuts_is_located_in_sections(family, monkeypatch):
    monkeypatch.setattr(chunking, "_SECTION", 1)
    tok, texts, longest = trained.load(family), ["short", "你好，世界。今天天气" * 900, " " * 2000], []
    encode = tok._encoder.ragged
    monkeypatch.setattr(
        tok._encoder, "ragged", lambda rows, *rest: longest.append(max(map(len, rows))) or encode(rows, *rest)
    )
    chunked = tok.chunk(texts, 40)
    assert longest[0] == 16 * 40 and ["".join(chunks) for chunks in chunked] == texts
    assert tok.count([*itertools.chain(*chunked)]).max() <= 40 and tok.count(chunked[1]).median() > 25
    with pytest.raises(ValueError, match="Row 1 has a lone surrogate at position 5000"):
        tok.chunk(["", "a" * 5000 + "\ud800"], 40)
