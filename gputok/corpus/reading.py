"""Reads any kind of file as blocks of documents, a few megabytes at a time."""

import contextlib
import lzma
import zlib
from collections.abc import Iterator
from types import ModuleType

from gputok.corpus.kinds import ARROW, CSV, JSON, JSON_LINES, PARQUET, TEXT, TSV, InputFile, Part, open_bytes
from gputok.corpus.manifest import Options
from gputok.corpus.readers import delimited, json_values, lines
from gputok.corpus.records import Job
from gputok.corpus.signatures import check_is_text
from gputok.errors import FormatError, GputokError, InvalidValueError, check_installed

_HEAD_BYTES = 1 << 16


def checked(file: InputFile, options: Options) -> InputFile:
    """The file with its true kind, if the start of it shows that it can be read with these options."""
    if options.chat and file.kind == TEXT:
        raise InvalidValueError(f"{file.path} is plain text, so it has no conversations for --chat.")
    with _naming_damage(file):
        if file.kind not in (PARQUET, ARROW):
            with open_bytes(file) as (stream, _):
                head = stream.read(_HEAD_BYTES)
            check_is_text(file, head, has_records=file.kind != TEXT or options.lines)
            if file.kind == JSON_LINES and json_values.spans_lines(head):
                file = file._replace(kind=JSON)
        _reader(file).check(file, options)
    return file


def read_part(part: Part, options: Options) -> Iterator[Job]:
    """Reading is sequential, but the jobs can be parsed side by side."""
    with _naming_damage(part.file):
        yield from _reader(part.file).read(part, options)


def _reader(file: InputFile) -> ModuleType:
    if file.kind in (PARQUET, ARROW):
        check_installed("pyarrow", "corpus")
        from gputok.corpus.readers import columnar

        return columnar
    return {JSON: json_values, CSV: delimited, TSV: delimited}.get(file.kind, lines)


@contextlib.contextmanager
def _naming_damage(file: InputFile) -> Iterator[None]:
    try:
        yield
    except GputokError:
        raise
    # Arrow's errors are an OSError, a ValueError or a NotImplementedError.
    except (OSError, ValueError, NotImplementedError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise FormatError(
            f"{file.path} is corrupt, truncated, or not {file.codec or file.kind} as its name says: {error}"
        ) from None
