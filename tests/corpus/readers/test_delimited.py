import bz2
import csv
import io

import pytest

from gputok import GputokError
from tests.corpus.helpers import TEXTS, expected_ids, tokenized, written

LONG = [*TEXTS, "long " * 40_000]  # Beyond the csv module's own limit.


def table(rows, **dialect):
    csv.writer(text := io.StringIO(newline=""), **dialect).writerows(rows)
    return text.getvalue().encode()


ROWS = [("id", "text"), *enumerate(LONG)]
VARIANTS = {
    "clean.csv": lambda: table(ROWS),
    "one column.csv": lambda: table([["text"], *([text] for text in LONG)]),
    "bom.csv": lambda: b"\xef\xbb\xbf" + table((row[::-1] for row in ROWS), quoting=csv.QUOTE_ALL),
    "semicolons.csv": lambda: table(ROWS, delimiter=";"),
    "empty rows.csv": lambda: b"\n" + table(ROWS[:9]) + b",\n \n" + table(ROWS[9:]) + b",\n\n",
    "joined.csv": lambda: table(ROWS[:9]) + b"\xef\xbb\xbf" + table([ROWS[0], *ROWS[9:]]),
    "tabs.tsv.bz2": lambda: bz2.compress(table(ROWS, delimiter="\t")),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_tables_as_people_save_them(name, tok, tmp_path):
    assert tokenized(written(tmp_path / name, VARIANTS[name]()), tok) == expected_ids(LONG)


@pytest.mark.parametrize(
    ("row", "problem"), [(b"2,a,b", "3 fields"), (b"2", "1 fields"), (b"2,\xff", "UTF-8")]
)
def test_a_bad_row_is_named_by_its_line_or_skipped(row, problem, tok, tmp_path):
    path = written(tmp_path / "a.csv", b'id,text\n1,"one\ntwo"\n' + row + b"\n3,three")
    with pytest.raises(GputokError, match=f"a.csv, line 4: .*{problem}"):
        tokenized(path, tok)
    assert tokenized(path, tok, skip_bad=True) == expected_ids(["one\ntwo", "three"])


def test_a_stray_quote_does_not_swallow_rows(tok, tmp_path):
    path = written(tmp_path / "a.tsv", b'id\ttext\n1\t"Stop, he said\n2\tnext\n')
    with pytest.raises(GputokError, match=r"a\.tsv, line 2: .*--no-quotes"):
        tokenized(path, tok, skip_bad=True)
    assert tokenized(path, tok, quotes=False) == expected_ids(['"Stop, he said', "next"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id;Body\n1;a\n", "one of: id, Body"),
        (b"Report\ntext\na\n", "header"),
        (b"text,text\na,b", "two columns"),
    ],
)
def test_a_header_without_the_field(content, message, tok, tmp_path):
    with pytest.raises(GputokError, match=f"a.csv.*{message}"):
        tokenized(written(tmp_path / "a.csv", content), tok, skip_bad=True)
