from collections import Counter
from itertools import pairwise

import pytest
from tokenizers import normalizers, pre_tokenizers

from gputok.backends.program import Launcher
from gputok.formats.hf_json import read_tokenizer_json
from gputok.training import counting
from tests.texts import TRICKY, odd_texts, sentences
from tests.training.helpers import like_with
from tools.checked import CheckedLauncher

PIPELINES = {
    "words": {"pre_tokenizer": pre_tokenizers.Whitespace()},
    "marks": {"normalizer": normalizers.NFKC(), "pre_tokenizer": pre_tokenizers.Metaspace()},
    "prefix": {"normalizer": normalizers.Prepend("1 2 "), "pre_tokenizer": pre_tokenizers.ByteLevel()},
    "whole": {},
}


def counted(like, batches, launcher):
    spec = read_tokenizer_json(like.to_str().encode())
    counter = counting.PieceCounter(spec.normalizers, spec.pre_tokenizers, launcher)
    for batch in batches:
        counter.add(batch)
    text, offsets, counts = counter.finish()
    pieces = [text.numpy()[start:stop].tobytes().decode() for start, stop in pairwise(offsets.tolist())]
    assert len(set(pieces)) == len(pieces)
    return dict(zip(pieces, counts.tolist()))


def expected(like, texts):
    texts = map(like.normalizer.normalize_str, texts) if like.normalizer else texts
    split = like.pre_tokenizer.pre_tokenize_str if like.pre_tokenizer else lambda text: [(text, None)]
    return Counter(piece for text in texts for piece, _ in split(text) if piece)


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("is_cramped", [False, True])
def test_the_counts_are_of_the_references_pieces(name, is_cramped, monkeypatch):
    """Cramped, long texts are cut, buffers are outgrown, and the threads' tables fill all the time."""
    if is_cramped:
        monkeypatch.setattr(counting, "CHUNK_WEIGHT", 256)
        monkeypatch.setattr(counting, "THREAD_PIECES", 8)
    like, texts = (
        like_with(**PIPELINES[name]),
        [*TRICKY, *odd_texts(200), " ".join(sentences(200)), "ﷺ" * 500],
    )
    launcher = CheckedLauncher() if name == "words" else Launcher()
    assert counted(like, [texts[:50], texts[50:]], launcher) == expected(like, texts)


def test_pieces_that_differ_only_in_trailing_zeros_stay_apart():
    texts = [start + "\0" * count for start in ("a", "abcdefgh") for count in range(20)] * 2
    assert counted(like_with(), [texts], Launcher()) == dict.fromkeys(texts, 2)
