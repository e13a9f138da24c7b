"""The kinds of input file, and how the bytes of one are opened."""

import bz2
import contextlib
import gzip
import hashlib
import importlib.util
import io
import lzma
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gputok.errors import check_installed
from gputok.formats.checks import StrPath

JSON_LINES, JSON, TEXT, CSV, TSV = "JSON Lines", "JSON", "text", "CSV", "TSV"
PARQUET, ARROW = "Parquet", "Arrow"
KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON_LINES),  # Or JSON, which the content tells.
    **dict.fromkeys((".txt", ".text", ".md"), TEXT),
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".arrow", ".feather"), ARROW),
    ".csv": CSV,
    ".tsv": TSV,
}
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "xz": lzma.open, "bz2": bz2.open}
_SAMPLE_BYTES = 1 << 16


class InputFile(NamedTuple):
    path: str
    size: int
    modified_ns: int
    sample_sha256: str  # Of its first and last 64 KiB.
    kind: str

    @property
    def codec(self) -> str | None:
        return CODECS.get(Path(self.path).suffix.lower())

    @property
    def fits_version_1(self) -> bool:
        """Whether a manifest of version 1 can have it as an input."""
        return self.kind in (JSON_LINES, TEXT, PARQUET) and self.codec in (None, "gzip", "zstd")

    def identity(self) -> dict[str, Any]:
        """What the manifest knows it by."""
        return {name: value for name, value in self._asdict().items() if name != "kind"}


class Part(NamedTuple):
    """Of a file: the lines that start in a range of bytes, or a range of Parquet row groups."""

    file: InputFile
    start: int = 0
    stop: int | None = None  # None for all the rest.
    size: int = 0  # In bytes on disk.


def kind_by_name(path: Path) -> str | None:
    plain = path.with_suffix("") if path.suffix.lower() in CODECS else path
    kind = KINDS.get(plain.suffix.lower())
    return None if kind in (PARQUET, ARROW) and plain != path else kind


def describe(path: StrPath) -> InputFile:
    """A file whose name tells no kind is taken for text."""
    with open(path, "rb") as file:
        status, sample = os.fstat(file.fileno()), file.read(_SAMPLE_BYTES)
        file.seek(max(status.st_size - _SAMPLE_BYTES, 0))
        digest = hashlib.sha256(sample + file.read(_SAMPLE_BYTES)).hexdigest()
    kind = kind_by_name(Path(path)) or TEXT
    return InputFile(os.fspath(path), status.st_size, status.st_mtime_ns, digest, kind)


def has_arrow() -> bool:
    return importlib.util.find_spec("pyarrow") is not None


@contextlib.contextmanager
def open_bytes(file: InputFile) -> Iterator[tuple[io.BufferedReader, Callable[[], int]]]:
    """The file's bytes, unpacked; and a function that tells how many on disk have been read."""
    # Arrow unpacks a whole block without the GIL, which Python's readers take back every few KiB.
    if file.codec == "zstd" or (file.codec in ("gzip", "bz2") and has_arrow()):
        check_installed("pyarrow", "corpus")
        import pyarrow

        with pyarrow.OSFile(file.path) as raw:
            yield io.BufferedReader(pyarrow.CompressedInputStream(raw, file.codec)), raw.tell
    elif file.codec:
        with open(file.path, "rb") as raw, _OPENERS[file.codec](raw) as stream:
            yield stream, raw.tell
            # Where archives were joined, Python takes a damaged one for the end of the file.
            if not stream.peek(1) and raw.read(1):
                raise EOFError("What follows the last intact stream cannot be unpacked.")
    else:
        with open(file.path, "rb") as raw:
            yield raw, raw.tell


@contextlib.contextmanager
def open_text(file: InputFile, newline: str | None) -> Iterator[tuple[io.TextIOWrapper, Callable[[], int]]]:
    """Bytes that are not UTF-8 become lone surrogates, so that only their own record is bad."""
    with open_bytes(file) as (stream, bytes_read):
        yield (text := io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline)), bytes_read
        text.detach()  # `open_bytes` has yet to check the stream, and closes it.
