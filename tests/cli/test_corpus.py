import sys

import pytest

from gputok import CorpusDataset, GputokError, Tokenizer
from gputok.cli import corpus as command
from gputok.cli.documents import documents
from tests import trained
from tests.cli.test_commands import run
from tests.corpus.helpers import jsonl, written


def test_chat_from_a_downloaded_folder(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    written(tmp_path / "in/README.md", b"# Chats")
    written(tmp_path / "in/train.jsonl", jsonl([{"messages": chat}]))
    written(tmp_path / "in/test.jsonl", jsonl([{"messages": chat}]))
    template = written(tmp_path / "chat.jinja", trained.CHAT_TEMPLATE.encode())
    options = "--chat", "--chat-template", template, "--split", "train", "--max-length", "99"
    output = run("corpus", tmp_path / "in", "--out", tmp_path / "out", *options).output
    assert all(words in output for words in ("README.md", "labelled", "Left out 0", "small embedded model"))
    corpus = CorpusDataset(tmp_path / "out")
    assert (len(corpus), Tokenizer.default("cpu").batch_decode([corpus.labels(0)])) == (1, ["Hello"])


def texts_of(path, field="text"):
    return [text for batch in documents([path], field) for text in batch]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"}'),
        ("a.json", b'[{"text": "a"},\n {"text": "b"}]'),
        ("a.csv", b"id,text\n1,a\n2,b\n"),
        ("a.log", b"\xef\xbb\xbfa\r\rb\r\n"),
    ],
)
def test_other_commands_read_the_same_kinds_even_without_pyarrow(name, content, tmp_path, monkeypatch):
    assert texts_of(written(tmp_path / name, content)) == ["a", "b"]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert texts_of(tmp_path / name) == ["a", "b"]


def test_a_table_without_the_field_is_refused(tmp_path):
    with pytest.raises(GputokError, match="one of: a, b"):
        texts_of(written(tmp_path / "a.tsv", b"a\tb\n"))


def test_a_second_field_is_refused_and_not_taken_for_the_only_one(tmp_path):
    path = written(tmp_path / "a.csv", b"title,body\na,b\n")
    with pytest.raises(GputokError, match="one name, but was given title, body"):
        command.corpus([str(path)], tmp_path / "out", field=["title", "body"])


def test_other_commands_do_not_offer_a_flag_that_they_lack(tmp_path):
    with pytest.raises(GputokError, match=r"a\.jsonl, line 2: its 'text' is null\.$"):
        texts_of(written(tmp_path / "a.jsonl", jsonl([{"text": "a"}, {"text": None}])))
