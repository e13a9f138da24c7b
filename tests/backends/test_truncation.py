"""A long row that is truncated is tokenized only as far as it is kept."""

import pytest

from gputok import Text
from tests import trained
from tests.helpers import on
from tests.texts import sentences

LONG = " ".join(sentences(2000))


@pytest.mark.parametrize("family", ["gpt2", "roberta", "bert", "t5", "llama"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_offsets_and_word_ids_of_truncated_rows(backend, family, side):
    reference, tok = trained.reference(family), on(backend, trained.load(family), chunk=4000)
    texts = [LONG[:9000], "short", "你好" * 900 + " " + LONG[:3000] + " " + "x" * 2000, ""]
    reference.enable_truncation(40, direction=side)
    for given, name in ((texts, "offsets"), (Text.from_strings(texts), "offsets"), (texts, "word_ids")):
        option = {"return_offsets_mapping" if name == "offsets" else "return_word_ids": True}
        batch = tok(given, max_length=40, truncation_side=side, **option)
        for row, encoding in enumerate(reference.encode_batch(texts)):
            size = len(encoding)
            assert batch.input_ids[row, :size].tolist() == encoding.ids
            if name == "offsets":
                assert list(map(tuple, batch.offset_mapping[row, :size].tolist())) == encoding.offsets
            else:
                assert batch.word_ids(row)[:size] == encoding.word_ids


@pytest.mark.parametrize(
    ("side", "option"),
    [("right", "return_offsets_mapping"), ("right", "return_word_ids"), ("left", "return_offsets_mapping")],
)
def test_only_a_little_is_tokenized(side, option, monkeypatch):
    tok, weights = trained.load("bert"), []
    backend, encode = tok._encoder.backend, tok._encoder.backend.encode
    monkeypatch.setattr(
        backend, "encode", lambda rows, request: weights.append(rows.weight) or encode(rows, request)
    )
    monkeypatch.setattr(backend, "encode_in_parts", None)
    assert tok(LONG * 20, max_length=128, truncation_side=side, **{option: True}).input_ids.shape == (1, 128)
    assert sum(weights) < 5000
