"""Folders that pass back and forth between gputok and transformers."""

import functools
import json
import pickle
import sys
from importlib import resources

import pytest
import tokenizers
import transformers
from transformers import AutoTokenizer

from gputok import GputokError, Tokenizer, UnsupportedError
from gputok.formats import generate
from gputok.formats.classes import TABLE
from tests import trained
from tests.formats.test_declared import assert_like_transformers
from tests.texts import sentences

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


def test_a_folder_with_no_config_names_no_unknown_token(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(trained.source("words"))
    ours, theirs = Tokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.unk_token is theirs.unk_token is None
    assert ours.encode("the zzzq") == theirs.encode("the zzzq")
    assert Tokenizer.from_file(tmp_path / "tokenizer.json").unk_token == "[UNK]"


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


def write_folder(folder, config, **files):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@functools.cache
def albert_model():
    ids = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
    return trained.sentencepiece_model("unigram", control_symbols=["[CLS]", "[SEP]", "[MASK]"], **ids)


MODEL_TEXTS = [*sentences(40), "a <mask> b</s>", "the<port> of <extra_id_1>", ""]


@pytest.mark.parametrize(
    ("name", "file", "family", "config"),
    [
        ("XLMRobertaTokenizer", "sentencepiece.bpe.model", "spm unigram", {}),
        ("CamembertTokenizer", "sentencepiece.bpe.model", "spm unigram", {}),
        ("MBartTokenizerFast", "sentencepiece.bpe.model", "spm unigram", {"src_lang": "de_DE"}),
        ("AlbertTokenizer", "spiece.model", "albert", {}),
        ("DebertaV2Tokenizer", "spm.model", "albert", {}),
        ("XLNetTokenizer", "spiece.model", "spm unigram", {}),
        ("LlamaTokenizer", "tokenizer.model", "spm bpe", {"pad_token": "<port>", "add_bos_token": True}),
    ],
)
def test_classes_that_change_a_model(name, file, family, config, tmp_path):
    config = {"tokenizer_class": name, "chat_template": "{{ x }}", **config}
    write_folder(tmp_path, config, **{file: albert_model() if family == "albert" else trained.source(family)})
    theirs, ours = AutoTokenizer.from_pretrained(tmp_path), Tokenizer.from_pretrained(tmp_path, "cpu")
    ours.save_pretrained(tmp_path / "again")
    for tok in (ours, Tokenizer.from_pretrained(tmp_path / "again", "cpu")):
        assert_like_transformers(tok, theirs, MODEL_TEXTS)
        assert tok(["a b"], ["c"]).input_ids.tolist() == theirs(["a b"], ["c"]).input_ids
        assert tok.chat_template == "{{ x }}"
    their_again = AutoTokenizer.from_pretrained(tmp_path / "again")
    assert type(their_again) is type(theirs)
    assert their_again(MODEL_TEXTS).input_ids == theirs(MODEL_TEXTS).input_ids


def test_t5_finds_its_sentinels_in_text(tmp_path):
    model = trained.sentencepiece_model("unigram", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    write_folder(tmp_path, {"tokenizer_class": "T5Tokenizer", "extra_ids": 3}, **{"spiece.model": model})
    texts = [*sentences(20), "the <extra_id_0> of<extra_id_2></s>"]
    expected = AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids
    (ours := Tokenizer.from_pretrained(tmp_path, "cpu")).save_pretrained(tmp_path / "again")
    for tok in (ours, Tokenizer.from_pretrained(tmp_path / "again", "cpu")):
        assert tok.encode_batch(texts).tolist() == expected


def test_a_class_that_cannot_be_converted_names_the_way_out(tmp_path, monkeypatch):
    model = {"sentencepiece.bpe.model": trained.source("spm unigram")}
    with pytest.raises(UnsupportedError, match=r"M2M100Tokenizer are Python code.*from_file"):
        Tokenizer.from_pretrained(write_folder(tmp_path, {"tokenizer_class": "M2M100Tokenizer"}, **model))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UnsupportedError, match=r"gputok\[transformers\]"):
        Tokenizer.from_pretrained(write_folder(tmp_path, {"tokenizer_class": "XLMRobertaTokenizer"}, **model))
    write_folder(tmp_path, {"tokenizer_class": "LlamaTokenizer", "pad_token": "<pad>"})
    tok = Tokenizer.from_pretrained(tmp_path, "cpu")
    assert tok.encode("a<pad>")[-1] == tok.pad_token_id == len(trained.load("spm unigram"))


@pytest.mark.parametrize("name", ["OwnTokenizer", "LlamaTokenizer", "BertTokenizer"])
def test_remote_code_is_refused_unless_a_tokenizer_json_says_it_all(name, tmp_path):
    config = {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [f"own.{name}", None]}}
    files = (
        {"vocab.txt": b"[UNK]"} if name == "BertTokenizer" else {"tokenizer.model": trained.source("spm bpe")}
    )
    write_folder(tmp_path, config, **files, **{"own.py": b"raise SystemExit('it ran')"})
    with pytest.raises(UnsupportedError, match=f"{name} is remote code.*from_file"):
        Tokenizer.from_pretrained(tmp_path, use_fast=False, trust_remote_code=True)
    (tmp_path / "tokenizer.json").write_bytes(trained.source("gpt2"))
    assert Tokenizer.from_pretrained(tmp_path).encode("the end") == trained.load("gpt2").encode("the end")


