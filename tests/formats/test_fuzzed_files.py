"""Damaged files, in the checked builds. Each gives the reference's ids or a GputokError."""

import json
import os
import random

import pytest
import sentencepiece
import tokenizers
from tiktoken.load import load_tiktoken_bpe

from gputok import GputokError, Tokenizer
from gputok.formats.tiktoken_ranks import write_ranks
from tests import trained
from tests.helpers import on
from tests.texts import TRICKY, odd_texts, seeds

TEXTS = TRICKY + odd_texts(50, extra=["<new>", "fresh"])


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.choice([rng.randrange(len(data)), len(data) - rng.randint(1, 60)])
        data[at : at + rng.choice([1, 1, 1, 0, 9])] = rng.randbytes(rng.choice([1, 1, 1, 0]))
    return bytes(data)


def mutated_json(data, rng):
    node = root = json.loads(data)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.9):
            break
        node = node[key]
    node[key] = rng.choice(
        [
            None,
            True,
            False,
            0,
            1,
            -1,
            7,
            10**30,
            0.5,
            "",
            "a",
            "ab",
            "\ud800",
            [],
            [[]],
            {},
            {"type": "Sequence"},
        ]
    )
    if rng.random() < 0.2:
        del node[key]
    return json.dumps(root).encode()


def assert_right_or_refused(load, reference):
    try:
        tok = load()
        found = [
            on(backend, tok).encode_batch(TEXTS[::6], dropout=0.0).tolist()
            for backend in ("checked", "simulated")
        ]
        assert len(tok.batch_decode(found[0], unknown_ids="skip")) == len(found[0])
    except GputokError:
        return
    assert found[0] == found[1]
    try:
        expected = reference()
    except BaseException:  # Rust's panics are no Exception. Being more lenient than that is fine.
        return
    assert found[0] == expected


@pytest.mark.parametrize("seed", seeds(6))
def test_fuzzed_tokenizer_json(seed):
    rng = random.Random(seed)
    for _ in range(25):
        data = mutated_json(trained.source(trained.FAMILIES[seed % 6]), rng)

        def reference(data=data):
            tokenizer = tokenizers.Tokenizer.from_str(data.decode())
            if getattr(tokenizer.model, "dropout", None):
                tokenizer.model.dropout = None
            return [encoding.ids for encoding in tokenizer.encode_batch(TEXTS[::6])]

        assert_right_or_refused(lambda data=data: Tokenizer.from_bytes(data, "cpu"), reference)


@pytest.mark.parametrize("seed", seeds(4))
def test_fuzzed_models_and_charsmaps(seed):
    rng = random.Random(seed)
    for _ in range(20):
        proto = trained.proto_of(trained.source("spm unigram"))
        damaged = bytearray(trained.charsmap())
        for _ in range(rng.choice([1, 30])):
            damaged[rng.randrange(rng.choice([2000, len(damaged)]))] ^= 1 << rng.randrange(8)
        proto.normalizer_spec.precompiled_charsmap = bytes(damaged)
        data = proto.SerializeToString() if seed % 2 else mutated_bytes(trained.source("spm bpe"), rng)
        assert_right_or_refused(
            lambda data=data: Tokenizer.from_bytes(data, "cpu"),
            lambda data=data: sentencepiece.SentencePieceProcessor(model_proto=data).encode(TEXTS[::6]),
        )


@pytest.mark.parametrize(("key", "cut"), [("ª", 1), ("▁", 1), ("▁", 2), ("\U0001d400", 3), ("e\u0301", 2)])
def test_a_charsmap_key_that_ends_inside_a_character_is_refused(key, cut):
    damaged = bytearray(trained.charsmap())
    units, index = memoryview(damaged)[4 : 4 + int.from_bytes(damaged[:4], "little")].cast("I"), 0
    for byte in key.encode()[:cut]:
        index ^= (units[index] >> 10 << (8 if units[index] & 1 << 9 else 0)) ^ byte
    units[index] |= 1 << 8
    proto = trained.proto_of(trained.source("spm unigram"))
    proto.normalizer_spec.precompiled_charsmap = bytes(damaged)
    with pytest.raises(GputokError, match="ends inside a character"):
        Tokenizer.from_bytes(proto.SerializeToString(), "cpu")


@pytest.mark.parametrize("seed", seeds(2))
def test_fuzzed_rank_files(seed, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "TIKTOKEN_CACHE_DIR", "")
    rng, path = random.Random(seed), tmp_path / "ranks"
    for _ in range(60):
        lines = write_ranks(trained.tiktoken_encoding()._mergeable_ranks).splitlines(keepends=True)
        data = b"".join(line for k, line in enumerate(lines) if k < 256 or rng.random() < 0.9)
        path.write_bytes(mutated_bytes(data, rng) if rng.random() < 0.8 else data)

        def reference():
            ranks = load_tiktoken_bpe(str(path))
            encoding = trained.tiktoken.Encoding(
                "", pat_str=trained.CL100K, mergeable_ranks=ranks, special_tokens={}
            )
            return list(map(encoding.encode_ordinary, TEXTS[::6]))

        assert_right_or_refused(
            lambda: Tokenizer.from_tiktoken(path, trained.CL100K, device="cpu"), reference
        )
