import gzip
import io
import json
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from gputok import CorpusDataset, GputokError, PackedLoader, Tokenizer, tokenize_corpus
from gputok.corpus.indexed import index_bytes
from tests.corpus.helpers import (
    CLEAN,
    TEXTS,
    contents,
    documents,
    expected_ids,
    jsonl,
    parquet,
    tokenized,
    written,
)
from tests.test_promises import FIXTURES
from tests.texts import sentences


def with_fields(**fields):
    return b"".join(
        json.dumps(
            {name: make(k) for name, make in fields.items()} | {"text": text}, ensure_ascii=False
        ).encode()
        + b"\n"
        for k, text in enumerate(TEXTS)
    )


VARIANTS = {
    "clean.jsonl": lambda: CLEAN,
    "bom.jsonl": lambda: b"\xef\xbb\xbf" + CLEAN,
    "crlf.jsonl": lambda: CLEAN.replace(b"\n", b"\r\n"),
    "blank lines.jsonl": lambda: b"\n" + CLEAN.replace(b"\n", b"\n \r\n\n"),
    "no final newline.ndjson": CLEAN.rstrip,
    "mixed fields.json": lambda: with_fields(
        id=lambda k: [k, "a", None, {"text": 1}, [1, "b"], 10**400][k % 6]
    ),
    "UPPER.JSONL.GZ": lambda: gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]),
    "packed.jsonl.zst": lambda: pa.compress(CLEAN, "zstd", asbytes=True),
    "groups.parquet": lambda: parquet(pa.table({"n": range(len(TEXTS)), "text": TEXTS}), row_group_size=50),
    "categories.parquet": lambda: parquet(pa.table({"text": pa.array(TEXTS).dictionary_encode()})),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("shard_bytes", [777, 1 << 28])
def test_files_as_people_save_them(name, shard_bytes, tok, tmp_path):
    manifest = tokenize_corpus(
        written(tmp_path / name, VARIANTS[name]()), tmp_path / "out", tok, shard_bytes=shard_bytes
    )
    assert documents(tmp_path / "out") == expected_ids()
    assert (manifest["documents"], manifest["tokens"], manifest["skipped"]) == (
        len(TEXTS),
        sum(map(len, expected_ids())),
        0,
    )


def test_text_files_folders_and_globs(tok, tmp_path):
    written(tmp_path / "in/b.txt", b"\xef\xbb\xbfone\r\n\r\ntwo")
    written(tmp_path / "in/a.TXT.gz", gzip.compress(b"first\n"))
    written(tmp_path / "in/.hidden.txt", b"no")
    written(tmp_path / "in/picture.png", b"no")
    for _ in range(2):  # The second time, the output is among the inputs.
        with pytest.warns(UserWarning, match="picture.png"):
            tokenize_corpus(tmp_path / "in", tmp_path / "in/whole", tok)
    assert documents(tmp_path / "in/whole") == expected_ids(["first\n", "one\r\n\r\ntwo"])
    tokenize_corpus([f"{tmp_path}/**/*.txt", tmp_path / "in/a.TXT.gz"], tmp_path / "lines", tok, lines=True)
    assert documents(tmp_path / "lines") == expected_ids(["one", "two", "first"])


