"""`Tokenizer.pack`."""

import pytest
import torch

from tests import trained
from tests.helpers import on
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
        assert set(packed) == set(expected)
        for name, value in expected.items():
            torch.testing.assert_close(packed.to("cpu")[name], value, rtol=0, atol=0)


def test_packed_rows_give_the_logits_of_documents_apart(tok):
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tok),
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
    ).eval()
    apart = torch.cat([model(**tok(text)).logits for text in TEXTS[:4]], dim=1)
    torch.testing.assert_close(model(**tok.pack(TEXTS[:4]), use_cache=False).logits, apart)
