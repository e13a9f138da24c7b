"""Mistral's folders."""

import json

import pytest
from transformers import AutoTokenizer

from gputok import Tokenizer
from tests import trained
from tests.formats.test_pretrained import write_folder
from tests.texts import sentences

TEXTS = [*sentences(10), "'The' people's thE 1945 a/\nb"]


def test_the_newest_model_is_taken_and_starts_with_bos(tmp_path):
    for version, family in (("v3", "spm unigram"), ("v11", "spm bpe")):
        (tmp_path / f"tokenizer.model.{version}").write_bytes(trained.source(family))
    plain = trained.load("spm bpe").encode("the end")
    assert Tokenizer.from_pretrained(tmp_path).encode("the end") == [1, *plain]
    assert Tokenizer.from_pretrained(tmp_path, add_bos_token=False).encode("the end") == plain


@pytest.mark.parametrize(
    ("config", "keywords", "model_config", "is_fixed"),
    [
        ({"fix_mistral_regex": True}, {}, {"model_type": "mistral", "transformers_version": "4.50.0"}, True),
        pytest.param(
            {}, {"fix_mistral_regex": True}, {"model_type": "mistral"}, True, marks=pytest.mark.slow
        ),
        pytest.param({}, {}, {"model_type": "mistral"}, False, marks=pytest.mark.slow),
        pytest.param(
            {"fix_mistral_regex": True},
            {},
            {"model_type": "mistral", "transformers_version": "5.1.0"},
            False,
            marks=pytest.mark.slow,
        ),
        pytest.param({"fix_mistral_regex": True}, {}, {"model_type": "llama"}, False, marks=pytest.mark.slow),
    ],
)
def test_fix_mistral_regex(config, keywords, model_config, is_fixed, tmp_path):
    root = json.loads(trained.source("gpt2"))
    vocab, byte_level = root["model"]["vocab"], root["pre_tokenizer"] | {"use_regex": False}
    vocab |= {f"filler{index}": index for index in range(len(vocab), 100_001)}  # Smaller ones are left alone.
    split = {"type": "Split", "pattern": {"Regex": r"\S\S"}, "behavior": "Isolated", "invert": False}
    root["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, byte_level]}
    files = {"tokenizer.json": json.dumps(root).encode(), "config.json": json.dumps(model_config).encode()}
    write_folder(tmp_path, config | {"tokenizer_class": "PreTrainedTokenizerFast"}, **files)
    tok, theirs = (
        Tokenizer.from_pretrained(tmp_path, "cpu", **keywords),
        AutoTokenizer.from_pretrained(tmp_path, **keywords),
    )
    assert tok.encode_batch(TEXTS).tolist() == theirs(TEXTS).input_ids
    assert (tok.tokenize(" the") == ["Ġthe"]) == is_fixed
