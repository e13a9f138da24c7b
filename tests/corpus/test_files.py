import pyarrow as pa
import pytest

from gputok import GputokError, tokenize_corpus
from tests.corpus.helpers import CLEAN, TEXTS, expected_ids, jsonl, parquet, tokenized, written


@pytest.fixture
def download(tmp_path):
    """A dataset's folder, as the Hub gives it."""
    written(tmp_path / "README.md", b"# A dataset")
    written(tmp_path / "train/0.parquet", parquet(pa.table({"text": TEXTS})))
    written(tmp_path / "test/0.parquet", parquet(pa.table({"text": ["held out"]})))
    return tmp_path


def test_notes_about_a_dataset_are_no_documents_unless_named(download, tok):
    notes = [
        written(download / name, b"MIT") for name in ("LICENSE.txt", "train/readme.de.md", "config.json")
    ]
    with pytest.warns(
        UserWarning, match=r"4 files of notes about a dataset \(LICENSE\.txt, README\.md"
    ) as seen:
        assert tokenized(download, tok, split="train") == expected_ids()
    assert "gputok/corpus" not in seen[0].filename
    assert (
        tokenized(notes[0], tok) == tokenized(download, tok, include="LICENSE.txt") == expected_ids(["MIT"])
    )


def test_mixed_kinds_are_read_and_named(download, tok):
    written(download / "train/licence_terms.txt", b"Terms")
    with pytest.warns(
        UserWarning, match=r"1 file as Parquet.*1 file as text \(licence_terms\.txt\).*--exclude"
    ):
        assert tokenized(download / "train", tok) == expected_ids([*TEXTS, "Terms"])


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    ("names", "split"),
    [
        (["train.jsonl", "validation.jsonl", "test.jsonl"], "train"),
        (["dev.jsonl", "train.jsonl"], "validation"),
        (["corpus.jsonl", "valid.jsonl"], "train"),
        (["wiki.valid.jsonl", "wiki.train.jsonl", "extra.jsonl"], "val"),
        (["data/train_sft-00000-of-00001.jsonl", "data/train_gen-00000-of-00001.jsonl"], "train_sft"),
        (["en/test/train_stations.jsonl", "en/training-2/a.jsonl"], "test"),
    ],
)
def test_a_folder_with_several_splits_needs_one_chosen(names, split, tok, tmp_path):
    top = tmp_path / "train"  # Only names below the folder count.
    for name in names:
        written(top / name, jsonl([{"text": name}]))
    for source in (top, f"{top}/**/*.jsonl"):
        with pytest.raises(GputokError, match=r"has the splits .*--split"):
            tokenized(source, tok)
        assert tokenized(source, tok, split=split) == expected_ids(names[:1])
    assert (
        len(tokenized(top, tok, split="all")) == len(tokenized([top / n for n in names], tok)) == len(names)
    )
    with pytest.raises(GputokError, match="no split 'spare', only"):
        tokenized(top, tok, split=f"{split}+spare")


@pytest.mark.filterwarnings("error")
def test_an_earlier_output_among_the_inputs_is_passed_over(tok, tmp_path):
    written(tmp_path / "a.jsonl", CLEAN)
    for out in ("first", "second"):
        tokenize_corpus(tmp_path, tmp_path / out, tok)
    assert tokenized(tmp_path, tok) == tokenized(f"{tmp_path}/**/*", tok) == expected_ids()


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


@pytest.mark.filterwarnings("ignore:Left out")
def test_folders_of_save_to_disk(tok, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"test": ["held out"], "train": TEXTS}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_dict({"text": v}) for k, v in splits.items()})
    saved.save_to_disk(tmp_path, num_shards={"test": 1, "train": 3})
    datasets.load_from_disk(tmp_path / "train").map(dict)  # It leaves a copy of the rows there.
    assert any(tmp_path.glob("train/cache-*.arrow"))
    assert tokenized(tmp_path / "train", tok) == expected_ids()
    for source in (tmp_path, saved):
        with pytest.raises(GputokError, match="splits test, train"):
            tokenized(source, tok)
        assert tokenized(source, tok, split="test") == expected_ids(["held out"])
