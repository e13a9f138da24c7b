import random

import numpy as np
import pytest
import torch

from gputok import GputokError, IncompleteSequenceError, Tokenizer
from tests import trained
from tests.decoders.drawn import with_decoder
from tests.helpers import assert_rows
from tests.texts import sentences


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_any_ids_decode_as_in_the_reference(family):
    tok, reference, rng = trained.load(family), trained.reference(family), random.Random(0)
    rows = [rng.choices(range(len(tok)), k=rng.randint(0, 8)) for _ in range(2000)]
    keep = {} if family.startswith("spm") else {"skip_special_tokens": False}
    expected = [reference.decode(row, **keep) for row in rows]
    assert_rows(rows, tok.batch_decode(rows), expected, "texts")
    assert_rows(
        rows, [tok.convert_tokens_to_string(map(tok.id_to_token, row)) for row in rows], expected, "texts"
    )


def test_containers_masks_and_ignored_ids():
    tok, texts = trained.load("gpt2"), ["Hello world", "", "你好"]
    batch = tok(texts, return_labels=True)
    for rows in (
        batch.labels,
        batch.labels.int().T.contiguous().T,
        batch.labels.numpy(),
        batch.labels.tolist(),
        list(batch.labels),
        tok.encode_batch(texts),
    ):
        assert tok.batch_decode(rows) == texts
    for mask in (batch.attention_mask, batch.attention_mask.bool().numpy(), batch.attention_mask.tolist()):
        assert tok.batch_decode(batch.input_ids, mask) == texts
    assert (
        tok.decode(np.array(tok.encode("Hello"), np.uint16))
        == tok.decode(iter(tok.encode("Hello")))
        == "Hello"
    )


@pytest.mark.parametrize("index", [-1, 600, 1 << 33, -(1 << 63)])
def test_ids_out_of_range(index):
    tok = trained.load("gpt2")
    with pytest.raises(ValueError, match=f"Row 1 has the id {index}.* size {len(tok)}"):
        tok.batch_decode([[9], [9, index]])
    with pytest.raises(ValueError, match=f"the id {index}"):
        tok.decode_stream().step(index)
    assert tok.decode([9, index], unknown_ids="skip") == tok.decode([9])


@pytest.mark.parametrize(
    "ids", [[1.5], "abc", torch.ones(2), torch.ones(2, 2).long(), [1 << 70], None, [[1]]]
)
def test_what_is_not_a_row_of_ids(ids):
    with pytest.raises(GputokError):
        trained.load("gpt2").decode(ids)


@pytest.mark.parametrize("family", ["gpt2", "llama", "spm bpe"])
def test_strict_decoding(family):
    tok = trained.load(family)
    ids = tok.encode("𝔘", add_special_tokens=False)
    assert tok.decode(ids, errors="strict") == "𝔘"
    with pytest.raises(IncompleteSequenceError, match="row 0"):
        tok.decode(ids[:-1], errors="strict")


@pytest.mark.parametrize("padding", ["", "long " * 200], ids=["short rows", "long rows"])
def test_rows_keep_their_nuls_and_their_broken_ends(padding):
    tok = trained.load("gpt2")
    texts = [padding + text for text in ("a\0b", "", "\0", "é")]
    rows = tok.encode_batch(texts, add_special_tokens=False).tolist()
    assert tok.batch_decode(rows) == texts
    assert tok.batch_decode([rows[1] + tok.encode("𝔘")[:2], rows[3]]) == [padding + "\ufffd", texts[3]]


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_token_bytes_are_what_ids_add_to_a_text(family):
    tok = trained.load(family)
    table, start = tok.token_bytes(), tok.encode("the", add_special_tokens=False)
    assert len(table) == len(tok) and {type(entry) for entry in table} == {bytes}
    for text in [*sentences(40), "𝔘\n\t é"]:
        ids = tok.encode(text)
        assert tok.decode(start) + b"".join(table[index] for index in ids).decode() == tok.decode(start + ids)


@pytest.mark.parametrize(
    ("decoder", "expected"),
    [
        ("ByteLevel", {"Ġa": b" a", "Ã": b"\xc3", "▁a": "▁a".encode()}),
        ("WordPiece", {"a": b" a", "##b": b"b"}),
        ("Metaspace", {"▁a": b" a", "▁": b" ", "<0xC3>": b"<0xC3>"}),
        ("BPEDecoder", {"a</w>": b"a ", "a": b"a"}),
        ("marks ByteFallback Fuse StripStart", {"▁a": b" a", "▁": b" ", "<0xC3>": b"\xc3", "<0x20>": b" "}),
        ("ByteFallback Fuse marks first-space", {"▁a": b" a", "<0xC3>": b"\xc3"}),
        ("ByteLevel suffixes", {"a</w>": b"a ", "Ã": b"\xc3"}),
    ],
)
def test_token_bytes_of_each_kind_of_vocabulary(decoder, expected):
    tok = with_decoder(decoder.split())
    table = tok.token_bytes()
    assert {token: table[tok.token_to_id(token)] for token in expected} == expected


def test_token_bytes_of_special_tokens_and_gaps():
    encoding = trained.tiktoken_encoding()
    tok, ordinary = Tokenizer.from_tiktoken(encoding, device="cpu"), len(encoding.token_byte_values())
    expected = encoding.decode_tokens_bytes(range(ordinary)) + [b""] * (700 - ordinary)
    assert tok.token_bytes() == [*expected, b"<|endoftext|>"]
    assert tok.token_bytes(skip_special_tokens=True) == [*expected, b""]
