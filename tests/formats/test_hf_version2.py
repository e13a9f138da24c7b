"""Version 2.0 of tokenizer.json: against 0.23 on the same pipeline, and against tokenizers 1.0 itself."""

import contextlib
import gzip
import json
import random

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from gputok import Tokenizer, UnsupportedError
from gputok.formats.hf_steps import GPT2_PATTERN
from gputok.unicode import tables
from tests import trained
from tests.conformance.test_random_pipelines import ADDED, draw_pipeline
from tests.formats.tokenizers1 import ask
from tests.helpers import assert_rows, on
from tests.patterns.test_automaton import draw_pattern, draw_texts
from tests.texts import TRICKY, odd_texts, seeds, sentences

TEXTS = TRICKY + odd_texts(60, extra=ADDED) + sentences(10)


def split(pattern, syntax="fancy_regex", **more):
    return {"type": "Split", "pattern": {"Regex": {"pattern": pattern, "syntax": syntax}}, **more}


def gpt2(**parts):
    """As tokenizers 1.0 saves it."""
    root = json.loads(trained.source("gpt2"))
    root["model"]["byte_level"] = True
    root["added_tokens"] = [token | {"control": False} for token in root["added_tokens"]]
    return root | {"version": "2.0", "pre_tokenizer": split(GPT2_PATTERN), "piece_normalizer": None, **parts}


def load(root, **attributes):
    return Tokenizer.from_bytes(json.dumps(root).encode(), "cpu", **attributes)


def ids_of(tok):
    return tok.encode_batch(TEXTS).tolist()


def test_byte_level_templates_and_roles():
    single = [{"ids": [0]}, {"seq": "A"}, {"ids": [2]}]
    pair = [*single, {"ids": [2]}, {"seq": "B"}, {"ids": [2]}]
    template = {"type": "TemplateProcessing", "single": single, "pair": pair}
    tok = load(gpt2(post_processor=template, decoder=None, role_to_token={"pad_token": "<pad>"}))
    reference = trained.reference("roberta")
    assert ids_of(tok) == [encoding.ids for encoding in reference.encode_batch(TEXTS)]
    assert tok.batch_decode(ids_of(tok)) == reference.decode_batch(ids_of(tok), skip_special_tokens=False)
    assert (tok("a", "b").input_ids[0].tolist(), tok.pad_token) == (reference.encode("a", "b").ids, "<pad>")
    spaced = ids_of(trained.load("gpt2", add_prefix_space=True))
    assert ids_of(load(gpt2(piece_normalizer={"type": "PrefixSpace"}))) == spaced
    assert ids_of(load(gpt2(), add_prefix_space=True)) == spaced


def test_metaspace():
    marks = {"type": "Metaspace", "replacement": "▁", "prepend": "always", "whitespace_match": "any_unicode"}
    words = {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext"}
    root = json.loads(trained.source("t5")) | {
        "version": "2.0",
        "piece_normalizer": marks,
        "pre_tokenizer": words,
    }
    assert ids_of(load(root)) == ids_of(trained.load("t5"))


@pytest.mark.parametrize(
    ("parts", "text", "pieces"),
    [
        ({"pre_tokenizer": split("a{2}+a|.", "oniguruma")}, "aaaaab", ["aaaaa", "b"]),
        ({"pre_tokenizer": split("a{2}+a|.")}, "aaaaab", ["aaa", "a", "a", "b"]),
        ({"pre_tokenizer": split("ba{2}?", "oniguruma")}, "bcbaa", ["bc", "baa"]),
        ({"pre_tokenizer": {"type": "BertPreTokenizer"}}, "a\u061db", ["a", "\u061d", "b"]),
        ({"normalizer": {"type": "NFKC"}, "pre_tokenizer": None}, "\u32ff", ["令和"]),
        ({"normalizer": {"type": "NFC"}, "pre_tokenizer": None}, "\u1df6\u0316", ["\u0316\u1df6"]),
        ({"normalizer": {"type": "NFC"}, "pre_tokenizer": None}, "\U00011935\U00011930", ["\U00011938"]),
    ],
)
def test_where_it_differs_from_0_23(parts, text, pieces, backend):
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys(["?", *pieces]))}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "?"}
    assert on(backend, load(gpt2(model=model, added_tokens=[], **parts))).tokenize(text) == pieces


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda root: root.update(version="3.0"), "version '3.0'"),
        (lambda root: root.update(version=2), "version 2,"),
        (lambda root: root.update(pre_tokenizer=split("a", "pcre")), "syntax 'pcre'"),
        (lambda root: root.update(pre_tokenizer=split("[[:alpha:]]", "oniguruma")), "POSIX"),
        (lambda root: root.update(piece_normalizer={"type": "Rot13"}), "Rot13"),
        (lambda root: root["added_tokens"][0].update(content="\n", rstrip=True), "has rstrip"),
        (lambda root: root["added_tokens"][0].update(content="aba", single_word=True), "has single_word"),
    ],
)
def test_refusals(edit, cause):
    edit(root := gpt2())
    with pytest.raises(UnsupportedError, match=cause):
        load(root)


