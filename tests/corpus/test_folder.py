import json
import os
import shutil
from pathlib import Path

import pytest

from gputok import GputokError, Tokenizer, tokenize_corpus
from gputok.corpus.folder import locked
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
    finished = contents(out)

    unfinished = manifest | {"complete": False, "shards": manifest["shards"][:1]}
    written(out / "manifest.json", json.dumps(unfinished).encode())
    for file in out.glob("shard-0000001.*"):
        file.unlink()
    with pytest.warns(UserWarning, match="more.csv"):
        tokenize_corpus(
            path.parent, out, Tokenizer.from_pretrained(FIXTURES / "v1/sentencepiece"), shard_bytes=1000
        )
    assert contents(out) == finished