@pytest.mark.parametrize("vocab_size", [600, 70_000])
def test_megatron_reads_the_shards(vocab_size, tok, tmp_path):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    tok = tok.with_tokens([f"<{k}§>" for k in range(vocab_size - len(tok))])
    manifest = tokenize_corpus(
        written(tmp_path / "a.jsonl", CLEAN), tmp_path / "out", tok, shard_bytes=30_000
    )
    shards = [
        indexed.IndexedDataset(str(path.with_suffix(""))) for path in sorted(tmp_path.glob("out/*.idx"))
    ]
    assert [shard[k].tolist() for shard in shards for k in range(len(shard))] == expected_ids()
    assert shards[0].document_indices.tolist() == list(range(len(shards[0]) + 1))
    assert manifest["dtype"] == ("uint16" if vocab_size < 65_536 else "int32")
    flat = np.concatenate(
        [np.fromfile(path, manifest["dtype"]) for path in sorted(tmp_path.glob("out/*.bin"))]
    )
    windows = pickle.loads(pickle.dumps(CorpusDataset(tmp_path / "out", seq_len=1000)))
    assert torch.cat(list(windows)).tolist() == flat[: len(flat) // 1000 * 1000].tolist()


@pytest.mark.slow
def test_a_record_of_100_megabytes(tok, tmp_path):
    text = " " + " ".join(sentences(500))
    count = 100_000_000 // len(text.encode()) + 1
    tokenize_corpus(
        written(tmp_path / "a.jsonl", json.dumps({"text": text * count}, ensure_ascii=False).encode()),
        tmp_path / "out",
        tok,
        shard_bytes=1 << 25,
    )
    (ids,) = CorpusDataset(tmp_path / "out")
    assert ids[:-1].view(count, -1).eq(torch.tensor(expected_ids([text])[0][:-1])).all()


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "not valid JSON"),
        (b'{"text": null}', "null"),
        (b'{"text": 7}', "not a string"),
        (b'{"body": "a"}', "only 'body'"),
        (b"null", "not a JSON object"),
        (b'["a"]', "not a JSON object"),
        (b'{"text": "\xff"}', "UTF-8"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "\\udc00"}', "surrogate"),
    ],
)
def test_bad_records_stop_the_run_or_are_counted(line, problem, tok, tmp_path):
    path = written(tmp_path / "a.jsonl", CLEAN + line + b"\n" + CLEAN)
    with pytest.raises(GputokError, match=f"a.jsonl, line {len(TEXTS) + 1}: .*{problem}"):
        tokenize_corpus(path, tmp_path / "strict", tok, shard_bytes=20_000)
    with pytest.raises(GputokError, match="not finished"):
        CorpusDataset(tmp_path / "strict")
    assert tokenize_corpus(path, tmp_path / "out", tok, skip_bad=True)["skipped"] == 1
    assert documents(tmp_path / "out") == expected_ids() * 2


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", lambda: with_fields(id=int), {"field": "body", "skip_bad": True}, "one of: id, text"),
        ("a.parquet", VARIANTS["groups.parquet"], {"field": "body"}, "one of: n, text"),
        ("a.parquet", VARIANTS["groups.parquet"], {"field": "n"}, "int64"),
        ("a.parquet", lambda: parquet(pa.table({"text": ["a", None]})), {}, "row 2: .*null"),
        ("a.parquet", lambda: parquet(pa.table({"text": [b"a", b"\xff"]})), {}, "row 2: .*UTF-8"),
        ("a.parquet", lambda: VARIANTS["groups.parquet"]()[:-99], {}, "whole Parquet"),
        ("a.jsonl.gz", lambda: gzip.compress(CLEAN)[:-99], {"skip_bad": True}, "truncated"),
        ("a.jsonl.zst", lambda: VARIANTS["packed.jsonl.zst"]()[:-99], {"skip_bad": True}, "truncated"),
        ("a.txt", lambda: b"a\n\xff", {}, "line 2: .*UTF-8"),
        ("a.png", lambda: b"a", {}, "must end in"),
    ],
)
def test_bad_files(name, content, options, message, tok, tmp_path):
    with pytest.raises(GputokError, match=f"{name}.*{message}"):
        tokenize_corpus(written(tmp_path / name, content()), tmp_path / "out", tok, **options)


def test_a_run_that_a_bad_record_stopped_can_go_on(tok, tmp_path):
    path, out = written(tmp_path / "a.jsonl", b"{bad\n"), tmp_path / "out"
    with pytest.raises(GputokError, match="skip-bad"):
        tokenize_corpus(path, out, tok)
    written(path, CLEAN + b"{bad\n")
    with pytest.raises(GputokError, match="skip-bad"):
        tokenize_corpus(path, out, tok, shard_bytes=5000)
    for folder in (out, tmp_path / "fresh"):
        tokenize_corpus(path, folder, tok, shard_bytes=5000, skip_bad=True)
    assert contents(out) == contents(tmp_path / "fresh")


def test_an_empty_first_file_does_not_hide_a_wrong_field(tok, tmp_path):
    paths = written(tmp_path / "a.jsonl", b""), written(tmp_path / "b.jsonl", CLEAN)
    with pytest.raises(GputokError, match="one of: text"):
        tokenize_corpus(paths, tmp_path / "out", tok, field="body", skip_bad=True)


