import sys

import pytest

from gputok import CorpusDataset, GputokError, Tokenizer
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
    options = "--chat", "--chat-template", template, "--exclude", "test.*"
    assert "README.md" in run("corpus", tmp_path / "in", "--out", tmp_path / "out", *options).output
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


def test_a_table_without_the_default_field_is_read_as_lines(tmp_path, capsys):
    path = written(tmp_path / "a.tsv", b"a\tb\n")
    assert (texts_of(path), "each line is a text" in capsys.readouterr().err) == (["a\tb"], True)
    with pytest.raises(GputokError, match="one of: a, b"):
        texts_of(path, "body")


def test_other_commands_do_not_offer_a_flag_that_they_lack(tmp_path):
    with pytest.raises(GputokError, match=r"a\.jsonl, line 2: its 'text' is null\.$"):
        texts_of(written(tmp_path / "a.jsonl", jsonl([{"text": "a"}, {"text": None}])))
