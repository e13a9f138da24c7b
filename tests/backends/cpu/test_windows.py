import random
from itertools import pairwise

import pytest
import tokenizers

from tests import trained
from tests.helpers import assert_rows, on, twin_of
from tests.texts import seeds


def bpe_of(letters, merges):
    tokens = dict.fromkeys([*letters, *map("".join, merges)])
    return tokenizers.Tokenizer(tokenizers.models.BPE({token: k for k, token in enumerate(tokens)}, merges))


def assert_same_ids(reference, texts):
    reference, tok = twin_of(reference, "checked")
    assert_rows(texts, tok.encode_batch(texts).tolist(), [e.ids for e in reference.encode_batch_fast(texts)])


@pytest.mark.parametrize("seed", seeds(12))
def test_long_pieces_with_merges_in_any_order(seed):
    rng, tokens, merges = random.Random(seed), ["a", "b", "é"], {}
    for _ in range(rng.choice([5, 40, 300])):
        pair = rng.choice(tokens[:30]), rng.choice(tokens[:30])
        merges[pair] = tokens.append("".join(pair))
    merges = rng.sample(list(merges), len(merges)) if seed % 2 else list(merges)
    sizes = [*range(58, 132), 500, 4095, 4096, 4097, 9000]
    texts = ["".join(rng.choices(tokens, k=size))[:size] for size in sizes]
    assert_same_ids(bpe_of("abé", merges), texts * 2)


def test_tokens_that_are_longer_than_a_window():
    doubling = [("a" * 2**k, "a" * 2**k) for k in range(13)]
    assert_same_ids(
        bpe_of("ab", doubling), ["b" * skip + "a" * size for skip in (0, 45) for size in (64, 200, 20_001)]
    )


@pytest.mark.parametrize("size", [200, 6000])
def test_a_piece_whose_last_symbol_decides_its_first_token(size):
    """Each pair outranks the one before it, so windows pair the letters up from their own ends."""
    letters = [chr(0x4E00 + k) for k in range(size + 1)]
    merges = list(pairwise(letters))[::-1]
    assert_same_ids(bpe_of(letters, merges), ["".join(letters), "".join(letters[:-1])])


@pytest.mark.parametrize("family", ["gpt2", "spm bpe"])
def test_long_pieces_of_other_alphabets(family):
    rng, reference = random.Random(0), trained.reference(family)
    texts = [
        "".join(rng.choices(["the", "re", "a", "你好", "界", "é", "ǅ"], k=size))
        for size in (30, 99, 400, 5000)
    ]
    expected = [getattr(row, "ids", row) for row in map(reference.encode, texts)]
    found = on("checked", trained.load(family)).encode_batch(texts, add_special_tokens=False)
    assert_rows(texts, found.tolist(), expected)