def test_running_again_does_only_what_is_missing_and_refuses_changes(tok, tmp_path):
    path, out = written(tmp_path / "a.jsonl", CLEAN), tmp_path / "out"
    tokenize_corpus(path, out, tok, shard_bytes=9000)
    before, (kept, lost, cut, *_) = contents(out), sorted(out.glob("*.bin"))
    lost.unlink()
    cut.write_bytes(b"\0\0")
    inode = kept.stat().st_ino
    tokenize_corpus(path, out, tok, shard_bytes=9000)
    assert (contents(out), kept.stat().st_ino) == (before, inode)
    with pytest.raises(GputokError, match="shard_bytes was 9000"):
        tokenize_corpus(path, out, tok)
    with pytest.raises(GputokError, match="different tokenizer"):
        tokenize_corpus(path, out, tok.with_tokens("fresh"), shard_bytes=9000)
    with pytest.raises(GputokError, match=r"a\.jsonl is new, changed or gone"):
        tokenize_corpus(written(path, CLEAN.replace(b"the", b"ten")), out, tok, shard_bytes=9000)
    assert contents(out) == before


def command(path, out, *options):
    return [
        sys.executable,
        "-m",
        "gputok",
        "corpus",
        path,
        "--out",
        out,
        "--shard-bytes",
        "400000",
        "--device",
        "cpu",
        *options,
    ]


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.slow
def test_threads_a_kill_and_a_full_disk_change_no_byte(tmp_path):
    path = written(tmp_path / "a.jsonl", CLEAN * 400)
    summary = subprocess.run(
        command(path, tmp_path / "one", "--threads", "1"), capture_output=True, text=True, check=True
    ).stdout
    assert f"{len(TEXTS) * 400:,} documents" in summary
    out = tmp_path / "two"
    with subprocess.Popen(command(path, out, "--threads", "2")) as process:
        wait_for((out / "shard-0000003.idx").exists)
        process.kill()
    assert not json.loads((out / "manifest.json").read_bytes())["complete"]

    def limit_file_size():  # Writing then fails as it does on a full disk.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    full = subprocess.run(command(path, out), capture_output=True, text=True, preexec_fn=limit_file_size)
    assert (full.returncode, "could not be written" in full.stderr, "Traceback" in full.stderr) == (
        2,
        True,
        False,
    )
    assert all(
        data == (tmp_path / "one" / name).read_bytes()
        for name, data in contents(out).items()
        if name != "manifest.json"
    )
    subprocess.run(command(path, out, "--threads", "2"), check=True)
    assert contents(out) == contents(tmp_path / "one")


def test_special_tokens_are_text_unless_most_documents_spell_them_and_the_caller_must_choose(tok, tmp_path):
    few = written(tmp_path / "few.txt", b"a</s>b\nc\nd")
    assert [ids.count(2) for ids in tokenized(few, tok, lines=True, shard_bytes=3)] == [1, 1, 1]
    most, out = written(tmp_path / "most.jsonl", jsonl([{"text": "<s>a</s>b"}] * 9)), tmp_path / "out"
    with pytest.raises(
        GputokError, match=r"9 of the first 9 .*--match-special-tokens.*--split-special-tokens"
    ):
        tokenize_corpus(most, out, tok, shard_bytes=50)
    assert tokenized(most, tok, split_special_tokens=True) == expected_ids(["<s>a</s>b"] * 9)
    tokenize_corpus(most, out, tok, shard_bytes=50, split_special_tokens=False)
    (out / "shard-0000000.bin").unlink()
    tokenize_corpus(most, out, tok, shard_bytes=50)
    assert [ids.count(2) for ids in documents(out)] == [2] * 9


NUMBERED = [{"n": k, "body": None if k % 50 == 7 else f"Record {k}"} for k in range(300)]
SOURCES = {
    "a.jsonl": lambda: jsonl(NUMBERED).replace(b"\n", b"\n\n"),
    "a.json": lambda: json.dumps(NUMBERED, indent=1).encode(),
    "a.csv": lambda: "\n".join(["n,body", *(f"{r['n']},{r['body'] or ','}" for r in NUMBERED)]).encode(),
    "a.parquet": lambda: parquet(pa.Table.from_pylist(NUMBERED), row_group_size=40),
}


