import json
import random

import pytest

from gputok import Tokenizer
from gputok.backends.cuda import workspace
from tests import trained
from tests.helpers import assert_like_sentencepiece, assert_rows, on, twin_of


def long_words(seed):
    """Of sizes around the 32 characters that a warp lists at a time. Some characters are unknown."""
    rng, alphabets = random.Random(seed), ["theand", "ab", "你好世界今天", "Привет🙂☃x"]
    sizes = [*range(1, 9), *range(29, 36), 63, 64, 65, 700]
    return ["".join(rng.choices(alphabet, k=size)) for size in sizes for alphabet in alphabets]


@pytest.fixture(params=[0, 1 << 30], ids=["short pieces on lanes", "all pieces on warps"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(workspace, "FILLS_THE_DEVICE", request.param)


def test_tokenizers(backend, either_way):
    (reference, tok), texts = twin_of(trained.reference("t5"), backend), long_words(0)
    assert_rows(texts, tok.encode_batch(texts).tolist(), [e.ids for e in reference.encode_batch(texts)])


def test_sentencepiece(backend, either_way):
    texts = [*long_words(1), " ".join(long_words(2)), "a" * 9000]  # The last one's sum is re-centred.
    assert_like_sentencepiece(
        on(backend, trained.load("spm unigram")), trained.reference("spm unigram"), texts
    )


@pytest.mark.parametrize("most", [16, 17, 18, 40])
def test_more_tokens_from_one_character_than_a_lane_can_list(backend, most):
    reference = trained.reference("t5")
    root = json.loads(reference.to_str())
    root["model"]["vocab"] += [["=" * size, -9.0 - size / 7] for size in range(2, most + 1)]
    reference = type(reference).from_str(json.dumps(root))
    tok, texts = (
        on(backend, Tokenizer.from_bytes(json.dumps(root).encode(), "cpu")),
        ["x" + "=" * n for n in range(60)],
    )
    assert_rows(texts, tok.encode_batch(texts).tolist(), [e.ids for e in reference.encode_batch(texts)])
