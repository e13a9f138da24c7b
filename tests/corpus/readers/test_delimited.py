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
    "capitals.csv": lambda: table([("ID", "Text"), *ROWS[1:]]),
    "spaces.csv": lambda: (
        b"id, text\n" + b"".join(b"%d, " % k + table([[text]], quoting=csv.QUOTE_ALL) for k, text in ROWS[1:])
    ),
    "hint.csv": lambda: b"\xef\xbb\xbfsep=;\r\n" + table(ROWS, delimiter=";"),
    "title.csv": lambda: b"Texts,\nExported today, at noon\n,\n" + table(ROWS),
    "joined titles.csv": lambda: b"".join(
        b"\xef\xbb\xbfsep=,\nTexts\n" + table([ROWS[0], *part], quoting=csv.QUOTE_ALL)
        for part in (ROWS[1:9], ROWS[9:])
    ),
    "joined in another order.csv": lambda: (
        table(ROWS[:9]) + table((row[::-1] for row in [ROWS[0], *ROWS[9:]]), quoting=csv.QUOTE_ALL)
    ),
    "joined with one column.csv": lambda: b"".join(
        b"\xef\xbb\xbf" + table([text] for text in ["text", *part]) for part in (LONG[:9], LONG[9:])
    ),
    "joined with other columns.csv": lambda: (
        table(ROWS[:9]) + b"\xef\xbb\xbf" + table([("key", "url", "Text"), *((0, *row) for row in ROWS[9:])])
    ),
    "separators in a name.csv": lambda: table([("id , or key", "text"), *ROWS[1:]]),
    "double spaced.csv": lambda: table([["Texts"], *ROWS], lineterminator="\r\r\n"),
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


def test_a_title_above_one_column_is_passed_over_with_a_warning(tok, tmp_path):
    with pytest.warns(UserWarning, match="line 2 for the header"):
        assert tokenized(written(tmp_path / "a.csv", b"Report\ntext\na\n"), tok) == expected_ids(["a"])


def tsv(texts, columns):
    """With no quoting, and the text in each place."""
    return "".join(columns.format(text) + "\n" for text in ["text", *texts]).encode()


each_layout = pytest.mark.parametrize("columns", ["{}", "id\t{}", "{}\tid"])


@each_layout
@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop, he said', "next"],
        ['"Stop," he said', '"Go"'],
        ['"Stop', "next", 'now"', 'a 5" nail'],
        ['"a', 'b "c" d'],
    ],
)
def test_quotes_are_text_in_a_tsv_file_that_shows_it(texts, columns, tok, tmp_path):
    assert tokenized(written(tmp_path / "a.tsv", tsv(texts, columns)), tok) == expected_ids(texts)


@each_layout
@pytest.mark.parametrize("texts", [['"Stop', "next", 'now"', "last"], ["first", '"Stop"']])
def test_a_tsv_file_that_can_be_read_both_ways_needs_a_flag(texts, columns, tok, tmp_path):
    path = written(tmp_path / "a.tsv", tsv(texts, columns))
    with pytest.raises(GputokError, match=r"a\.tsv, line \d: .*--quotes.*--no-quotes"):
        tokenized(path, tok, skip_bad=True)
    assert tokenized(path, tok, quotes=False) == expected_ids(texts) != tokenized(path, tok, quotes=True)


@pytest.mark.parametrize("text", ["two\nlines", "a\ttab", '"Stop," he said'])
def test_quotes_enclose_fields_in_a_tsv_file_that_shows_it(text, tok, tmp_path):
    path = written(tmp_path / "a.tsv", table([("id", "text"), (1, text), (2, "b")], delimiter="\t"))
    assert tokenized(path, tok) == expected_ids([text, "b"])


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_file_that_ends_inside_quotes_is_cut_short(name, tok, tmp_path):
    data = table([("id", "text"), (1, "one\ntwo\nthree")], delimiter=",\t"[name == "a.tsv"])
    with pytest.raises(GputokError, match=r"line 2: .*cut short"):
        tokenized(written(tmp_path / name, data[:-5]), tok, skip_bad=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id;Body\n1;a\n", "one of: id, Body"),
        (b"Report\nid,body\n1,a\n", "one of: id, body"),
        (b"id,kind\n1,image\n2,text\n3,a\n", "one of: id, kind"),
        (b"name,kind\na,text\nb,image\n", "one of: name, kind"),
        (b"word\napple\ntext\nzebra\n", "one of: word"),
        (b"prompt,completion\na,b\n", "pass --chat"),
        (b"text,text\na,b", "two columns"),
    ],
)
def test_a_header_without_the_field(content, message, tok, tmp_path):
    with pytest.raises(GputokError, match=f"a.csv.*{message}"):
        tokenized(written(tmp_path / "a.csv", content), tok, skip_bad=True)


def test_texts_with_unquoted_commas_are_not_to_be_skipped(tok, tmp_path):
    with pytest.raises(GputokError, match=r"line 4: .*must be in quotes\.$"):
        tokenized(written(tmp_path / "a.csv", b"text\none\ntwo\nthree, four\n"), tok)


def test_a_doubled_quote_does_not_make_one_text_of_whole_rows(tok, tmp_path):
    path = written(tmp_path / "a.tsv", tsv(['"Stop', 'an empty "" string', 'now"'], "id\t{}"))
    with pytest.raises(GputokError, match=r"line 2: .*--no-quotes"):
        tokenized(path, tok)


def test_double_spacing_does_not_make_a_header_of_a_row(tok, tmp_path):
    data = table([("type", "body"), ("text", "a"), ("image", "b")], lineterminator="\r\r\n")
    with pytest.raises(GputokError, match="one of: type, body"):
        tokenized(written(tmp_path / "a.csv", data), tok)
