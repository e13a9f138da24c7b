import pyarrow as pa
import pyarrow.parquet
import pytest

from gputok import GputokError
from gputok.corpus import records
from gputok.corpus.kinds import Part, describe
from gputok.corpus.manifest import Options
from gputok.corpus.readers import columnar
from tests.corpus.helpers import TEXTS, expected_ids, parquet, tokenized, written


def arrow(table, opener=pa.ipc.new_stream):
    with opener(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue().to_pybytes()


WRITERS = {
    "stream.arrow": arrow,
    "file.feather": lambda table: arrow(table, pa.ipc.new_file),
    "groups.parquet": lambda table: parquet(table, row_group_size=100),
}
each_format = pytest.mark.parametrize("name", WRITERS)


@each_format
def test_every_type_of_text_and_nested_fields(name, tok, tmp_path):
    columns = {
        "large": pa.array(TEXTS, pa.large_string()),
        "view": pa.array(TEXTS, pa.string_view()),
        "bytes": [text.encode() for text in TEXTS],
        "categories": pa.array(TEXTS).dictionary_encode(),
        "doc": [{"body": text, "title": "no"} for text in TEXTS],
        "doc.title": TEXTS,
    }
    path = written(tmp_path / name, WRITERS[name](pa.table(columns)))
    for field in ("large", "view", "bytes", "categories", "doc.body", "doc.title"):
        assert tokenized(path, tok, field=field) == expected_ids(), field


@each_format
def test_a_bad_row_is_named_or_skipped(name, tok, tmp_path):
    path = written(tmp_path / name, WRITERS[name](pa.table({"doc": [*({"body": t} for t in TEXTS), None]})))
    with pytest.raises(GputokError, match=f"{name}, row {len(TEXTS) + 1}: .*null"):
        tokenized(path, tok, field="doc.body", shard_bytes=5000)
    assert tokenized(path, tok, field="doc.body", skip_bad=True) == expected_ids()


@each_format
def test_a_truncated_or_misnamed_file_is_refused(name, tok, tmp_path):
    for wrong in (WRITERS[name](pa.table({"text": TEXTS}))[:-99], b"text\n" * 9, b""):
        with pytest.raises(GputokError, match=f"{name} is (corrupt|not a whole)"):
            tokenized(written(tmp_path / name, wrong), tok, skip_bad=True)


def test_offsets_that_point_outside_an_arrow_file_are_refused(tok, tmp_path):
    data = arrow(pa.table({"text": ["seven..", "eleven....."]}))
    offsets = b"\0\0\0\0\x07\0\0\0\x12\0\0\0"
    path = written(tmp_path / "a.arrow", data.replace(offsets, b"\0\0\0\0\x07\0\0\x70\x12\0\0\0"))
    with pytest.raises(GputokError, match="corrupt"):
        tokenized(path, tok)


@pytest.mark.parametrize("as_categories", [False, True])
def test_one_large_row_group_comes_in_small_blocks(as_categories, tok, tmp_path):
    texts = pa.array([f"{k % 3} {'word ' * 20}" for k in range(5000)])  # A few KB on disk.
    table = pa.table({"text": texts.dictionary_encode() if as_categories else texts})
    part = Part(describe(written(tmp_path / "a.parquet", parquet(table))))
    blocks = [job.parse(Options()).documents for job in columnar.read(part, Options())]
    assert pa.chunked_array(blocks).to_pylist() == texts.to_pylist()
    assert max(block.nbytes for block in blocks) < 3 * records.BLOCK_BYTES


def test_the_list_of_row_groups_is_parsed_once(tok, tmp_path, monkeypatch):
    path, parsed = written(tmp_path / "a.parquet", parquet(pa.table({"text": TEXTS}), row_group_size=5)), []
    init = pa.parquet.ParquetFile.__init__

    def noting(self, *arguments, metadata=None, **options):
        parsed.append(metadata is None)
        init(self, *arguments, metadata=metadata, **options)

    monkeypatch.setattr(pa.parquet.ParquetFile, "__init__", noting)
    assert tokenized(path, tok, shard_bytes=5000) == expected_ids()
    assert (sum(parsed), len(parsed) > 5) == (1, True)
