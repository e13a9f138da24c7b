"""`with_pipeline`, against assigning the same parts in tokenizers."""

import json
import pickle
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from gputok import GputokError, Tokenizer
from tests import trained
from tests.conformance import test_random_pipelines as draw
from tests.helpers import assert_like_tokenizers
from tests.texts import odd_texts, seeds, sentences

TEXTS = odd_texts(40) + sentences(10)
TEMPLATE = processors.TemplateProcessing("$A </s>", "$A </s> $B:1", [("</s>", 2)])


def copies(tok, folder):
    tok.save_pretrained(folder)
    twins = [tok, pickle.loads(pickle.dumps(tok)), Tokenizer.from_pretrained(folder, "cpu")]
    assert {twin.fingerprint for twin in twins} == {tok.fingerprint}
    return twins


@pytest.mark.parametrize("seed", seeds(15))
def test_random_parts(seed, tmp_path):
    rng = random.Random(seed)
    family = rng.choice(["gpt2", "roberta", "bert", "t5", "llama"])
    parts = {
        "normalizer": draw.normalizer(rng),
        "pre_tokenizer": draw.pre_tokenizer(rng),
        "decoder": draw.decoder(rng),
        "post_processor": rng.choice([TEMPLATE, processors.ByteLevel(trim_offsets=True)]),
    }
    parts = {name: part if rng.random() < 0.8 else None for name, part in parts.items() if rng.random() < 0.6}
    reference, base = trained.reference(family), trained.load(family)
    for name, part in parts.items():
        setattr(reference, name, part)
    as_dicts = {name: json.loads(reference.to_str())[name] for name in parts}
    for tok in (base.with_pipeline(**as_dicts), *copies(base.with_pipeline(**parts), tmp_path)):
        assert_like_tokenizers(tok, reference, TEXTS)
    assert_like_tokenizers(tok, tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), TEXTS)
    assert_like_tokenizers(base, trained.reference(family), TEXTS)


def test_transformers_does_not_undo_a_change(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(trained.source("bert"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    tok = Tokenizer.from_pretrained(tmp_path, "cpu").with_pipeline(normalizer=None, post_processor=None)
    tok.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids == tok.encode_batch(TEXTS).tolist()


@pytest.mark.parametrize("family", ["spm bpe", "spm unigram"])
def test_a_sentencepiece_model_keeps_its_handling_of_spaces(family, tmp_path):
    proto, lowercase = trained.proto_of(trained.source(family)), normalizers.Lowercase()
    proto.normalizer_spec.precompiled_charsmap = b""
    reference = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    expected = reference.encode(list(map(lowercase.normalize_str, TEXTS)), add_eos=True)
    changed = trained.load(family).with_pipeline(normalizer=lowercase, post_processor=TEMPLATE)
    for tok in copies(changed.with_pipeline(decoder=decoders.Fuse()), tmp_path):
        assert tok.encode_batch(TEXTS).tolist() == expected
        assert tok.decode(tok.encode("The end")) == "▁the▁end</s>"
        assert tok.get_vocab() == changed.get_vocab()
    assert changed.with_pipeline(normalizer=None, post_processor=None).encode("Ａ b") == reference.encode(
        "Ａ b"
    )


def test_ranks(tmp_path):
    base, encoding = Tokenizer.from_tiktoken(trained.tiktoken_encoding()), trained.tiktoken_encoding(r"\S+")
    changed = base.with_pipeline(normalizer={"type": "NFD"}, pre_tokenizer=pre_tokenizers.WhitespaceSplit())
    expected = [encoding.encode_ordinary(normalizers.NFD().normalize_str(text)) for text in TEXTS]
    for tok in copies(changed, tmp_path):
        assert tok.encode_batch(TEXTS).tolist() == expected


@pytest.mark.parametrize(
    ("family", "parts", "cause"),
    [
        ("gpt2", {"normaliser": None}, "Did you mean 'normalizer'"),
        ("gpt2", {"normalizer": "NFC"}, "must be a dict"),
        ("gpt2", {"normalizer": normalizers.NFC}, "Pass an instance"),
        ("gpt2", {"normalizer": pre_tokenizers.ByteLevel()}, "a Normalizer of tokenizers"),
        ("gpt2", {"decoder": print}, "must be a dict"),
        ("gpt2", {"decoder": {"type": {1}}}, "JSON values"),
        ("gpt2", {"decoder": {}}, "new decoder: 'type'"),
        ("gpt2", {"pre_tokenizer": {"type": "Rot13"}}, "new pre_tokenizer.*Rot13"),
        ("gpt2", {"pre_tokenizer": pre_tokenizers.PreTokenizer.custom(object())}, "written in Python"),
        ("spm bpe", {"pre_tokenizer": pre_tokenizers.Digits()}, "has no pre-tokenizer"),
    ],
)
def test_bad_parts(family, parts, cause):
    with pytest.raises(GputokError, match=cause):
        trained.load(family).with_pipeline(**parts)
