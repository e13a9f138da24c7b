import json
import pickle
import random

import pytest
import tokenizers

from gputok import Decoder, GputokError, IncompleteSequenceError
from tests.decoders.drawn import STEPS, TOKENS, chains, config_of, some_ids


def test_like_the_reference():
    rng, model = random.Random(0), {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    # The reference panics on a token that is all stripped from its end, and on BPEDecoder with no tokens.
    for names in (n for n in chains(60) if n and "StripBoth" not in n and "CTC" not in n[:-1]):
        config = config_of(names)
        reference = tokenizers.Tokenizer.from_str(json.dumps({"model": model, "decoder": config})).decoder
        decoders = Decoder(config), Decoder(reference)
        for _ in range(10):
            tokens = [TOKENS[index] for index in some_ids(rng, 8) or [0]]
            assert {decoder.decode(tokens) for decoder in decoders} == {reference.decode(tokens)}, names


def test_no_decoder_no_tokens_and_pickles():
    assert Decoder(None).decode(iter(["a", "##b"])) == "a ##b"
    assert {Decoder(config).decode([]) for config in STEPS.values()} == {""}
    assert pickle.loads(pickle.dumps(Decoder(STEPS["WordPiece"]))).decode(["a", "##b"]) == "ab"


@pytest.mark.parametrize(
    ("config", "tokens", "message"),
    [
        ("ByteLevel", [], "dict"),
        ({}, [], "'type'"),
        ({"type": "Rot13"}, [], "Rot13"),
        ({"type": "WordPiece"}, [], "prefix"),
        (STEPS["Fuse"], "ab", "not one string"),
        (STEPS["Fuse"], ["a", 1], "Token 1 is int"),
        (STEPS["ByteLevel"], ["\ud800"], "surrogate"),
    ],
)
def test_errors(config, tokens, message):
    with pytest.raises(GputokError, match=message):
        Decoder(config).decode(tokens)


def test_strict():
    with pytest.raises(IncompleteSequenceError):
        Decoder(STEPS["ByteLevel"]).decode(["Ã"], errors="strict")
