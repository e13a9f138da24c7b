import bz2
import gzip
import io
import lzma
import random

import pytest

from gputok import GputokError
from gputok.corpus import records
from gputok.corpus.readers import lines
from tests.corpus.helpers import CLEAN, TEXTS, expected_ids, jsonl, tokenized, written


@pytest.fixture(params=["arrow", "python"])
def parser(request, monkeypatch):
    monkeypatch.setattr(lines, "has_arrow", lambda: request.param == "arrow")


@pytest.mark.parametrize("shard_bytes", [23, 1 << 28])
def test_lines_end_where_python_ends_them(shard_bytes, parser, tok, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 7)
    pieces = ["\n", "\r", "\r\n", "a", "bé", " c", "d\u2028", "e\x0c", "f\x85"]
    data = "".join(random.Random(0).choices(pieces, k=400)).encode()
    expected = [
        line.removesuffix("\n") for line in io.TextIOWrapper(io.BytesIO(data), "utf-8") if line.strip()
    ]
    path = written(tmp_path / "a.txt", data)
    assert tokenized(path, tok, lines=True, shard_bytes=shard_bytes) == expected_ids(expected)


def test_a_bad_line_is_counted_with_every_kind_of_ending(tok, tmp_path):
    path = written(tmp_path / "a.txt", b"one\rtwo\r\nthree\n" * 500 + b"\xff\r")
    with pytest.raises(GputokError, match=r"a\.txt, line 1501: .*UTF-8"):
        tokenized(path, tok, lines=True, shard_bytes=2000)


@pytest.mark.parametrize(("suffix", "codec"), [("xz", lzma), ("bz2", bz2), ("gz", gzip)])
def test_archives_of_several_parts_are_read_whole_or_refused(suffix, codec, tok, tmp_path):
    first, second = codec.compress((CLEAN * 3)[:-999]), codec.compress(CLEAN[-999:])
    path = written(tmp_path / f"a.jsonl.{suffix}", data := first + second)
    assert tokenized(path, tok) == expected_ids() * 3
    damaged = codec.compress(CLEAN) + b"?" + first[1:] * 3
    for wrong in (data[:-99], damaged, first + b"?" + second[1:], CLEAN):
        with pytest.raises(GputokError, match=f"a.jsonl.{suffix} is corrupt, truncated"):
            tokenized(written(path, wrong), tok, skip_bad=True)


def test_a_nested_field_unless_one_has_that_very_name(parser, tok, tmp_path):
    nested = [{"doc": {"body": text, "n": 1}} for text in TEXTS]
    path = written(tmp_path / "a.jsonl", jsonl([*nested, {"doc": {"body": "no"}, "doc.body": "yes"}]))
    assert tokenized(path, tok, field="doc.body") == expected_ids([*TEXTS, "yes"])
    with pytest.raises(GputokError, match=r"one of: doc\.body, doc\.n"):
        tokenized(path, tok, field="doc.text", skip_bad=True)
    with pytest.raises(GputokError, match=f"line {len(TEXTS) + 1}: it has no field"):
        tokenized(written(path, jsonl([*nested, {"doc": None}])), tok, field="doc.body")


@pytest.mark.parametrize("suffix", ["gz", "zst", "xz", "bz2"])
def test_an_empty_archive_is_no_archive(suffix, tok, tmp_path):
    with pytest.raises(GputokError, match=r"truncated.*empty"):
        tokenized(written(tmp_path / f"a.jsonl.{suffix}", b""), tok)


@pytest.mark.parametrize("zeros", [4, 100_000])
@pytest.mark.parametrize(("suffix", "codec"), [("xz", lzma), ("gz", gzip)])
def test_an_archive_may_be_padded_with_zeros(suffix, codec, zeros, tok, tmp_path):
    data = b"".join(codec.compress(part) + bytes(zeros) for part in (CLEAN, jsonl([{"text": "last"}])))
    assert tokenized(written(tmp_path / f"a.jsonl.{suffix}", data), tok) == expected_ids([*TEXTS, "last"])


def test_zstd_with_a_window_of_2_gib(tok, tmp_path):
    """Two frames as `zstd --long=31` starts them, each with one block that is stored as it is."""
    line = b'{"text": "a"}\n'
    frame = b"\x28\xb5\x2f\xfd\0" + bytes([(31 - 10) << 3]) + ((len(line) << 3) | 1).to_bytes(3, "little")
    assert tokenized(written(tmp_path / "a.jsonl.zst", (frame + line) * 2), tok) == expected_ids(["a", "a"])


@pytest.mark.parametrize(
    ("name", "content", "options", "texts"),
    [
        ("a.txt", "a\r\n", {"lines": True}, ["a", "a"]),
        ("a.txt", "a\n", {}, ["a\na\n"]),
        ("a.jsonl", '{"text": "a"}\n', {}, ["a", "a"]),
        ("a.jsonl", '\n{"text": "a"}\n', {}, ["a", "a"]),
        ("a.json", '[\n{"text": "a"}\n]\n', {}, ["a", "a"]),
    ],
)
def test_files_that_were_joined_with_their_boms(name, content, options, texts, parser, tok, tmp_path):
    path = written(tmp_path / name, content.encode("utf-8-sig") * 2)
    assert tokenized(path, tok, **options) == expected_ids(texts)
