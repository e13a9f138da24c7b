"""Kimi's folders, against tiktoken with the rules of Kimi's class."""

import itertools
import json
import pickle
import random

import pytest
import tiktoken

from gputok import Text, Tokenizer, UnsupportedError
from gputok.collate.cutting_encoder import CuttingEncoder
from gputok.formats.kimi import PATTERN
from gputok.formats.tiktoken_ranks import write_ranks
from gputok.inputs.row_cuts import cut
from gputok.spec import RowCuts
from tests import trained
from tests.helpers import assert_rows, on
from tests.texts import TRICKY, sentences

RANKS = trained.tiktoken_encoding()._mergeable_ranks
SIZE = len(RANKS)
NAMED = {SIZE: "[BOS]", SIZE + 1: "[EOS]", SIZE + 2: "<|im_end|>", SIZE + 11: "<think>", SIZE + 255: "[PAD]"}
TEXTS = [*TRICKY, *sentences(20), f"a汉字Word's[EOS] <think>b<|reserved_token_{SIZE + 3}|>"]


def write_folder(folder, module="tokenization_kimi"):
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
        "added_tokens_decoder": {k: {"content": t, "special": t != "<think>"} for k, t in NAMED.items()},
        "pad_token": "[PAD]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tiktoken.model").write_bytes(write_ranks(RANKS))
    return folder


def parts_of(text, every=400_000, longest_run=25_000):
    for start in range(0, len(text), every):
        part = ""
        for _, chars in itertools.groupby(text[start : start + every], str.isspace):
            run = "".join(chars)
            while len(run) > longest_run:
                yield part + run[:longest_run]
                part, run = "", run[longest_run:]
            part += run
        yield part


def expected_ids(texts):
    specials = {NAMED.get(k, f"<|reserved_token_{k}|>"): k for k in range(SIZE, SIZE + 256)}
    encoding = tiktoken.Encoding("", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=specials)
    return [[k for part in parts_of(t) for k in encoding.encode(part, allowed_special="all")] for t in texts]


def test_a_folder(tmp_path):
    tok = Tokenizer.from_pretrained(write_folder(tmp_path), "cpu")
    tok.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/tiktoken.model").read_bytes() == write_ranks(RANKS)
    for twin in (tok, pickle.loads(pickle.dumps(tok)), Tokenizer.from_pretrained(tmp_path / "again", "cpu")):
        assert_rows(TEXTS, twin.encode_batch(TEXTS).tolist(), expected_ids(TEXTS))
        assert (len(twin), twin.bos_token_id, twin.pad_token_id) == (SIZE + 256, SIZE, SIZE + 255)
        assert twin.decode(twin.encode("<think>a[EOS]"), skip_special_tokens=True) == "<think>a"
        assert twin.fingerprint == tok.fingerprint
    assert tok.encode("a汉字b", add_special_tokens=False) == [
        k for t in ("a", "汉字", "b") for k in tok.encode(t)
    ]


def test_another_class_of_the_same_name_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="remote code"):
        Tokenizer.from_pretrained(write_folder(tmp_path, "tokenization_other"))


def test_ranks_that_were_cut_short_are_refused(tmp_path):
    ranks = write_folder(tmp_path) / "tiktoken.model"
    ranks.write_bytes(b"".join(ranks.read_bytes().splitlines(keepends=True)[:-9]))
    with pytest.raises(ValueError, match=r"tiktoken\.model truncated"):
        Tokenizer.from_pretrained(tmp_path)


def test_cuts():
    rng = random.Random(0)
    for _ in range(500):
        text = (
            "".join(rng.choice("aé \n\x1f\u3000") * rng.randrange(9) for _ in range(rng.randrange(1, 9)))
            + "a"
        )
        assert cut(text, RowCuts(every=17, longest_run=3)) == list(parts_of(text, 17, 3))


@pytest.mark.slow
def test_long_runs_are_cut(tmp_path, backend):
    tok = on(backend, Tokenizer.from_pretrained(write_folder(tmp_path), "cpu"))
    if not isinstance(tok._encoder, CuttingEncoder):  # The simulator brings an encoder of its own.
        tok._encoder = CuttingEncoder(tok._encoder, tok._vocabulary.spec.row_cuts)
    texts = ["", "é " + "the" * 9000 + " end", "the", ""]
    expected = expected_ids(texts)
    assert expected[1] != Tokenizer.from_tiktoken(tmp_path / "tiktoken.model", PATTERN, device="cpu").encode(
        texts[1]
    )
    assert tok.encode_batch(texts).tolist() == tok.encode_batch(Text.from_strings(texts)).tolist() == expected


def test_a_long_text_is_cut_and_keeps_its_offsets(tmp_path):
    tok = Tokenizer.from_pretrained(write_folder(tmp_path), "cpu")
    texts = ["a", "a" + " the" * 100_010 + " " * 50_001]
    rows = tok.encode_batch(texts, return_offsets_mapping=True, return_word_ids=True)
    assert rows.tolist() == expected_ids(texts)
    spans, words = rows.offset_mapping[1:], rows.word_ids[1:]
    assert spans[1:, 0].equal(spans[:-1, 1]) and spans[-1, 1] == len(texts[1])
    assert set(words.diff().tolist()) == {0, 1}
    assert tok(texts, max_length=3).input_ids[1].tolist() == rows[1][:3].tolist()
    with pytest.raises(ValueError, match="Row 2"):
        tok.encode_batch([*texts, "\ud800"])
