"""CSV and TSV with a header, through Python's `csv`.

Arrow's reader is faster, but it takes a quote that is never closed for one long field, in silence.
"""

import contextlib
import csv
import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from gputok.corpus import records
from gputok.corpus.conversations import OTHER_FIELDS
from gputok.corpus.fields import BadRecord, Miswritten
from gputok.corpus.kinds import TSV, FileLayout, InputFile, Part, open_text
from gputok.corpus.manifest import Options
from gputok.corpus.records import Numbering, RecordJob
from gputok.errors import FormatError
from gputok.inputs.batching import batched

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(
    r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE
)  # A first line that names the delimiter.
_LINES_SEARCHED = 20  # For the header.
_QUOTED_LINES_SEARCHED = 1000  # After the first sign of whether a TSV file has quoting, for a contrary one.
_LONGEST_FIELD = (1 << 31) - 1  # The module's default is 128 KiB, and can only be set for everyone.
_BOM = "\ufeff"
_OPENING = r'"(?:[^"]++|"")*+'  # Of a quoted field: all but its last quote.
_FIELD = rf'(?:{_OPENING}"|[^"\t\r\n]*+)'
_QUOTED_ROW = re.compile(rf"(?:{_FIELD}\t)*+{_FIELD}[\r\n]*")
_OPEN_ROW = re.compile(rf"(?:{_FIELD}\t)*+{_OPENING}")


def checked(file: InputFile, options: Options) -> InputFile:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    layout = _find_header(file, options)
    if options.quotes is None and layout.delimiter == "\t":
        return file._replace(layout=layout._replace(quotes=_has_quoting(file, layout)))
    return file._replace(layout=layout)


def read(part: Part, options: Options) -> Iterator[RecordJob]:
    def size(row: tuple[int, tuple[Sequence[str], list[str]]]) -> int:
        _, (_, cells) = row
        return sum(map(len, cells)) + 64 * len(cells)  # Each string's own memory counts too.

    place = Numbering(part.file.path, "line")
    with open_text(part.file, "") as (stream, bytes_read):
        for block in batched(_rows(stream, part.file), records.block_bytes(options), size):
            yield RecordJob(functools.partial(records.collect, block, _record, place), bytes_read())


def _record(row: tuple[Sequence[str], list[str]]) -> dict[str, str]:
    names, cells = row
    if len(cells) != len(names):
        problem = f"it has {len(cells)} fields, but the header has {len(names)}"
        if len(cells) > len(names):
            raise Miswritten(f"{problem}. A text that holds the separator must be in quotes")
        raise BadRecord(problem)
    return dict(zip(names, cells))


def _rows(stream: Iterable[str], file: InputFile) -> Iterator[tuple[int, tuple[Sequence[str], list[str]]]]:
    """The line that each starts on, the names of its cells, and its cells.

    Empty rows are left out, but a lone `""` is an empty text. So are the title and the header, where
    files that were joined have them again. With one column those could be documents, unless a BOM leads.
    """
    layout = file.layout
    assert layout
    names, is_wide = layout.names, len(layout.names) > 1
    by_key = {_key(name): name for name in names}
    words = {*by_key, *(row[0] for row in layout.titles)} - {""}
    longest, line = 2 * max(map(len, words), default=0) + 64, layout.lines + 1

    joined_at = 0  # The latest line that opened with a BOM.

    def lines() -> Iterator[str]:
        nonlocal joined_at
        for number, text in enumerate(islice(stream, layout.lines, None), line):
            if number == line and is_wide and text[0] == _BOM:
                joined_at, text = number, text[1:]
            yield text

    reader = _reader(lines(), layout.delimiter, layout.quotes, layout.is_spaced, strict=True)
    is_after_title = False
    try:
        for cells in reader:
            start, line = line, layout.lines + reader.line_num + 1
            if not any(cells) and (is_wide or cells != [""]):
                continue
            first = cells[0] or next(filter(None, cells), "")
            if (
                len(first) < longest
                and _key(first) in words
                and (is_wide or is_after_title or first[0] == _BOM)
            ):
                keys = list(map(_key, cells))
                if sorted(keys) == sorted(map(_key, layout.names)):
                    names, is_after_title = tuple(by_key[key] for key in keys), False
                    continue
                if is_after_title := tuple(filter(None, keys)) in layout.titles:
                    continue
            if start == joined_at and by_key.keys() & map(_key, cells):  # A header with other columns.
                names = tuple(by_key.get(_key(cell), cell) for cell in cells)
            elif not is_wide or len(cells) > 1 or cells[0].strip():
                yield start, (names, [cell.rstrip(" ") for cell in cells] if layout.is_aligned else cells)
    except csv.Error as error:
        cause = (
            "The file may be cut short" if "end of data" in str(error) else "A quote in it must be doubled"
        )
        raise FormatError(
            f"{file.path}, line {line}: a quoted field is not closed properly. {cause}. The next row cannot "
            "be found, so --skip-bad does not apply. If no field at all is quoted, pass --no-quotes."
        ) from None


def _reader(lines: Iterable[str], delimiter: str, quotes: bool, is_spaced: bool, strict: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=strict)


def _key(name: str) -> str:
    """Names in a header are the same whatever their case, and whatever spaces or quotes they stand in."""
    return name.strip(f'{_BOM}" \t\xa0').casefold()


