import gzip
import json

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

import gputok
from gputok import Tokenizer
from tests import trained
from tests.helpers import assert_like_tokenizers
from tests.texts import TRICKY, odd_texts, sentences
from tests.training.helpers import assert_same_model, like_with, reference_trained, saved

TEXTS = sentences(300, seed=1) + odd_texts(60)


def reloaded(tok):
    return tokenizers.Tokenizer.from_str(tok._source.data.decode())


@pytest.mark.parametrize("family", ["gpt2", "roberta", "llama"])
def test_like_lends_its_pipeline_and_special_tokens(family):
    """The texts hold the special tokens too, which count there as ordinary text."""
    root, tok = json.loads(trained.source(family)), gputok.train(TEXTS, 700, trained.load(family))
    assert_same_model(tok, reference_trained(root, TEXTS, 700))
    assert all(
        saved(tok)[name] == root[name] for name in ("normalizer", "pre_tokenizer", "decoder", "added_tokens")
    )
    assert_like_tokenizers(tok, reloaded(tok), TRICKY, details=False)


def test_like_may_be_a_path_or_another_librarys_tokenizer(tmp_path):
    trained.load("roberta").save_pretrained(tmp_path)
    likes = trained.load("roberta"), tmp_path, str(tmp_path / "tokenizer.json"), trained.reference("roberta")
    assert len({gputok.train(TEXTS, 300, like, device="cpu").fingerprint for like in likes}) == 1


def test_the_template_and_the_roles_follow_their_tokens():
    like = trained.load(
        "roberta", pad_token="<pad>", eos_token="</s>", chat_template="x", padding_side="left"
    )
    same = gputok.train(TEXTS, 300, like)
    assert (same.pad_token, same.chat_template, same.padding_side) == ("<pad>", "x", "left")
    tok = gputok.train(
        TEXTS, 300, like, special_tokens=[tokenizers.AddedToken("<m>", lstrip=True), "</s>", "<m2>"]
    )
    assert [tok.id_to_token(index) for index in range(5)] == ["<m>", "</s>", "<m2>", "<s>", "!"]
    assert tok.encode("!  <m>") == reloaded(tok).encode("!  <m>").ids == [3, 4, 0, 1]
    assert (tok.eos_token_id, tok.pad_token, tok.chat_template) == (1, None, None)


def test_a_byte_level_step_that_is_not_last():
    like = like_with(
        normalizer=normalizers.ByteLevel(), pre_tokenizer=pre_tokenizers.Split("Ġ", "merged_with_next")
    )
    expected = reference_trained(json.loads(like.to_str()), TEXTS, 500)
    assert_same_model(gputok.train(TEXTS, 500, like, device="cpu"), expected)


def test_a_suffix_gives_the_references_tokens_where_no_counts_tie():
    """The reference numbers characters with a suffix at random, so only then does it agree with itself."""
    like = like_with(models.BPE(end_of_word_suffix="</w>"), pre_tokenizer=pre_tokenizers.Whitespace())
    texts = [
        word
        for power, word in enumerate(["ab", "ba", "aab", "bab", "abc", "cb", "c"])
        for _ in range(2**power)
    ]
    found = saved(gputok.train(texts, 9, like, device="cpu"))["model"]
    expected = reference_trained(json.loads(like.to_str()), texts, 9)
    assert (found["merges"], found["vocab"].keys()) == (expected["merges"], expected["vocab"].keys())


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_like_a_rank_file(add_prefix_space):
    like = Tokenizer.from_tiktoken(
        trained.tiktoken_encoding(), device="cpu", add_prefix_space=add_prefix_space
    )
    tok = gputok.train(TEXTS, 500, like)
    assert_same_model(tok, reference_trained(saved(tok), TEXTS, 500))
    pieces = reloaded(tok).pre_tokenizer.pre_tokenize_str("a 12345 \n \n b \n ")
    assert [piece for piece, _ in pieces] == [
        "Ġ" * add_prefix_space + "a",
        "Ġ",
        "123",
        "45",
        "ĠĊĠĊ",
        "Ġb",
        "ĠĊĠ",
    ]
    assert (tok.eos_token, tok.eos_token_id) == ("<|endoftext|>", 0)


@pytest.mark.parametrize(
    "options", [{}, {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}]
)
def test_like_a_sentencepiece_model(options):
    like = Tokenizer.from_bytes(trained.sentencepiece_model(**options), "cpu")
    tok = gputok.train(TEXTS, 500, like)
    assert_same_model(tok, reference_trained(saved(tok), TEXTS, 500))
    for text in ("the people", "  the  ﬁrst  ", " "):
        assert tok.normalize(text).normalized == like.normalize(text).normalized
    assert tok.decode(tok.encode("  the  first ")) == like.decode(like.encode("  the  first "))
    assert not any("▁" in token[1:] for token in tok.get_vocab())


@pytest.mark.parametrize("family", ["llama", "default"])
def test_byte_fallback_is_kept(family):
    like = Tokenizer.default("cpu") if family == "default" else trained.load(family)
    tok = gputok.train([*sentences(100), *["<0x41>", "<0x4a>"] * 99], 400, like)
    texts = [
        "a new 🦊 or 𝔘",
        "<0x4a>",
        *["<0x41>"] * (tok.token_to_id("<0x41>") not in like._vocabulary.special_ids),
    ]
    rows = tok.encode_batch(texts, add_special_tokens=False).tolist()
    assert (len(tok), tok.batch_decode(rows)) == (400, texts)
    assert rows == [row.ids for row in reloaded(tok).encode_batch(texts, add_special_tokens=False)]
    with pytest.raises(gputok.GputokError, match="the 256 byte tokens"):
        gputok.train(sentences(100), 200, like)


@pytest.mark.parametrize("family", ["gpt2", "default"])
@pytest.mark.parametrize("special_tokens", [None, ["<new>"]])
def test_added_tokens_that_are_not_special_are_kept(family, special_tokens):
    like = (Tokenizer.default("cpu") if family == "default" else trained.load(family)).with_tokens(
        ["<think>"]
    )
    tok, text = gputok.train(sentences(100), 400, like, special_tokens=special_tokens), "<think>the <think> a"
    assert (len(tok), tok.tokenize(text).count("<think>")) == (400, 2)
    assert tok.decode(tok.encode(text), skip_special_tokens=True) == text
    assert tok.encode(text) == reloaded(tok).encode(text).ids


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3", "SmolLM2-135M-Instruct"])
def test_like_real_tokenizers(name, data):
    path = next((data / "tokenizers" / name).glob("tokenizer.json*"))
    root = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    root["model"] |= {"vocab": {"a": 0}, "merges": []}  # Which only makes it quicker to load.
    tok = gputok.train(TEXTS + TRICKY, 1500, Tokenizer.from_bytes(json.dumps(root).encode(), "cpu"))
    assert_same_model(tok, reference_trained(root, TEXTS + TRICKY, 1500))


@pytest.mark.parametrize("family", ["gpt2", "spm bpe"])
def test_a_normaliser_in_python_is_not_dropped_silently(family):
    like = trained.load(family).with_pipeline(normalizer=lambda text: text.lowercase())
    with pytest.raises(gputok.UnsupportedError, match="written in Python"):
        gputok.train(TEXTS, 300, like)
