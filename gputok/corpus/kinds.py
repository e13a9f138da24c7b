"""The kinds of input file, and how the bytes of one are opened."""

import bz2
import contextlib
import gzip
import hashlib
import importlib.util
import io
import lzma
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from gputok.corpus.manifest import InputEntry
from gputok.errors import InvalidTypeError, check_installed
from gputok.formats.checks import StrPath

JSON_LINES, JSON, TEXT, CSV, TSV = "JSON Lines", "JSON", "text", "CSV", "TSV"
PARQUET, ARROW, DATASET = "Parquet", "Arrow", "a Dataset"
KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON_LINES),  # Or JSON, which the content tells.
    **dict.fromkeys((".txt", ".text", ".md"), TEXT),
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".arrow", ".feather"), ARROW),
    ".csv": CSV,
    ".tsv": TSV,
}
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
_SAMPLE_BYTES = 1 << 16
_PACKED_BYTES = 1 << 16  # Unpacked at once.


class Dataset(Protocol):
    """A `datasets.Dataset`."""

    def with_format(self, type: str) -> "Dataset": ...

    def __len__(self) -> int: ...

    def __hash__(self) -> int: ...

    def __getitem__(self, rows: slice) -> Any: ...


class FileLayout(NamedTuple):
    """How a CSV or TSV file is written."""

    delimiter: str
    quotes: bool
    is_spaced: bool  # Spaces follow each delimiter.
    is_aligned: bool  # Spaces precede it.
    lines: int  # Up to the end of the header.
    names: tuple[str, ...]
    titles: frozenset[tuple[str, ...]]  # The rows above the header.


class InputFile(NamedTuple):
    path: str
    size: int
    modified_ns: int
    sample_sha256: str  # Of its first and last 64 KiB.
    kind: str
    number: int = 0  # Among the inputs.
    layout: FileLayout | None = None
    dataset: Dataset | None = None  # In place of a file. Its slices are Arrow tables.

    @property
    def codec(self) -> str | None:
        return CODECS.get(os.path.splitext(self.path)[1].lower())

    @property
    def fits_version_1(self) -> bool:
        """Whether a manifest of version 1 can have it as an input."""
        return self.kind in (JSON_LINES, TEXT, PARQUET) and self.codec in (None, "gzip", "zstd")

    def identity(self) -> InputEntry:
        """What the manifest knows it by."""
        return {
            "path": self.path,
            "size": self.size,
            "modified_ns": self.modified_ns,
            "sample_sha256": self.sample_sha256,
        }


class Part(NamedTuple):
    """Of a file: the lines that start in a range of bytes, or a range of row groups or of rows."""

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


def describe_dataset(given: Any) -> InputFile:
    """It is known by the fingerprint that `datasets` keeps of its rows."""
    if not (hasattr(given, "_fingerprint") and hasattr(given, "with_format") and hasattr(given, "data")):
        raise InvalidTypeError(
            f"A source must be a file, a folder, a glob or a datasets.Dataset, not {type(given).__name__}."
        )
    if given.format["type"] == "custom":
        raise InvalidTypeError("This Dataset has a transform, which is not applied. Pass it as transform=.")
    size = given.data.nbytes * len(given) // max(given.data.num_rows, 1)
    digest = hashlib.sha256(given._fingerprint.encode()).hexdigest()
    return InputFile(f"Dataset {digest[:16]}", size, 0, digest, DATASET, dataset=given.with_format("arrow"))


def has_changed(file: InputFile) -> bool:
    return file.dataset is None and describe(file.path).identity() != file.identity()


def has_arrow() -> bool:
    return importlib.util.find_spec("pyarrow") is not None


@contextlib.contextmanager
def open_bytes(file: InputFile) -> Iterator[tuple[io.BufferedReader, Callable[[], int]]]:
    """The file's bytes, unpacked; and a function that tells how many on disk have been read."""
    if file.codec and not file.size:
        raise EOFError("It is empty.")
    if file.codec == "bz2" and has_arrow():  # Python's reader takes the GIL back every few KiB.
        import pyarrow

        with pyarrow.OSFile(file.path) as raw:
            yield io.BufferedReader(pyarrow.CompressedInputStream(raw, file.codec)), raw.tell
    elif file.codec:
        with open(file.path, "rb") as raw, _unpacking(raw, file.codec) as stream:
            yield stream, raw.tell
    else:
        with open(file.path, "rb") as raw:
            yield raw, raw.tell


def _unpacking(raw: IO[bytes], codec: str) -> Any:
    """Arrow's readers refuse the zeros that pad a gzip file, and the windows of `zstd --long=31`."""
    if codec == "zstd":
        package = "compression" if sys.version_info >= (3, 14) else "backports"
        for name in (package, f"{package}.zstd"):
            check_installed(name, "corpus")
        zstd = importlib.import_module(f"{package}.zstd")
        return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    if codec == "gzip":
        return (importlib.import_module("isal.igzip") if importlib.util.find_spec("isal") else gzip).open(raw)
    return io.BufferedReader(
        _JoinedStreams(raw, lzma.LZMADecompressor if codec == "xz" else bz2.BZ2Decompressor)
    )


class _JoinedStreams(io.RawIOBase):
    """Unpacks streams of xz or bzip2 that follow one another, with any zeros between or after them.

    Python's own readers take such zeros, or a damaged stream, for the end of the file.
    """

    def __init__(self, raw: IO[bytes], kind: type[lzma.LZMADecompressor | bz2.BZ2Decompressor]) -> None:
        self._raw, self._kind, self._stream = raw, kind, kind()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data.lstrip(b"\0")
                while not packed and (more := self._raw.read(_PACKED_BYTES)):
                    packed = more.lstrip(b"\0")
                if not packed:
                    return 0
                self._stream = self._kind()
            elif self._stream.needs_input and not (packed := self._raw.read(_PACKED_BYTES)):
                raise EOFError("It ends in the middle of a stream.")
            if data := self._stream.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


@contextlib.contextmanager
def open_text(file: InputFile, newline: str | None) -> Iterator[tuple[io.TextIOWrapper, Callable[[], int]]]:
    """Bytes that are not UTF-8 become lone surrogates, so that only their own record is bad."""
    with open_bytes(file) as (stream, bytes_read):
        yield (text := io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline)), bytes_read
        text.detach()  # `open_bytes` closes the stream.
