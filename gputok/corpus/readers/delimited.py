"""CSV and TSV with a header, through Python's `csv`.

Arrow's reader is faster, but it takes a quote that is never closed for one long field, in silence.
"""

import csv
import functools
from collections.abc import Iterator
from typing import Any, TextIO

from gputok.corpus import records
from gputok.corpus.kinds import TSV, InputFile, Part, open_text
from gputok.corpus.manifest import Options
from gputok.corpus.records import BadRecord, Job
from gputok.errors import FormatError

_DELIMITERS = ",;\t|"
_LONGEST_FIELD = (1 << 31) - 1  # The module's default is 128 KiB, and can only be set for everyone.

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.


def check(file: InputFile, options: Options) -> None:
    _delimiter(file, options)


def read(part: Part, options: Options) -> Iterator[Job]:
    def parse(cells: list[str]) -> Any:
        if len(cells) != len(header):
            raise BadRecord(f"it has {len(cells)} fields, but the header has {len(header)}")
        return records.document_in(dict(zip(header, cells)), options)

    def place(line: int) -> str:
        return f"{part.file.path}, line {line}"

    delimiter = _delimiter(part.file, options)
    with open_text(part.file, "") as (stream, bytes_read):
        rows = _rows(stream, delimiter, part.file, options)
        _, header = next(rows, (0, []))
        block, size = [], 0
        for line, cells in rows:
            if len(header) > 1 and _is_filler(cells, header):
                continue
            block.append((line, cells))
            size += sum(map(len, cells)) + 64 * len(cells)  # Each string's own memory counts too.
            if size >= records.BLOCK_BYTES:
                yield Job(functools.partial(records.collect, block, parse, place, options), bytes_read())
                block, size = [], 0
        yield Job(functools.partial(records.collect, block, parse, place, options), part.size)


def _is_filler(cells: list[str], header: list[str]) -> bool:
    """A blank line, or the header again, as in files that were joined with `cat`.

    With only one column, either could be a document.
    """
    is_header = cells[1:] == header[1:] and cells[0].removeprefix("\ufeff") == header[0]
    return is_header or (len(cells) == 1 and not cells[0].strip())


def _delimiter(file: InputFile, options: Options) -> str:
    """The one with which the header has the field. In many countries a spreadsheet saves CSV with `;`."""
    usual, headers = "\t" if file.kind == TSV else ",", []
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        with open_text(file, "") as (stream, _):
            _, header = next(_rows(stream, delimiter, file, options, strict=False), (0, []))
        if header.count(options.field) > 1:
            raise FormatError(f"{file.path}: the header has two columns named {options.field!r}.")
        if not header or options.field in header:
            return delimiter
        headers.append(header)
    names = max(headers, key=len)
    raise records.missing_field(
        f"{file.path}: the first row, which must be the header,", options.field, names
    )


def _rows(
    stream: TextIO, delimiter: str, file: InputFile, options: Options, strict: bool = True
) -> Iterator[Row]:
    """Empty rows are left out, but a lone `""` is an empty text."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    quoting: Any = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    reader, line = csv.reader(stream, delimiter=delimiter, quoting=quoting, strict=strict), 1
    try:
        for cells in reader:
            if any(cells) or cells == [""]:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise FormatError(
            f"{file.path}, line {line}: a quoted field is not closed properly ({error}). The next row "
            "cannot be found, so --skip-bad does not apply. If quotes are only text here, pass --no-quotes."
        ) from None
