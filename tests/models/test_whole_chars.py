"""BPE that starts from whole characters, on vocabularies whose merges often cross into them."""

import random

import pytest
import tokenizers

from gputok.unicode.byte_chars import BYTE_CHARS
from tests import trained
from tests.helpers import assert_like_tokenizers, twin_of
from tests.texts import seeds

CHARS = "aéè中丸文ก🙂 "


def drawn_bpe(rng, shuffles):
    """Each merge joins two neighbours of a text, as training would, but chosen at random."""
    parts, merges = [BYTE_CHARS[byte] for byte in "".join(rng.choices(CHARS, k=400)).encode()], []
    for _ in range(rng.choice([12, 40, 150])):
        at = rng.randrange(len(parts) - 1)
        merges.append(pair := (parts[at], parts[at + 1]))
        parts = (
            "|".join(["", *parts, ""]).replace(f"|{'|'.join(pair)}|", f"|{''.join(pair)}|").split("|")[1:-1]
        )
    merges = list(dict.fromkeys(merges))
    if shuffles:
        rng.shuffle(merges)
    vocab = {token: k for k, token in enumerate(dict.fromkeys([*BYTE_CHARS, *map("".join, merges)]))}
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    reference.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return reference


@pytest.mark.parametrize("seed", seeds(40))
def test_the_tokens_are_those_of_starting_from_bytes(seed):
    rng = random.Random(seed)
    reference, tok = twin_of(drawn_bpe(rng, shuffles=seed % 3 == 0), "checked")
    texts = ["".join(rng.choices(CHARS, k=rng.choice([2, 3, 9, 90]))) for _ in range(400)]
    assert tok._encoder.backend.pipeline.model.whole_chars
    assert_like_tokenizers(tok, reference, texts)


def test_most_characters_of_a_trained_vocabulary_start_whole():
    chars = trained.load("gpt2")._encoder.backend.pipeline.model.whole_chars
    entries, sets = chars.entries.view(-1, 3)[1:], chars.sets.view(-1, 4)
    bits = [
        sum(bin(word % 2**64).count("1") for word in sets[start // 4].tolist()) for start in entries[:, 1]
    ]
    assert len(entries) > 10 and sorted(bits)[len(bits) // 2] < 10