def test_a_part_of_version_2_goes_into_a_file_of_version_1(tmp_path):
    single = [{"seq": "A"}, {"ids": [2]}]
    template = {"type": "TemplateProcessing", "single": single, "pair": [*single, {"seq": "B", "type_id": 1}]}
    tok = trained.load("bert").with_pipeline(pre_tokenizer=split(r"\s"), post_processor=template)
    saved, _ = tok.save_pretrained(tmp_path)
    reference = type(trained.reference("bert")).from_file(str(saved))
    assert ids_of(tok) == [encoding.ids for encoding in reference.encode_batch(TEXTS)]
    with pytest.raises(UnsupportedError, match="something else to Oniguruma"):
        tok.with_pipeline(pre_tokenizer=split("a{2}+a"))


def assert_like_tokenizers_1(jobs, least):
    """At least `least` of the jobs must be taken by both sides."""
    compared = 0
    for (_, texts), answer in zip(jobs, ask(jobs)):
        with contextlib.suppress(UnsupportedError):
            if answer:
                saved, ids, decoded = answer
                tok = Tokenizer.from_bytes(saved.encode(), "cpu")
                assert_rows(texts, tok.encode_batch(texts).tolist(), ids)
                assert_rows(texts, tok.batch_decode(ids), decoded, "decoded texts")
                compared += 1
    assert compared >= least


def test_random_pipelines():
    assert_like_tokenizers_1([(draw_pipeline(seed).to_str(), TEXTS[seed % 3 :: 3]) for seed in seeds(40)], 10)


def test_random_patterns():
    def job(rng):
        texts, syntax = draw_texts(rng), rng.choice(["oniguruma", "fancy_regex"])
        behavior = rng.choice(["Removed", "Isolated", "MergedWithNext", "MergedWithPrevious", "Contiguous"])
        pieces = {text[a:b] for text in texts for b in range(len(text) + 1) for a in range(b)}
        model = {"type": "WordLevel", "unk_token": "?", "vocab": {p: k for k, p in enumerate(["?", *pieces])}}
        splitter = split(draw_pattern(rng, 2), syntax, behavior=behavior, invert=rng.random() < 0.3)
        return json.dumps(gpt2(model=model, added_tokens=[], decoder=None, pre_tokenizer=splitter)), texts

    assert_like_tokenizers_1([job(random.Random(seed)) for seed in seeds(40)], 20)


def test_every_piece_normalizer():
    root = json.loads(ask([(trained.source("llama").decode(), [])])[0][0]) | {"normalizer": None}
    marks = [
        {"type": "Metaspace", "replacement": "▁", "prepend": prepend, "whitespace_match": spaces}
        for prepend in ("always", "first", "never")
        for spaces in ("only_space", "any_unicode")
    ]
    jobs = [
        (json.dumps(root | {"piece_normalizer": part}), TEXTS) for part in [*marks, {"type": "PrefixSpace"}]
    ]
    assert_like_tokenizers_1(jobs, len(jobs) - 1)


def test_newer_unicode():
    new = tables._table("newer")
    chars = "".join([*new["compatible"], *new["lowercase"], *new["combining"], *new["compositions"]])
    rng = random.Random(0)
    texts = [*chars, *new["compositions"], "a\u061db\U0001246f"]
    texts += [
        "".join(rng.choices(rng.choice([chars, "".join(new["compositions"])]) + "e\u0301\u0316" * 9, k=9))
        for _ in range(500)
    ]
    parts = [{"normalizer": {"type": kind}} for kind in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase")]
    parts += [{"pre_tokenizer": {"type": kind}} for kind in ("Digits", "Punctuation", "BertPreTokenizer")]
    assert_like_tokenizers_1([(json.dumps(gpt2(**part)), texts) for part in parts], len(parts))


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"normalizer": normalizers.Replace(Regex(r"\s+"), " ")},
        {"post_processor": processors.RobertaProcessing(("</s>", 2), ("<s>", 0))},
    ],
)
def test_an_edited_file_is_still_of_version_2(parts, tmp_path):
    tok = load(gpt2()).with_pipeline(**parts).with_tokens(["World"])
    assert ids_of(tok) == ids_of(trained.load("gpt2").with_pipeline(**parts).with_tokens(["World"]))
    saved, _ = tok.save_pretrained(tmp_path)
    assert ask([(saved.read_text("utf-8"), TEXTS)])[0][1] == ids_of(tok)


@pytest.mark.parametrize("name", ["gpt2", "bert-base-uncased", "t5-small", "mistral-v1", "qwen3"])
def test_published_files(name, data):
    (path,) = (data / "tokenizers" / name).glob("tokenizer.json*")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    assert_like_tokenizers_1([(content.decode(), TEXTS)], 1)
