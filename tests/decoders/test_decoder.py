import random

import numpy as np
import pytest
import torch

from gputok import GputokError, IncompleteSequenceError
from tests import trained
from tests.helpers import assert_rows
from tests.texts import TRICKY, odd_texts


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


@pytest.mark.parametrize("family", trained.FAMILIES)
@pytest.mark.parametrize("skip", [False, True])
def test_streamed_parts_join_to_the_whole(family, skip):
    tok = trained.load(family)
    for text in TRICKY[::2] + odd_texts(60):
        prompt, ids = tok.encode(text[:3], add_special_tokens=False), tok.encode(text)[:300]
        whole, start = tok.decode(prompt + ids, skip), tok.decode(prompt, skip)
        if "\ufffd" not in whole:
            stream = tok.decode_stream(prompt, skip)
            assert start + "".join(map(stream.step, ids)) + stream.finish() == whole


def test_a_stream_holds_back_half_a_character_and_does_not_grow():
    tok = trained.load("gpt2")
    ids, stream = tok.encode("𝔘"), tok.decode_stream()
    for _ in range(50):
        assert [stream.step(torch.tensor(index)) for index in ids] == ["", "", "", "𝔘"]
    assert len(stream._opening + stream._latest) < 10
    assert stream.step(ids[0]) + stream.finish() == "\ufffd"
    strict = tok.decode_stream(ids[:2], errors="strict")
    with pytest.raises(IncompleteSequenceError):
        strict.finish()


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
