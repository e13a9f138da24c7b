import gzip
import json
import pickle
import weakref

import numpy as np
import pytest
import tokenizers
import torch

import gputok
from gputok import GputokError, Tokenizer
from gputok.training import counting
from tests import trained
from tests.helpers import assert_like_tokenizers
from tests.texts import TRICKY, odd_texts, sentences
from tests.training.helpers import assert_same_model, like_with, naive_merges, reference_trained, saved

TEXTS = sentences(400, seed=2) + odd_texts(60)


def train(*arguments, **options):
    return gputok.train(*arguments, device="cpu", **options)


def corpus(data, name):
    lines = gzip.decompress((data / "corpus" / f"{name}.jsonl.gz").read_bytes()).splitlines()
    return [json.loads(line) for line in lines]


def test_the_default_is_byte_level_and_loses_nothing(tmp_path):
    tok = train(iter(TEXTS), 800, special_tokens=["<s>", "</s>"])
    assert_same_model(tok, reference_trained(saved(tok), TEXTS, 800))
    assert (len(tok), tok.token_to_id("</s>")) == (800, 1)
    assert tok.batch_decode(tok.encode_batch(TRICKY)) == TRICKY
    tok.save_pretrained(tmp_path)
    assert_like_tokenizers(
        tok, tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), TRICKY, False
    )
    assert (
        pickle.loads(pickle.dumps(tok)).fingerprint == Tokenizer.from_pretrained(tmp_path, "cpu").fingerprint
    )


def test_neither_threads_nor_order_change_the_result(monkeypatch):
    monkeypatch.setattr(counting, "CHUNK_WEIGHT", 512)
    monkeypatch.setattr(counting, "THREAD_PIECES", 32)
    usual, fingerprints = torch.get_num_threads(), set()
    try:
        for count, texts in ((1, TEXTS), (3, TEXTS), (8, TEXTS[::-1])):
            torch.set_num_threads(count)
            fingerprints.add(train(texts, 900, superwords_from=600).fingerprint)
    finally:
        torch.set_num_threads(usual)
    assert len(fingerprints) == 1


def test_real_text(data):
    texts = [row["text"] for name in ("english", "multilingual", "chat") for row in corpus(data, name)[::20]]
    tok = train(texts, 12_000)
    assert_same_model(tok, reference_trained(saved(tok), texts, 12_000))


def test_texts_come_in_many_forms():
    pa = pytest.importorskip("pyarrow")
    texts = sentences(50)
    forms = (
        texts,
        iter(texts),
        np.array(texts),
        pa.chunked_array([texts[:9], texts[9:]]),
        [texts[:9], texts[9:]],
    )
    assert len({train(form, 300).fingerprint for form in forms}) == 1
    assert train(texts[0], 260).fingerprint == train(texts[:1], 260).fingerprint


