import json
import lzma

import pytest

from gputok import GputokError
from tests.corpus.helpers import CLEAN, TEXTS, expected_ids, jsonl, tokenized, written

RECORDS = [{"n": 10**k % 999_983 / 7, "text": text, "ok": [True, None]} for k, text in enumerate(TEXTS)]
COMPACT = list(map(json.dumps, RECORDS))
VARIANTS = {
    "one line.json": lambda: json.dumps(RECORDS, ensure_ascii=False),
    "indented.json": lambda: "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "misnamed.jsonl": lambda: "[\n" + ",\n".join(COMPACT) + "\n]\n",
    "commas first.json": lambda: "[" + "\n,".join(COMPACT) + "\n]",
    "as jq prints.json": lambda: "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "old mac.jsonl": lambda: "\r".join(COMPACT),
    "packed.json.xz": lambda: json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_json_as_people_save_it(name, tok, tmp_path):
    data = VARIANTS[name]().encode()
    path = written(tmp_path / name, lzma.compress(data) if name.endswith(".xz") else data)
    assert tokenized(path, tok, skip_bad=True, shard_bytes=5000) == expected_ids()


def test_a_bad_record_is_named_or_skipped(tok, tmp_path):
    path = written(tmp_path / "a.json", json.dumps([*RECORDS, {"text": None}, 7]).encode())
    with pytest.raises(GputokError, match=f"a.json, record {len(TEXTS) + 1}: .*null"):
        tokenized(path, tok)
    assert tokenized(path, tok, skip_bad=True) == expected_ids()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(RECORDS, indent=1)[:-99], r"line \d+: .*truncated"),
        (json.dumps(RECORDS)[:-1], "truncated"),
        (",\n".join(COMPACT), "line 1: .*invalid"),
        ('{"data": [\n' + ",\n".join(COMPACT * 2) + "\n]}", "one of: data"),
        (json.dumps({"text": dict(enumerate(TEXTS))}), "not a string"),
        (json.dumps(TEXTS, indent=1), "not a JSON object"),
        ("[" * 100_000, "too deeply"),
    ],
    ids=["cut", "unclosed", "no brackets", "wrapped", "columns", "strings", "deep"],
)
def test_skipping_does_not_hide_json_of_another_shape(content, message, tok, tmp_path):
    with pytest.raises(GputokError, match=f"a.json.*{message}"):
        tokenized(written(tmp_path / "a.json", content.encode()), tok, skip_bad=True)


@pytest.mark.parametrize("first", [b'["a"]', b'{"text": "cut', b'{"id": 1,', b'{"tags": [', b"{"])
def test_json_lines_may_start_with_a_bad_record(first, tok, tmp_path):
    path = written(tmp_path / "a.jsonl", first + b"\n" + CLEAN)
    assert tokenized(path, tok, skip_bad=True) == expected_ids()


def test_a_long_first_line_is_still_json_lines(tok, tmp_path):
    path = written(tmp_path / "a.jsonl", jsonl([{"text": "," * 70_000}]) + b"{bad\n")
    assert tokenized(path, tok, skip_bad=True) == expected_ids(["," * 70_000])
