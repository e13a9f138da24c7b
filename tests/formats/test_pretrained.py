"""Folders that pass back and forth between gputok and transformers."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from gputok import GputokError, Tokenizer
from tests import trained

CHAT = [{"role": "user", "content": "hi"}]


def test_transformers_saves_over_our_folder(tmp_path):
    trained.load("llama", chat_template="old", eos_token="</s>").save_pretrained(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_tokens(["foobar"])
    theirs.chat_template = {"default": "plain", "tool_use": "tools"}
    theirs.save_pretrained(tmp_path)
    ours = Tokenizer.from_pretrained(tmp_path)
    assert ours.encode("a foobar") == theirs.encode("a foobar")
    assert (ours.eos_token, ours.chat_template) == ("</s>", theirs.chat_template)


def test_a_tokenizer_json_outranks_our_model(tmp_path):
    trained.load("spm bpe").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(trained.source("gpt2"))
    assert Tokenizer.from_pretrained(tmp_path).encode("the end") == trained.load("gpt2").encode("the end")
    with pytest.raises(GputokError, match="would prefer"):
        trained.load("spm bpe").save_pretrained(tmp_path)


@pytest.mark.parametrize("template", ["new", {"default": "new", "rag": "newer"}])
def test_we_save_over_theirs(template, tmp_path):
    theirs = trained.transformers_twin("gpt2")
    theirs.chat_template = {"default": "old", "tool_use": "older"}
    theirs.save_pretrained(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"pad_token": "<pad>"}))
    ours = Tokenizer.from_pretrained(tmp_path, pad_token="</s>", chat_template=template)
    ours.with_tokens(["<tool>"], special=True).save_pretrained(tmp_path)
    for loaded in (Tokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)):
        assert (loaded.pad_token, loaded.chat_template) == ("</s>", template)
    assert "<tool>" in loaded.all_special_tokens


def test_tokens_that_only_the_config_declares(tmp_path):
    size = len(trained.load("gpt2"))
    config = {
        "added_tokens_decoder": {size: {"content": "<image>", "special": True}},
        "extra_special_tokens": {"image_token": "<image>"},
        "chat_template": "{{ image_token }}{{ messages[0].content }}",
    }
    (tmp_path / "tokenizer.json").write_bytes(trained.source("gpt2"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs, ours = AutoTokenizer.from_pretrained(tmp_path), Tokenizer.from_pretrained(tmp_path)
    ours.as_transformers().save_pretrained(tmp_path / "again")
    for tok in (ours, Tokenizer.from_transformers(theirs), Tokenizer.from_pretrained(tmp_path / "again")):
        assert tok.apply_chat_template(CHAT).input_ids[0].tolist() == [size, *theirs.encode("hi")]


def test_the_sentinels_of_t5(tmp_path):
    (tmp_path / "spiece.model").write_bytes(trained.source("spm unigram"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 3}')
    tok, size = Tokenizer.from_pretrained(tmp_path), len(trained.load("spm unigram"))
    assert (len(tok), tok.token_to_id("<extra_id_0>")) == (size + 3, size + 2)


def test_the_last_call_of_a_live_tokenizer_is_not_saved(tmp_path):
    theirs = trained.transformers_twin("gpt2")
    theirs("a b c d", truncation=True, max_length=2, padding="max_length")
    (ours := Tokenizer.from_transformers(theirs)).save_pretrained(tmp_path)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert saved.encode("a b c d").ids == ours.encode("a b c d")