def test_a_class_that_transformers_lacks_is_refused(tmp_path):
    write_folder(
        tmp_path, {"tokenizer_class": "OwnTokenizer"}, **{"tokenizer.model": trained.source("spm bpe")}
    )
    with pytest.raises(UnsupportedError, match="from_file"):
        Tokenizer.from_pretrained(tmp_path)


def test_the_chat_keys_of_a_config(tmp_path):
    config = {"chat_control_tokens": [], "sanitize_control_tokens": True}
    write_folder(tmp_path, config, **{"tokenizer.json": trained.source("gpt2")})
    tok = Tokenizer.from_pretrained(tmp_path)
    live = Tokenizer.from_transformers(AutoTokenizer.from_pretrained(tmp_path))
    for twin in (tok, live, pickle.loads(pickle.dumps(tok))):
        assert (twin.chat_control_tokens, twin._state[0].settings.sanitize_control_tokens) == ([], True)
    live.chat_control_tokens = ("<think>",)
    _, saved = live.save_pretrained(tmp_path / "again")
    assert json.loads(saved.read_text()).items() >= (config | {"chat_control_tokens": ["<think>"]}).items()
    with pytest.raises(GputokError, match="list of strings"):
        live.chat_control_tokens = "<think>"


def contents(messages, **_):
    return [message["content"] for message in messages]


def test_a_chat_template_that_is_a_function_pickles_but_is_not_saved(tmp_path):
    tok = trained.load("gpt2", chat_template=contents)
    assert pickle.loads(pickle.dumps(tok.with_tokens(["fresh"]))).chat_template is contents
    with pytest.raises(UnsupportedError, match="function cannot be saved"):
        tok.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_bos_and_eos_for_a_model(tmp_path):
    write_folder(tmp_path, {"add_bos_token": True}, **{"tokenizer.model": trained.source("spm bpe")})
    plain = trained.load("spm bpe").encode("the")
    Tokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        assert Tokenizer.from_pretrained(folder, add_eos_token=True).encode("the") == [1, *plain, 2]
        assert Tokenizer.from_pretrained(folder, add_bos_token=False).encode("the") == plain
    assert Tokenizer.from_pretrained(tmp_path / "tokenizer.model", add_eos_token=True).encode("the") == [
        *plain,
        2,
    ]


def test_loading_and_saving_loses_nothing(tmp_path):
    config = {
        "tokenizer_class": "GPT2TokenizerFast",
        "processor_class": "OwnProcessor",
        "own": {"nested": [1, None]},
        "max_len": 512,
        "eos_token": {"__type": "AddedToken", "content": "</s>", "lstrip": False},
        "additional_special_tokens": ["<port>"],
    }
    tok = Tokenizer.from_pretrained(
        write_folder(tmp_path, config, **{"tokenizer.json": trained.source("gpt2")})
    )
    assert tok.model_max_length == 512
    for _ in range(2):
        _, saved = pickle.loads(pickle.dumps(tok)).save_pretrained(tmp_path / "again")
        assert json.loads(saved.read_text()).items() >= config.items()
        tok = Tokenizer.from_pretrained(tmp_path / "again")

    tok = tok.with_tokens(["<tool>"], special=True)
    tok.model_max_length, tok.eos_token = None, "<tool>"
    tok.save_pretrained(tmp_path / "changed")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "changed")
    assert {"<port>", "<tool>"} <= set(theirs.all_special_tokens)
    assert_like_transformers(Tokenizer.from_pretrained(tmp_path / "changed"), theirs)
    assert (theirs.eos_token, theirs.model_max_length > 512) == ("<tool>", True)


def test_a_token_written_into_our_own_config_is_added(tmp_path):
    _, path = trained.load("gpt2").save_pretrained(tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": "<port>"}))
    assert_like_transformers(Tokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("ending", [" ", "\t ", "\r", "\u3000", "\x85", "\x1f"])
def test_white_space_after_a_line_of_vocab_txt(ending, tmp_path):
    lines = [
        "[PAD]",
        "[UNK]",
        "[CLS]" + ending * (ending != "\x1f"),
        "[SEP]",
        "[MASK]",
        "the" + ending,
        " of",
        "",
        "a",
        "a",
    ]
    (tmp_path / "vocab.txt").write_bytes("\n".join(lines).encode())
    expected = tokenizers.models.WordPiece.read_file(str(tmp_path / "vocab.txt"))
    assert Tokenizer.from_pretrained(tmp_path).get_vocab() == expected


def test_the_table_of_classes_is_current():
    stored = json.loads(resources.files("gputok").joinpath(TABLE).read_bytes())
    if not stored["made_by"].endswith(f" {transformers.__version__}"):
        pytest.skip("the table was made from another version of transformers")
    assert stored == json.loads(json.dumps(generate.make_table()))


@pytest.mark.parametrize(
    "name", ["dslim/bert-base-NER", "FacebookAI/xlm-roberta-base", "openai/whisper-tiny"]
)
def test_hub_folders(name, hub, tmp_path):
    theirs, ours = AutoTokenizer.from_pretrained(name), Tokenizer.from_pretrained(name, "cpu")
    assert_like_transformers(ours, theirs, sentences(20))
    ours.save_pretrained(tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path)
    assert (type(again), again.all_special_tokens) == (type(theirs), theirs.all_special_tokens)
    assert_like_transformers(ours, again, sentences(20))
