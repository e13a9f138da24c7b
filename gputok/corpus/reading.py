"""Reads any kind of file as blocks of documents, a few megabytes at a time."""

import contextlib
import re
from collections.abc import Iterator
from types import ModuleType

from gputok.corpus.kinds import (
    ARROW,
    CSV,
    DATASET,
    JSON,
    JSON_LINES,
    PARQUET,
    TEXT,
    TSV,
    InputFile,
    Part,
    open_bytes,
)
from gputok.corpus.manifest import Options
from gputok.corpus.readers import delimited, json_values, lines
from gputok.corpus.records import RecordJob, wrong_kind
from gputok.errors import FormatError, GputokError, InvalidValueError, check_installed

_HEAD_BYTES = 1 << 16
_COLUMNAR = PARQUET, ARROW, DATASET
_NOT_UTF_8 = "Save it as UTF-8"
_SIGNATURES = {
    rb"\x1f\x8b": "it is compressed with gzip. Add .gz to its name, or unpack it",
    rb"\x28\xb5\x2f\xfd": "it is compressed with zstd. Add .zst to its name, or unpack it",
    rb"\xfd7zXZ\0": "it is compressed with xz. Add .xz to its name, or unpack it",
    rb"BZh\d1AY&SY": "it is compressed with bzip2. Add .bz2 to its name, or unpack it",
    rb"\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a|.{257}ustar *\0": "it is an archive. Unpack it",
    rb"PK\x03\x04": "it is a zip archive or an Office file. Unpack it, or export it as text",
    rb"PAR1\x15": "it is a Parquet file. End its name in .parquet",
    rb"ARROW1\0|\xff{4}..\0\0": "it is an Arrow file. End its name in .arrow",
    rb"%PDF-\d": "it is a PDF file. Extract its text",
    rb"version https://git-lfs\S+\s+oid ": "it is a Git LFS pointer, not the file. Run `git lfs pull`",
    rb"\xff\xfe\0\0|\0\0\xfe\xff|(..\0\0){4}|(\0\0..){4}": f"it is UTF-32, or binary. {_NOT_UTF_8}",
    rb"\xff\xfe|\xfe\xff": f"it is UTF-16. {_NOT_UTF_8}",
}


def checked(file: InputFile, options: Options) -> InputFile:
    """The file with its true kind, if the start of it shows that it can be read with these options."""
    if options.chat and file.kind == TEXT and not options.transform:
        raise InvalidValueError(f"{file.path} is plain text, so it has no conversations for --chat.")
    with _naming_damage(file):
        if file.kind not in _COLUMNAR:
            with open_bytes(file) as (stream, _):
                head = stream.read(_HEAD_BYTES)
            _check_is_text(file, head)
            if file.kind == JSON_LINES and json_values.spans_lines(head):
                file = file._replace(kind=JSON)
        return _reader(file).checked(file, options)


def read_part(part: Part, options: Options) -> Iterator[RecordJob]:
    """Reading is sequential, but the jobs can be parsed side by side."""
    with _naming_damage(part.file):
        yield from _reader(part.file).read(part, options)


def _check_is_text(file: InputFile, head: bytes) -> None:
    """`head` is the start of the file, unpacked."""
    for signature, problem in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise wrong_kind(file.path, problem)
    # ASCII in UTF-16 is valid UTF-8 as it stands, so decoding would not fail.
    fewer, more = sorted((head[::2].count(0), head[1::2].count(0)))
    if more >= max(4, len(head) // 50, 20 * fewer):
        raise wrong_kind(file.path, f"it has a NUL in every other byte, as UTF-16 does. {_NOT_UTF_8}")


def _reader(file: InputFile) -> ModuleType:
    if file.kind in _COLUMNAR:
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
    except Exception as error:
        # Arrow's errors are built-in ones, but each library that unpacks has a class of its own.
        is_damage = isinstance(error, OSError | ValueError | NotImplementedError | EOFError)
        if not is_damage and not (file.codec and type(error).__module__ != "builtins"):
            raise
        raise FormatError(
            f"{file.path} is corrupt, truncated, or not {file.codec or file.kind} as its name says: {error}"
        ) from None
