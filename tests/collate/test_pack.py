"""`Tokenizer.pack`."""

import pytest
import torch

from tests import trained
from tests.helpers import on
from tests.loader.helpers import tiny_model
from tests.texts import sentences

TEXTS = sentences(9)


@pytest.fixture
def tok():
    return trained.load("gpt2", eos_token="</s>")


def test_pack_is_the_flattening_collator(tok, backend):
    from transformers import DataCollatorWithFlattening

    tok, texts = on(backend, tok), ["", *TEXTS, ""]
    rows = tok.encode_batch(texts)
    expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
        [{"input_ids": ids} for ids in rows.tolist() if ids]
    )
    for packed in (tok.pack(texts), tok.pack(rows), tok.pack(tok(texts, padding_side="left"))):
        assert set(packed) == {*expected, "use_cache"}
        for name, value in expected.items():
            torch.testing.assert_close(packed.to("cpu")[name], value, rtol=0, atol=0)


def test_packed_rows_give_the_logits_of_documents_apart(tok):
    model = tiny_model(tok)
    apart = torch.cat([model(**tok(text)).logits for text in TEXTS[:4]], dim=1)
    torch.testing.assert_close(model(**tok.pack(TEXTS[:4])).logits, apart, atol=1e-4, rtol=0)


def test_columns_are_kept(tok):
    rows = tok.encode_batch(["", *TEXTS], return_offsets_mapping=True, return_word_ids=True)
    rows.labels = rows.ids.masked_fill(rows.word_ids == 1, -100)
    packed = tok.pack(rows)
    assert packed.offset_mapping.equal(rows.offset_mapping[None])
    assert packed["word_ids"].equal(rows.word_ids[None])
    assert packed.labels.equal(rows.labels.masked_fill(packed.position_ids == 0, -100))
