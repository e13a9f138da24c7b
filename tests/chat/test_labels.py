import random
import unicodedata

import pytest
from tokenizers import AddedToken, normalizers

from gputok import Tokenizer
from gputok.chat import labels
from gputok.collate.parts import Row
from tests.chat.helpers import tagged
from tests.texts import sentences

ODD = ["你好", "😀", "<|user|>", "\n\n", "  ", "<strips>  ", "e\u0301", "\u0958", "\u0958 e\u0301"]


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC()])
def test_lengths_give_the_labels_that_offsets_give(normalizer, monkeypatch):
    tok = tagged().with_tokens([AddedToken("<strips>", rstrip=True, normalized=False)])
    tok = tok.with_pipeline(normalizer=normalizer, post_processor=None)
    rng, words = random.Random(0), sentences(20) + ODD
    rows = [Row("".join(rng.choices(words, k=rng.randrange(6)))) for _ in range(500)]
    edges = [sorted(rng.choices(range(len(row.text) + 1), k=6)) for row in rows]
    spans = [list(zip(of_row[::2], of_row[1::2])) for of_row in edges]
    expected = labels.labelled_rows(tok, rows, spans, {"return_offsets_mapping": True})

    again, by_offsets = [], labels._by_offsets
    monkeypatch.setattr(labels, "_by_offsets", lambda *given: again.extend(given[1]) or by_offsets(*given))
    assert labels.labelled_rows(tok, rows, spans, {}).labels.equal(expected.labels)
    assert 0 < len(again) < len(rows) / 2


@pytest.mark.parametrize(
    "odd",
    ["é", "😀\ud800", "\U0001d15e", "“é”", "e\u0301", "\u0958", "q\u0301", "\u1100\u1161", "\u1100 \u1161"],
)
def test_a_long_text_is_checked_for_nfc_by_its_odd_characters(odd):
    text = "plain " * 3000 + odd + " e"
    assert labels._is_nfc(text) == unicodedata.is_normalized("NFC", text)


def test_a_tokenizer_from_the_cache_uses_lengths_too(data):
    for _ in range(2):
        tok = Tokenizer.from_pretrained(data / "tokenizers/SmolLM2-135M-Instruct", "cpu")
        assert labels._lengths_for(tok, [Row("a" * 20_000)], {}) is not None