@pytest.mark.parametrize("transforms", [False, True])
def test_each_document_is_traced_to_its_record(transforms, tok, tmp_path):
    def transform(record):
        return None if int(record["n"]) % 3 == 0 or int(record["n"]) > 200 else {"body": record["body"]}

    paths = [written(tmp_path / name, content()) for name, content in SOURCES.items()]
    options = {"field": "body", "skip_bad": True, "transform": transform if transforms else None}
    manifest = tokenize_corpus(paths, tmp_path / "out", tok, shard_bytes=2000, **options)
    kept = [r["n"] for r in NUMBERED if r["body"] and (not transforms or transform(r))]
    corpus = CorpusDataset(tmp_path / "out", verify=True)
    assert [corpus.source(k) for k in range(len(corpus))] == [(str(p), n) for p in paths for n in kept]
    tokens = sum(map(len, expected_ids([f"Record {n}" for n in kept])))
    assert [(each["documents"], each["tokens"]) for each in manifest["inputs"]] == [(len(kept), tokens)] * 4
    assert manifest["documents"] + manifest["skipped"] + manifest["filtered"] == 1200
    for side in corpus.split(0.1):
        assert all(tok.decode(side[k][:-1]) == f"Record {side.source(k)[1]}" for k in range(len(side)))


def test_a_transform_sees_each_record_once_and_in_order(tok, tmp_path):
    seen = []
    path = written(tmp_path / "a.jsonl", jsonl({"title": text} for text in TEXTS))
    assert tokenized(path, tok, transform=lambda r: seen.append(r) or {"text": r["title"]}) == expected_ids()
    assert [record["title"] for record in seen] == TEXTS


def test_a_faulty_or_changed_transform_is_named(tok, tmp_path):
    path = written(tmp_path / "a.jsonl", CLEAN)
    for transform, message in [
        (lambda r: r["body"], "raised KeyError"),
        (lambda r: r["text"], "must return a dict"),
    ]:
        with pytest.raises(GputokError, match=f"a.jsonl, line 1: transform {message}"):
            tokenized(path, tok, transform=transform, skip_bad=True)
    tokenize_corpus(path, tmp_path / "out", tok, transform=lambda r: r)
    with pytest.raises(GputokError, match="transform was"):
        tokenize_corpus(path, tmp_path / "out", tok, transform=lambda r: {"text": r["text"].lower()})


def test_a_dataset_is_read_as_it_stands_and_resumes(tok, tmp_path):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS}).shuffle(0).select(range(300))
    rows.set_format("torch")
    out = tmp_path / "out"
    assert len(tokenize_corpus(rows, out, tok, shard_bytes=5000)["shards"]) > 2
    (out / "shard-0000001.idx").unlink()
    tokenize_corpus(rows, out, tok, shard_bytes=5000)
    assert (documents(out), CorpusDataset(out).source(299)[1]) == (expected_ids(list(rows["text"])), 299)
    for other, message in [
        (rows.shuffle(1), "different inputs"),
        (rows.with_transform(dict), "transform="),
        (rows.to_iterable_dataset(), "IterableDataset"),
    ]:
        with pytest.raises(GputokError, match=message):
            tokenize_corpus(other, out, tok, shard_bytes=5000)


def test_a_shard_whose_documents_have_no_tokens_opens(tmp_path):
    """A template that ignored their roles could once leave one."""
    out = Path(shutil.copytree(FIXTURES / "v2/corpus", tmp_path / "out"))
    manifest = json.loads((out / "manifest.json").read_bytes())
    files = {".bin": b"", ".mask": b"", ".idx": b"".join(index_bytes(io.BytesIO(bytes(4)), 1, "uint16"))}
    sizes = {written(out / f"shard-0000001{suffix}", data).name: len(data) for suffix, data in files.items()}
    entries = {name: {"size": size, "sha256": ""} for name, size in sizes.items()}
    manifest["shards"].append(
        {"name": "shard-0000001", "documents": 1, "tokens": 0, "skipped": 0, "files": entries}
    )
    written(out / "manifest.json", json.dumps(manifest | {"documents": 13}).encode())
    corpus, tok = CorpusDataset(out), Tokenizer.from_pretrained(FIXTURES / "v1/sentencepiece", "cpu")
    assert (corpus[12].tolist(), corpus.labels(12).tolist()) == ([], [])
    assert len(list(PackedLoader(corpus, tok, 1, 8, seed=0))) == 368 // 8
    assert len(list(PackedLoader(corpus, tok, 1, 64, packing="whole"))) >= 368 / 64
