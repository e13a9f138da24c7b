import gzip
import json

import pytest
import tokenizers

import gputok
from gputok import GputokError, Tokenizer
from tests import trained
from tests.cli.test_commands import run
from tests.texts import sentences

TEXTS = [f"{text}.\n\n" for text in sentences(200)]


@pytest.fixture
def corpus(tmp_path):
    """The texts, spread over a folder of several kinds of file."""
    (folder := tmp_path / "corpus").mkdir()
    records = "".join(json.dumps({"doc": {"body": text}}) + "\n" for text in TEXTS[:-1])
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(f"{records}not JSON\n".encode()))
    (folder / "b.txt").write_bytes(TEXTS[-1].encode())
    (folder / "notes.txt").write_text("zq " * 1000)
    return folder, "--field", "doc.body", "--exclude", "notes.txt", "--skip-bad"


def test_a_tokenizer_json_from_a_folder(corpus, tmp_path):
    flags = "--vocab-size", 400, "--superwords-from", 350, "--special-token", "<a>", "--special-token", "<b>"
    result = run("train", *corpus, "--out", tmp_path / "t.json", *flags, "--min-frequency", 2)
    assert ("400 tokens" in result.stdout, "Skipped 1 bad" in result.stderr) == (True, True)
    expected = gputok.train(TEXTS, 400, None, 350, ["<a>", "<b>"], 2, device="cpu")
    assert Tokenizer.from_file(tmp_path / "t.json", "cpu").fingerprint == expected.fingerprint
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "t.json")).encode(TEXTS[0]).ids == expected.encode(
        TEXTS[0]
    )


def test_like_to_a_folder(corpus, tmp_path):
    (like := trained.load("roberta", pad_token="<pad>")).save_pretrained(tmp_path / "like")
    run("train", *corpus, "--out", tmp_path / "new", "--vocab-size", 400, "--like", tmp_path / "like")
    tok = Tokenizer.from_pretrained(tmp_path / "new", "cpu")
    assert (tok.get_vocab(), tok.pad_token) == (gputok.train(TEXTS, 400, like).get_vocab(), "<pad>")


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(("flags", "learnt"), [([], ["ab", "ĊĊ"]), (["--lines"], ["ab"])])
def test_a_small_text_file_whole_or_by_lines(flags, learnt, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"ab\n\nab")
    result = run("train", tmp_path / "a.txt", "--out", tmp_path / "t.json", "--byte-level", *flags)
    assert "gputok: The vocabulary has" in result.stderr
    assert list(json.loads((tmp_path / "t.json").read_bytes())["model"]["vocab"])[256:] == learnt


@pytest.mark.parametrize("name", ["t.json", "T.JSON"])
def test_a_json_file_holds_a_tokenizer_json(name, corpus, tmp_path):
    run("train", *corpus, "--out", tmp_path / name, "--vocab-size", 400, "--special-token", "<a>")
    expected = gputok.train(TEXTS, 400, special_tokens=["<a>"], device="cpu")
    assert tokenizers.Tokenizer.from_file(str(tmp_path / name)).get_vocab() == expected.get_vocab()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out t.model --byte-level", "are for SentencePiece"),
        ("--out t.json --model-type unigram", "are for SentencePiece"),
        ("--out t.model --special-token <s>", "need --byte-level"),
        ("--out t.json --byte-level --like gpt2", "one of them"),
        ("--out absent/t.json --byte-level", "absent: no such folder"),
        ("--out .", "is a folder"),
        ("--out a.txt/new --byte-level", "a.txt is a file"),
        ("--out t.json --byte-level", "no text"),
    ],
)
def test_errors_leave_nothing_behind(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").touch()
    with pytest.raises(GputokError, match=message):
        run("train", "a.txt", *arguments.split())
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]
