"""Runs of marks and of spaces that no one thread should get."""

import itertools
import random

import pytest
import sentencepiece
import torch

from gputok import Text, Tokenizer
from gputok.backends.cuda import rewrite
from tests import trained
from tests.backends.cuda.test_boundaries import telling
from tests.helpers import assert_like_tokenizers, assert_rows, events, on, twin_of, unpadded
from tests.texts import odd_texts, seeds

POSITIONS = {"return_offsets_mapping": True, "return_word_ids": True}
# Marks of several classes and sizes: some that compose, some that decompose, and one that BERT keeps.
MARKS = "\u0301\u0323\u0313\u0300\u0345\u0316\u0344\u0f73\u05b0\u3099\uff9e\U0001d165"


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("name", ["NFC", "NFKC", "NFD", "bert"])
def test_runs_of_marks(backend, name, seed, monkeypatch):
    monkeypatch.setattr(rewrite, "LONG_RUN_BYTES", 64)
    rng, (reference, tok) = random.Random(seed), twin_of(telling(name), backend)

    def run():
        marks = rng.choices(rng.sample(MARKS, rng.randint(1, 5)), k=rng.choice([3, 6, 12, 90]))
        return (
            rng.choice(["", "a", "α", "é", "ᾂ", "か", "\u1100", "<s>"])
            + "".join(marks)
            + rng.choice(["", "\u1161"])
        )

    texts = ["".join(run() for _ in range(3)) for _ in range(30)] + odd_texts(20, seed)
    assert_like_tokenizers(tok, reference, texts)
    if backend == "simulated":
        assert "classify_marks" in [event.name for event in events(tok)]


def test_runs_of_starters_that_join(backend, monkeypatch):
    monkeypatch.setattr(rewrite, "LONG_RUN_BYTES", 64)
    reference, tok = twin_of(telling("NFC"), backend)
    parts = ["\u1100", "\u1161", "\u11a8", "가", "\u0cc6", "\u0cc2", "\u0cd5", "\u0301"]
    texts = ["".join(chars) for chars in itertools.product(parts, repeat=3)] + ["\u1100" + "\u1161" * 90]
    assert_like_tokenizers(tok, reference, texts)


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False}, {"treat_whitespace_as_suffix": True}])
def test_runs_of_spaces(backend, options, monkeypatch):
    monkeypatch.setattr(rewrite, "LONG_RUN_BYTES", 64)
    rng, model = random.Random(0), trained.sentencepiece_model("unigram", trained.CORPUS[:200], **options)
    parts = [" " * 90, "  ", " ", "\u3000", "\n", "▁", "the", "\u00a8", "\ufdfa"]
    texts = ["".join(rng.choices(parts, k=rng.randint(0, 6))) for _ in range(150)]
    cpu = Tokenizer.from_bytes(model, "cpu")
    found, expected = (tok.encode_batch(texts, **POSITIONS).to("cpu") for tok in (on(backend, cpu), cpu))
    torch.testing.assert_close(found.columns, expected.columns)
    found = on(backend, cpu).encode_batch(texts, add_special_tokens=False)
    assert_rows(texts, found.tolist(), sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts))


def test_a_call_that_cannot_run_again_takes_a_long_run_as_it_is(backend):
    reference, tok = twin_of(telling("NFC"), backend)
    tok.pad_token, texts = "<pad>", ["a" + "\u0301\u0323" * 600, "b"]
    batch = tok(Text.from_strings(texts).to(tok.device), padding="max_length", max_length=2500)
    assert_rows(texts, unpadded(batch, "input_ids"), [e.ids for e in reference.encode_batch(texts)])


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("NFC", "\u0301\u0323"),
        ("NFC", "\u0301"),
        ("NFC", "\u0bbe"),
        ("bert", "\u0301\u0323"),
        ("spaces", " "),
    ],
)
@pytest.mark.parametrize("options", [{}, POSITIONS], ids=["ids", "positions"])
def test_the_busiest_warp_does_no_more_for_a_longer_run(name, unit, options):
    loaded = trained.load("spm unigram") if name == "spaces" else twin_of(telling(name))[1]
    tok, longest = on("simulated", loaded, check_races=False), []
    for size in (3000, 12_000):
        texts = ["a" + unit * (size // len(unit.encode())) + "b"]
        found, expected = (each.encode_batch(texts, **options) for each in (tok, loaded))
        torch.testing.assert_close((found.ids, found.columns), (expected.ids, expected.columns))
        longest.append(max(event.result.counters.longest_clocks for event in events(tok) if event.launch))
    assert longest[1] < 1.5 * longest[0]
