import json
import os
import shutil
from pathlib import Path

import pytest

from gputok import CorpusDataset, GputokError, Tokenizer, tokenize_corpus
from gputok.corpus.folder import _changed_input, locked
from tests.corpus.helpers import CLEAN, contents, documents, expected_ids, jsonl, written
from tests.test_promises import FIXTURES, TEXTS


def test_a_second_run_is_kept_out(tok, tmp_path):
    path, out = written(tmp_path / "a.jsonl", CLEAN), tmp_path / "out"
    with locked(out):
        draft = written(out / ".shard-0000000.bin.0.draft", b"")
        for _ in range(2):  # The first to be refused must leave the lock in place.
            with pytest.raises(GputokError, match="Another run"):
                tokenize_corpus(path, out, tok)
        assert draft.exists()
    tokenize_corpus(path, out, tok)
    assert documents(out) == expected_ids()
    assert not any(out.glob(".*"))


def test_a_run_of_version_1_resumes(tmp_path):
    """It left out CSV files, so that one beside its input is no new input."""
    path = written(tmp_path / "in/texts.jsonl", jsonl({"text": text} for text in TEXTS))
    written(tmp_path / "in/more.csv", b"text\nnew\n")
    out = Path(shutil.copytree(FIXTURES / "v1/corpus", tmp_path / "out"))
    manifest = json.loads((out / "manifest.json").read_bytes())
    os.utime(path, ns=(0, manifest["inputs"][0]["modified_ns"]))
    manifest["inputs"][0] |= {"path": str(path), "modified_ns": path.stat().st_mtime_ns}
    written(out / "manifest.json", json.dumps(manifest, indent=1).encode() + b"\n")
    finished, inode = contents(out), (out / "shard-0000000.bin").stat().st_ino

    unfinished = manifest | {"complete": False, "shards": manifest["shards"][:1]}
    written(out / "manifest.json", json.dumps(unfinished).encode())
    for file in out.glob("shard-0000001.*"):
        file.unlink()
    with pytest.warns(UserWarning, match="more.csv"):
        tokenize_corpus(
            path.parent, out, Tokenizer.from_pretrained(FIXTURES / "v1/sentencepiece"), shard_bytes=1000
        )
    assert contents(out) | {"manifest.json": b""} == finished | {"manifest.json": b""}
    corpus = CorpusDataset(out)
    assert (corpus.manifest["version"], corpus.source(39)) == (3, (str(path), 39))
    assert (out / "shard-0000000.bin").stat().st_ino == inode


def as_version_2(manifest):
    """What the last release wrote for the same run."""

    def only(entry, names):
        return {name: entry[name] for name in names.split()}

    options = only(manifest["options"], "field lines skip_bad shard_bytes add_special_tokens chat")
    return only(manifest, "format complete documents tokens skipped dtype tokenizer") | {
        "version": 2,
        "options": options | {"split_special_tokens": None, "quotes": True},
        "inputs": [only(entry, "path size modified_ns sample_sha256") for entry in manifest["inputs"]],
        "shards": [
            only(shard, "name documents tokens skipped")
            | {"files": {name: file for name, file in shard["files"].items() if not name.endswith(".gaps")}}
            for shard in manifest["shards"]
        ],
    }


def test_a_run_of_version_2_keeps_its_shards_its_inputs_and_its_matching(tok, tmp_path):
    """It read the README and both splits, and matched special tokens."""
    names, out = ("README.md", "test.jsonl", "train.jsonl"), tmp_path / "out"
    lines = jsonl({"text": f"<s>{text}" if k % 9 else None} for k, text in enumerate(TEXTS))
    paths = [written(tmp_path / "in" / name, lines) for name in names]
    options = {"skip_bad": True, "shard_bytes": 2 * len(lines)}
    old = as_version_2(tokenize_corpus(paths, out, tok, split_special_tokens=False, quotes=True, **options))
    expected, inode = contents(out), (out / "shard-0000000.bin").stat().st_ino
    for path in out.glob("*.gaps"):
        path.unlink()
    written(out / "manifest.json", json.dumps(old).encode())
    with pytest.raises(GputokError, match="Run the same"):
        CorpusDataset(out).source(0)
    (out / "shard-0000001.bin").unlink()
    tokenize_corpus(tmp_path / "in", out, tok, **options)
    assert (contents(out), (out / "shard-0000000.bin").stat().st_ino) == (expected, inode)


def test_finding_the_changed_one_of_many_inputs_compares_each_once():
    class Counted(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    before, now = ([{"path": Counted(k), "size": size * (k == 777)} for k in range(1000)] for size in (1, 2))
    assert (_changed_input(before, now), Counted.comparisons < 5000) == ("777 is new, changed or gone", True)