def test_texts_are_let_go_as_they_are_counted(monkeypatch):
    class Tracked(str):
        pass

    def stream():
        for number in range(3000):
            alive.add(text := Tracked(f"the word {number}"))
            most.append(len(alive))
            yield text

    monkeypatch.setattr(counting, "CHUNK_WEIGHT", 128 // torch.get_num_threads() + 1)
    alive, most = weakref.WeakSet(), []
    train(stream(), 270)
    assert len(most) == 3000
    assert max(most) < 500


@pytest.mark.parametrize("family", [None, "roberta"])
def test_superwords_go_on_from_plain_bpe_over_longer_pieces(family):
    like, texts = family and trained.load(family), TEXTS[::4]
    tok, plain = train(texts, 480, like, superwords_from=400), saved(train(texts, 400, like))
    root = saved(tok)
    first = tokenizers.Tokenizer.from_str(json.dumps(root | {"model": plain["model"], "added_tokens": []}))
    pieces = [piece for text in texts for piece, _ in first.pre_tokenizer.pre_tokenize_str(text)]
    words = [[token.value for token in first.model.tokenize(piece)] for piece in pieces]
    assert root["model"]["merges"] == plain["model"]["merges"] + naive_merges(
        words, plain["model"]["vocab"], 480
    )
    assert any("Ġ" in token.strip("Ġ") for token in tok.get_vocab())
    assert_like_tokenizers(
        tok, tokenizers.Tokenizer.from_str(json.dumps(root)), TRICKY + TEXTS, details=False
    )


def test_superwords_keep_a_prefix_space_for_the_start_alone():
    tok = train(TEXTS, 500, trained.load("gpt2", add_prefix_space=True), superwords_from=400)
    assert tok.batch_decode(tok.encode_batch(["of 12345!!a", " of"])) == [" of 12345!!a", " of"]


def test_superwords_shorten_english_from_another_source(data):
    rows = corpus(data, "english")
    texts = [row["text"] for row in rows if row["source"] == "state-of-the-union"][::2]
    unseen = [row["text"][:100_000] for row in rows if row["source"] == "the-adventures-of-sherlock-holmes"]
    plain, superwords = (train(texts, 16_000, superwords_from=start) for start in (None, 12_000))
    assert len(superwords.encode_batch(unseen).ids) <= 0.95 * len(plain.encode_batch(unseen).ids)


@pytest.mark.parametrize("superwords_from", [None, 500])
def test_a_small_corpus_gives_a_smaller_vocabulary_and_a_warning(superwords_from):
    with pytest.warns(UserWarning, match="not vocab_size=10,000,000: the corpus is too small") as caught:
        tok = train(["ab ab"], 10_000_000, superwords_from=superwords_from)
    assert caught[0].filename == __file__
    assert (len(tok), len(tok.encode("ab ab"))) == ((259, 1) if superwords_from else (258, 2))


def test_progress_goes_to_standard_error(capsys):
    train(["ab ab"], 258)
    assert capsys.readouterr().err.count("Counting") == 0
    train(["ab ab"], 258, show_progress=True)
    shown = capsys.readouterr()
    assert ("5 characters" in shown.err, "258 tokens" in shown.err, shown.out) == (True, True, "")


def unread():
    pytest.fail("The texts were read before the arguments were checked.")
    yield


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([], {}, "no text to train on: texts is empty"),
        (["", ""], {}, "every text is empty"),
        ([" "], {"like": like_with(pre_tokenizer=tokenizers.pre_tokenizers.Whitespace())}, "removes all"),
        (["a", ["b", None]], {}, "Row 2 is NoneType"),
        (["a" * 5_000_000, "b", "c\ud800"], {}, "Row 2 has a lone surrogate at position 1"),
        (b"a", {}, "iterable of strings, not bytes"),
        ({"text": ["a"]}, {}, "iterable of strings, not dict"),
        (["abcd"], {"vocab_size": 3, "like": like_with()}, "vocab_size=3 is too small.* take 4"),
        (None, {"vocab_size": 256, "special_tokens": ["<s>"]}, "vocab_size=256 is too small.* take 257"),
        (None, {"vocab_size": 1 << 40}, "at most 16,777,214"),
        (None, {"vocab_size": 300.0}, "whole number"),
        (None, {"superwords_from": 100}, "superwords_from=100 is too small"),
        (None, {"superwords_from": 301}, "not be more than vocab_size"),
        (None, {"superwords_from": 280, "like": like_with()}, "byte-level"),
        (None, {"min_frequency": -1}, "min_frequency"),
        (None, {"special_tokens": [""]}, "not empty"),
        (None, {"special_tokens": {"<s>", "</s>"}}, "not a set"),
        (None, {"like": 3}, "like must be a tokenizer"),
    ],
)
def test_bad_arguments(texts, options, message):
    with pytest.raises(GputokError, match=message):
        train(unread() if texts is None else texts, **{"vocab_size": 300} | options)


@pytest.mark.parametrize(("family", "kind"), [("bert", "wordpiece"), ("spm unigram", "unigram")])
def test_like_must_be_bpe(family, kind):
    with pytest.raises(ValueError, match=f"must be a BPE tokenizer, and this is a {kind}"):
        train(unread(), 300, trained.load(family))
