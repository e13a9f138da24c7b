import bz2
import gzip
import io
import json
import lzma
import tarfile

import pyarrow as pa
import pytest

from gputok import CorpusDataset, GputokError, tokenize_corpus
from tests.corpus.helpers import expected_ids, parquet, tokenized, written

TEXT = "text\n" + "".join(json.dumps({"text": f"Café {k}"}, ensure_ascii=False) + "\n" for k in range(50))


def tar(data):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("a.txt")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


WRONG = [
    (TEXT.encode("utf-16"), "UTF-16"),
    (TEXT.encode("utf-16-be"), "UTF-16"),
    (TEXT.replace("é", "e").encode("utf-16-le"), "UTF-16"),
    (TEXT.encode("utf-32"), "UTF-32"),
    (gzip.compress(TEXT.encode()), "gzip"),
    (bz2.compress(TEXT.encode()), "bzip2"),
    (lzma.compress(TEXT.encode()), "xz"),
    (pa.compress(TEXT.encode(), "zstd", asbytes=True), "zstd"),
    (tar(TEXT.encode()), "archive"),
    (parquet(pa.table({"text": ["a"]})), "Parquet"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS"),
]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.txt.gz"])
@pytest.mark.parametrize(("content", "cause"), WRONG, ids=[cause for _, cause in WRONG])
def test_skipping_does_not_hide_a_file_of_the_wrong_kind(name, content, cause, tok, tmp_path):
    good = written(tmp_path / "good.txt", b"Fine.")
    wrong = written(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(GputokError, match=f"{name}.*{cause}"):
        tokenized([good, wrong], tok, lines=True, skip_bad=True)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_another_encoding_is_to_be_saved_again_and_not_skipped(name, tok, tmp_path):
    lines = ["text", *["Plain"] * 9, "Café"]
    lines = [json.dumps({"text": line}, ensure_ascii=False) for line in lines] if "json" in name else lines
    with pytest.raises(GputokError, match=r"line 11: .*not valid UTF-8\. Save the file as UTF-8\.$"):
        tokenized(written(tmp_path / name, "\n".join(lines).encode("cp1252")), tok, lines=True)


def test_skipping_every_record_is_no_success(tok, tmp_path):
    with pytest.raises(GputokError, match=r"Every record of .*a\.txt"):
        tokenize_corpus(
            written(tmp_path / "a.txt", TEXT.encode("cp1252")), tmp_path / "out", tok, skip_bad=True
        )
    with pytest.raises(GputokError, match="not finished"):
        CorpusDataset(tmp_path / "out")


@pytest.mark.parametrize("text", ["a" * 255 + " gustar mucho", "PAR1 is a gene", "BZh", "a\0b " + "c" * 99])
def test_text_that_only_resembles_a_signature_is_read(text, tok, tmp_path):
    assert tokenized(written(tmp_path / "a.txt", text.encode()), tok) == expected_ids([text])
