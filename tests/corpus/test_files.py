import pyarrow as pa
import pytest

from gputok import GputokError
from tests.corpus.helpers import CLEAN, TEXTS, expected_ids, parquet, tokenized, written


@pytest.fixture
def download(tmp_path):
    """A dataset's folder, as the Hub gives it."""
    written(tmp_path / "README.md", b"# A dataset")
    written(tmp_path / "train/0.parquet", parquet(pa.table({"text": TEXTS})))
    written(tmp_path / "test/0.parquet", parquet(pa.table({"text": ["held out"]})))
    return tmp_path


def test_mixed_kinds_are_read_and_named(download, tok):
    with pytest.warns(
        UserWarning, match=r"1 file as text \(README\.md\); 2 files as Parquet.*--exclude"
    ) as seen:
        assert tokenized(download, tok) == expected_ids(["# A dataset", "held out", *TEXTS])
    assert "gputok/corpus" not in seen[0].filename


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "choice",
    [
        {"include": "train"},
        {"include": ["train/*.parquet"]},
        {"exclude": ["README.md", "test"]},
        {"include": "*.parquet", "exclude": "test/*"},
    ],
)
def test_files_can_be_chosen(choice, download, tok):
    assert tokenized(download, tok, **choice) == expected_ids()


def test_choosing_nothing_is_an_error(download, tok):
    with pytest.raises(GputokError, match="no file to read"):
        tokenized(download, tok, include="*.csv")


def test_a_table_without_the_field_is_metadata_only_beside_another_kind(tok, tmp_path):
    written(tmp_path / "a.jsonl", CLEAN)
    written(tmp_path / "sources.csv", b"name,licence\na,MIT\n")
    with pytest.warns(UserWarning, match=r"no field 'text' \(sources\.csv\)"):
        assert tokenized(tmp_path, tok) == expected_ids()
    written(tmp_path / "b.csv", b"text\na\n")
    with pytest.raises(GputokError, match=r"sources\.csv.*one of: name, licence"):
        tokenized(tmp_path, tok, skip_bad=True)


def test_a_later_file_without_the_field_is_not_skipped(tok, tmp_path):
    paths = written(tmp_path / "a.jsonl", CLEAN), written(tmp_path / "b.jsonl", b'{"body": "lost"}\n')
    with pytest.raises(GputokError, match=r"b\.jsonl.*one of: body"):
        tokenized(paths, tok, skip_bad=True)


def test_folders_of_save_to_disk(tok, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"test": ["held out"], "train": TEXTS}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_dict({"text": v}) for k, v in splits.items()})
    saved.save_to_disk(tmp_path, num_shards={"test": 1, "train": 3})
    datasets.load_from_disk(tmp_path / "train").map(dict)  # It leaves a copy of the rows there.
    assert any(tmp_path.glob("train/cache-*.arrow"))
    assert tokenized(tmp_path / "train", tok) == expected_ids()
    with pytest.warns(UserWarning, match="splits test, train"):
        assert tokenized(tmp_path, tok) == expected_ids(["held out", *TEXTS])
