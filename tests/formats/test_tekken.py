"""Mistral's tekken.json, and tiktoken's encodings by name."""

import base64
import json
import pickle

import pytest
import tiktoken

from gputok import GputokError, Tokenizer
from tests import trained
from tests.texts import TRICKY, sentences

TEXTS = [*TRICKY, *sentences(20), "<s>[INST]a"]
RESERVED, USED = 30, 500


def tekken(**changes):
    """As in the published files, there are more ranks than the vocabulary's size lets in."""
    ranks = sorted(trained.tiktoken_encoding()._mergeable_ranks.items(), key=lambda item: item[1])
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(data).decode()} for data, rank in ranks]
    sizes = {"default_vocab_size": RESERVED + USED, "default_num_special_tokens": RESERVED}
    config = {"pattern": trained.CL100K, "version": "v3", **sizes, **changes.pop("config", {})}
    return json.dumps({"config": config, "vocab": vocab, **changes}).encode()


def expected_ids():
    ranks = {data: rank for data, rank in trained.tiktoken_encoding()._mergeable_ranks.items() if rank < USED}
    encoding = tiktoken.Encoding("", pat_str=trained.CL100K, mergeable_ranks=ranks, special_tokens={})
    return [[RESERVED + rank for rank in encoding.encode_ordinary(text)] for text in TEXTS]


def test_every_way_to_load(tmp_path):
    (path := tmp_path / "tekken.json").write_bytes(tekken())
    tok = Tokenizer.from_file(path, "cpu")
    tok.save_pretrained(tmp_path / "saved")
    for twin in (
        tok,
        Tokenizer.from_bytes(tekken(), "cpu"),
        Tokenizer.from_pretrained(tmp_path, "cpu", add_bos_token=False),
        Tokenizer.from_pretrained(tmp_path / "saved", "cpu"),
        pickle.loads(pickle.dumps(tok)),
    ):
        assert twin.encode_batch(TEXTS).tolist() == expected_ids()
        assert twin.batch_decode(expected_ids()) == TEXTS
        assert (len(twin), twin.bos_token_id, twin.eos_token_id, twin.pad_token_id) == (
            RESERVED + USED,
            1,
            2,
            11,
        )
    assert (tmp_path / "saved/tekken.json").read_bytes() == tekken()
    folder = Tokenizer.from_pretrained(tmp_path)
    assert (folder.encode("the"), folder.padding_side) == ([1, *tok.encode("the")], "left")


def test_special_and_added_tokens():
    listed = [{"rank": k, "token_str": text, "is_control": True} for k, text in enumerate(["<s>", "[THINK]"])]
    tok = Tokenizer.from_bytes(tekken(special_tokens=listed), "cpu").with_tokens(["fresh"])
    ids = tok.encode("[THINK]<SPECIAL_29>fresh", split_special_tokens=False)
    assert (ids, tok.decode(ids, skip_special_tokens=True)) == ([1, 29, RESERVED + USED], "fresh")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {"default_vocab_size": 9999}}, "does not fit"),
        ({"config": {"version": "v13"}}, "must list"),
        ({"config": {"default_num_special_tokens": 5}}, "more than default_num_special_tokens"),
        ({"vocab": [{"rank": 0, "token_bytes": "!"}] * USED}, "base64"),
        ({"vocab": [{"rank": 0, "token_bytes": "IQ=="}] * USED}, "repeated"),
    ],
)
def test_bad_files(changes, cause):
    with pytest.raises(GputokError, match=cause):
        Tokenizer.from_bytes(tekken(**changes))
    with pytest.raises(GputokError, match="truncated"):
        Tokenizer.from_bytes(tekken()[:5000])


def test_an_encoding_by_name(monkeypatch):
    encoding = trained.tiktoken_encoding()
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "o200k_base", encoding)
    tok = Tokenizer.from_tiktoken("o200k_base", device="cpu")
    assert tok.encode_batch(TEXTS).tolist() == list(map(encoding.encode_ordinary, TEXTS))
    with pytest.raises(FileNotFoundError, match=r"no such file or encoding.*cl100k_base"):
        Tokenizer.from_tiktoken("o200k")

    def offline(name):
        raise ConnectionError

    monkeypatch.setattr(tiktoken, "get_encoding", offline)
    with pytest.raises(GputokError, match="could not download"):
        Tokenizer.from_tiktoken("o200k_base")
