"""Loaders, storage, and files that are not what they should be."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import torch
from tiktoken.load import load_tiktoken_bpe

from gputok import GputokError, Tokenizer, UnsupportedError
from tests import trained
from tests.helpers import assert_like_sentencepiece, assert_like_tokenizers
from tests.texts import TRICKY, odd_texts, sentences

TEXTS = TRICKY + odd_texts(50, extra=["<new>", "fresh"])


def ids_of(tok, **options):
    return tok.encode_batch(TEXTS, **options).tolist()


def test_the_default_model():
    tok = Tokenizer.default("cpu")
    reference = sentencepiece.SentencePieceProcessor(model_proto=tok._source.data)
    assert (len(tok), tok.unk_token_id, tok.bos_token_id, tok.eos_token_id, tok.pad_token_id) == (
        8000,
        0,
        1,
        2,
        3,
    )
    assert ids_of(tok) == reference.encode(TEXTS, add_bos=True, add_eos=True)
    assert not [
        token for token in tok.tokenize("Hello, world. 你好，世界。今天天气很好。") if token.startswith("<0x")
    ]
    assert_like_sentencepiece(Tokenizer.from_sentencepiece(reference, "cpu"), reference, TEXTS)


def test_vocabulary_and_details():
    tok, reference = trained.load("bert"), trained.reference("bert")
    assert (tok.get_vocab(), len(tok)) == (reference.get_vocab(), reference.get_vocab_size())
    assert tok.tokenize("Hello wörld") == reference.encode("Hello wörld", add_special_tokens=False).tokens
    assert (tok.token_to_id("no such"), tok.id_to_token(-1), tok.id_to_token(len(tok))) == (None, None, None)
    assert tok.model_details() == {
        "model_type": "wordpiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    assert trained.load("words").model_details() == {"model_type": "wordlevel", "unk_token": "[UNK]"}
    assert trained.load("t5").model_details()["min_score"] < 0
    assert trained.load("llama").model_details()["byte_fallback"] is True
    assert all(table.device == tok.device for table in tok.tables.values())


def test_attributes():
    tok = trained.load("gpt2")
    assert (tok.pad_token, tok.pad_token_id) == (None, 0)
    tok.eos_token_id = 2
    assert (tok.eos_token, tok.pad_token_id, tok(["a", ""]).input_ids[1, 0]) == ("</s>", 2, 2)
    tok.pad_token = "<pad>"
    assert tok(["a", ""]).input_ids[1, 0] == 1
    for name, value, advice in (
        ("pad_token", "[PAD]", "with_tokens"),
        ("pad_token_id", 10**6, "size"),
        ("padding_side", "up", "left"),
    ):
        with pytest.raises(ValueError, match=advice):
            setattr(tok, name, value)
    with pytest.raises(TypeError, match="padding_side"):
        trained.load("gpt2", pading_side="left")


def test_add_prefix_space():
    for family in ("gpt2", "roberta"):
        assert trained.load(family, add_prefix_space=True).encode("the") == trained.load(family).encode(
            " the"
        )
    assert trained.load("spm bpe", add_prefix_space=False).encode(" the") == trained.load("spm bpe").encode(
        "the"
    )


def test_stored_padding_and_truncation_are_not_applied():
    reference = trained.reference("bert")
    reference.enable_padding(length=300)
    reference.enable_truncation(3)
    assert ids_of(Tokenizer.from_transformers(reference, "cpu")) == ids_of(trained.load("bert"))


@pytest.mark.parametrize("family", [*trained.FAMILIES, "tiktoken"])
def test_added_tokens_are_saved_pickled_and_read_by_the_source_library(family, tmp_path):
    base = (
        Tokenizer.from_tiktoken(trained.tiktoken_encoding(), device="cpu")
        if family == "tiktoken"
        else trained.load(family)
    )
    tok = base.with_tokens(["fresh"]).with_tokens("<new>", special=True)
    tok.pad_token, tok.padding_side, tok.chat_template, tok.model_max_length = (
        "<new>",
        "left",
        "{{ x }}",
        77,
    )
    assert (len(tok), tok.pad_token_id) == (len(base) + 2, len(base) + 1)
    assert len(base) in tok.encode("so fresh")
    assert tok.fingerprint != base.fingerprint
    saved, _ = tok.save_pretrained(tmp_path)
    for twin in (
        Tokenizer.from_pretrained(tmp_path, "cpu"),
        pickle.loads(pickle.dumps(tok)),
        copy.deepcopy(tok),
    ):
        assert (twin.fingerprint, twin._state[0].settings, ids_of(twin)) == (
            tok.fingerprint,
            tok._state[0].settings,
            ids_of(tok),
        )
    assert len(pickle.dumps(tok)) < saved.stat().st_size + 2000
    if family == "tiktoken":
        assert load_tiktoken_bpe(str(saved)) == trained.tiktoken_encoding()._mergeable_ranks
    elif family.startswith("spm"):
        assert_like_sentencepiece(tok, sentencepiece.SentencePieceProcessor(str(saved)), TEXTS)
    else:
        from transformers import AutoTokenizer

        assert_like_tokenizers(tok, tokenizers.Tokenizer.from_file(str(saved)), TEXTS)
        assert AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids == ids_of(tok)


@pytest.mark.parametrize(("family", "name"), [("bert", "BertTokenizer"), ("gpt2", "RobertaTokenizer")])
def test_folders_of_older_tokenizers(family, name, tmp_path):
    import transformers

    trained.reference(family).model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": name, "do_lower_case": False})
    )
    texts = [*sentences(50), "a [MASK] <s>b"]
    expected = getattr(transformers, name).from_pretrained(tmp_path)(texts).input_ids
    assert Tokenizer.from_pretrained(tmp_path, "cpu").encode_batch(texts).tolist() == expected
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer.from_pretrained(tmp_path, "cpu").encode_batch(texts).tolist() == expected


def test_a_model_in_a_folder_takes_its_template_from_the_config(tmp_path):
    (tmp_path / "any.model").write_bytes(trained.source("spm bpe"))
    assert ids_of(Tokenizer.from_pretrained(tmp_path, "cpu")) == ids_of(trained.load("spm bpe"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tok = Tokenizer.from_pretrained(tmp_path, "cpu")
    assert (tok.padding_side, ids_of(tok)) == ("left", ids_of(trained.load("spm bpe"), add_bos=True))


def test_awkward_added_tokens():
    tok = trained.load("spm bpe").with_tokens(["foo bar"])
    assert tok.with_tokens(["foo bar"]).encode("a foo bar")[-1] == len(tok) - 1
    with pytest.raises(UnsupportedError, match="'é' cannot be added"):
        Tokenizer.from_tiktoken(trained.tiktoken_encoding()).with_tokens(["é"])


@pytest.mark.parametrize(
    "call",
    [
        lambda tok: tok.with_tokens(["\ud800"]),
        lambda tok: tok.with_tokens(None),
        lambda tok: tok.save_pretrained(None),
        lambda tok: tok.id_to_token("a"),
        lambda tok: tok.token_to_id(["a"]),
        lambda tok: tok("a", return_word_ids=True).word_ids(3),
        lambda tok: tok.apply_chat_template([{"content": "a"}], chat_template="{{ 1 | dictsort }}"),
        lambda tok: tok.apply_chat_template([{"content": "a"}], chat_template=5),
        lambda tok: tok.apply_chat_template([{"content": "a"}], chat_template="", tools=5),
        lambda tok: tok.apply_chat_template([{}], chat_template="", return_assistant_tokens_mask=True),
    ],
)
def test_slips_raise_our_errors(call):
    with pytest.raises(GputokError):
        call(trained.load("spm bpe"))


def test_a_bom_and_crlf_load():
    pretty = trained.reference("gpt2").to_str(pretty=True).replace("\n", "\r\n")
    assert ids_of(Tokenizer.from_bytes(pretty.encode("utf-8-sig"), "cpu")) == ids_of(trained.load("gpt2"))


def edited(edit):
    root = json.loads(trained.source("gpt2"))
    edit(root)
    return json.dumps(root).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (lambda: b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (lambda: b'{"a": 1}', "not a tokenizer.json"),
        (lambda: b'{"a":' * 100_000, "nested too deeply"),
        (lambda: trained.source("gpt2")[:5000], "truncated"),
        (lambda: trained.source("spm bpe")[:-9], "truncated"),
        (
            lambda: type(proto := trained.proto_of(trained.source("spm bpe")))(
                pieces=proto.pieces[:99]
            ).SerializeToString(),
            "truncated",
        ),
        (lambda: b"IQ== 0\nIg== 1\n", "from_tiktoken"),
        (
            lambda: edited(lambda root: root["model"]["merges"].append(["zz", "qq"])),
            "'zz', which is not in the vocabulary",
        ),
        (lambda: edited(lambda root: root["model"]["vocab"].update(a=-1)), "id"),
        (lambda: edited(lambda root: root["model"]["vocab"].update(a=1 << 40)), "above"),
        (lambda: edited(lambda root: root.update(normalizer={"type": "Rot13"})), "Rot13"),
        (lambda: edited(lambda root: root.update(decoder={"type": "Rot13"})), "Rot13"),
        (
            lambda: edited(
                lambda root: root.update(
                    normalizer={"type": "Precompiled", "precompiled_charsmap": "/////w=="}
                )
            ),
            "charsmap",
        ),
    ],
)
def test_bad_files_are_named_with_their_cause(content, cause, tmp_path):
    (path := tmp_path / "suspect").write_bytes(content())
    with pytest.raises(ValueError, match=f"suspect.*{cause}") as caught:
        Tokenizer.from_file(path)
    assert isinstance(caught.value, GputokError)


def test_missing_things(tmp_path):
    for load in (
        lambda: Tokenizer.from_file(tmp_path / "absent"),
        lambda: Tokenizer.from_pretrained(tmp_path),
        lambda: Tokenizer.from_pretrained(tmp_path / "absent"),
    ):
        with pytest.raises(FileNotFoundError, match=tmp_path.name):
            load()
    with pytest.raises(GputokError, match="offline"):
        Tokenizer.from_pretrained("nobody/nothing", local_files_only=True, cache_dir=tmp_path)
    with pytest.raises(GputokError, match="cuda:99"):
        Tokenizer.default("cuda:99")


def test_an_unknown_hub_name(monkeypatch):
    import huggingface_hub

    def refuse(*_, **__):
        error = huggingface_hub.errors.RepositoryNotFoundError
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(FileNotFoundError, match=r"'nobody/nothing'.*no such repository"):
        Tokenizer.from_pretrained("nobody/nothing")


def test_newer_formats_are_refused(tmp_path):
    _, config = (tok := trained.load("gpt2")).save_pretrained(tmp_path)
    config.write_text(config.read_text().replace('"version": 3', '"version": 99'))
    with pytest.raises(UnsupportedError, match="newer gputok"):
        Tokenizer.from_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="newer gputok"):
        tok.__setstate__(tok.__getstate__() | {"version": 99})


def test_other_devices_get_results_from_the_cpu():
    batch = trained.load("bert").to("meta")(["a b", "c"])
    assert (batch.input_ids.device, batch.input_ids.shape) == (torch.device("meta"), (2, 4))


def test_importing_loads_no_extra_and_a_warm_cache_needs_no_compiler():
    Tokenizer.default("cpu")(["a"])
    script = "import sys, gputok; gputok.Tokenizer.default('cpu')(['a']); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"transformers", "tokenizers", "tiktoken", "pyarrow", "ray", "pandas"} & set(loaded)