def _find_header(file: InputFile, options: Options) -> FileLayout:
    """The first row that has the field with some delimiter, if all that is above it looks like a title."""
    with open_text(file, "") as (stream, _):
        lines = list(islice(stream, _LINES_SEARCHED))
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    delimiters = hint[1] if hint else dict.fromkeys(("\t" if file.kind == TSV else ",") + _DELIMITERS)
    candidates = [row for each in delimiters for row in _candidates(lines, each, bool(hint), options)]
    if not candidates:
        return FileLayout(",", True, False, False, len(lines), (), frozenset())
    candidates.sort(key=lambda layout: layout.lines)
    for layout in candidates:
        if (names := _with_wanted_names(layout.names, file, options)) is not None:
            if len(names) == 1 and len(layout.titles) > bool(hint):
                warnings.warn(
                    f"{file.path}: took line {layout.lines} for the header, under a title.", stacklevel=1
                )
            return layout._replace(names=names)
    widest = max(candidates[: len(delimiters)], key=lambda layout: len(layout.names))
    if len(widest.names) == 1:  # It may be a title.
        widest = next(
            (
                layout
                for layout in candidates
                if layout.lines <= widest.lines + 2 and len(layout.names) > 1 and not options.transform
            ),
            widest,
        )
    if options.transform:
        return widest
    raise records.missing_field(
        f"{file.path}: line {widest.lines}, if it is the header,", widest.names, options
    )


def _candidates(lines: list[str], delimiter: str, has_hint: bool, options: Options) -> Iterator[FileLayout]:
    """The rows that could be the header. A row of data must not pass, though a cell of it may say "text"."""
    quotes, above, is_after_gap = options.quotes is not False, list[list[str]](), False
    reader, start = _reader(lines[has_hint:], delimiter, quotes, True, strict=False), int(has_hint)
    hints = {tuple(filter(None, map(_key, lines[0].rstrip("\r\n").split(delimiter))))} if has_hint else set()
    # Python's csv module ends rows so on Windows, in a file that was opened without newline="".
    is_double_spaced = "\r\r\n" in "".join(lines)
    with contextlib.suppress(csv.Error):
        for cells in reader:
            raw, start = "".join(lines[start : (stop := has_hint + reader.line_num)]), stop
            if not any(map(str.strip, cells)):
                is_after_gap = True
                continue
            are_titles = all(len(row) < len(cells) or sum(map(bool, row)) == 1 for row in above)
            is_set_off = (is_after_gap and not is_double_spaced) or all(
                row[0].startswith("#") for row in above
            )
            fits_below = is_set_off or (are_titles and (len(cells) > 1 or len(above) == 1))
            if not above or (fits_below and not any(map(str.isdigit, cells))):
                titles = frozenset({tuple(filter(None, map(_key, row))) for row in above} - {()} | hints)
                bare = re.sub(f'{_OPENING}"', '""', raw) if quotes else raw
                spacing = f"{delimiter} " in bare, f" {delimiter}" in bare
                yield FileLayout(delimiter, quotes, *spacing, stop, tuple(map(str.strip, cells)), titles)
            above.append(cells)
            is_after_gap = False


def _with_wanted_names(names: Sequence[str], file: InputFile, options: Options) -> tuple[str, ...] | None:
    """The header with the wanted fields spelt as they are wanted, or None if it lacks them."""
    formats, renamed = records.wanted_fields(options), list(names)
    for name in {name for fields in formats for name in fields} | set(OTHER_FIELDS * options.chat):
        places = [k for k, other in enumerate(names) if other == name]
        places = places or [k for k, other in enumerate(names) if _key(other) == _key(name)]
        if len(places) > 1:
            raise FormatError(f"{file.path}: the header has two columns named {name!r}.")
        if places:
            renamed[places[0]] = name
    if not any(set(fields) <= set(renamed) for fields in formats):
        return None
    return tuple(names if options.transform else renamed)


def _has_quoting(file: InputFile, layout: FileLayout) -> bool:
    """Whether quotes enclose fields in a TSV file. pandas writes them so, and many scripts do not.

    A quote that no writer would leave so shows that they are text. A doubled one in a quoted field, or a
    tab or a line's end that needed them, shows that they are not.
    """
    signs: dict[bool | None, int] = {}  # The first line with each answer, and with None for either.
    tabs, searched = len(layout.names) - 1, 0
    with open_text(file, "") as (stream, _):
        lines = enumerate(stream, 1)
        for number, line in lines:
            if '"' not in line or number < layout.lines:
                continue
            row = [
                line.removeprefix(_BOM).replace("\t ", "\t") if layout.is_spaced else line.removeprefix(_BOM)
            ]
            if _OPEN_ROW.fullmatch(row[0]):
                quotes = line.count('"')
                while quotes % 2 and (more := next(lines, (0, ""))[1]):
                    row.append(more)
                    quotes += more.count('"')
            whole_rows = sum(text.count("\t") == tabs for text in row if text.strip())
            if not _QUOTED_ROW.fullmatch(text := "".join(row)):
                is_cut_short = whole_rows < sum(bool(part.strip()) for part in row) and _OPEN_ROW.fullmatch(
                    text
                )
                signs.setdefault(bool(is_cut_short), number)
            elif tabs and whole_rows == len(row) > 1:  # Without its quotes, each line would be a row.
                signs.setdefault(None, number)
            else:
                needs_quotes = tabs and whole_rows <= 1 and (len(row) > 1 or not whole_rows)
                signs.setdefault(
                    True if needs_quotes or '""' in text or number == layout.lines else None, number
                )
            if (searched := searched + (signs.keys() != {None})) > _QUOTED_LINES_SEARCHED:
                break
    if (True in signs) == (False in signs) and signs:
        raise FormatError(
            f"{file.path}, line {signs.get(None) or signs[True]}: a text opens with a quote, and the file "
            "does not show what that means. If quotes enclose fields, as pandas and spreadsheets write them, "
            "pass --quotes. If they are part of the text, pass --no-quotes."
        )
    return False not in signs
