"""Finds a corpus's files, and divides them into shards. The division depends on nothing else."""

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gputok.corpus.manifest import MANIFEST
from gputok.errors import FormatError, InvalidValueError, NotFoundError
from gputok.formats.checks import StrPath

_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_SAMPLE_BYTES = 1 << 16


class InputFile(NamedTuple):
    path: str
    size: int
    modified_ns: int
    sample_sha256: str  # Of its first and last 64 KiB.

    @property
    def codec(self) -> str | None:
        return _CODECS.get(Path(self.path).suffix.lower())

    @property
    def kind(self) -> str | None:
        return _kind(Path(self.path))


class Part(NamedTuple):
    """Of a file: the lines that start in a range of bytes, or a range of Parquet row groups."""

    file: InputFile
    start: int
    stop: int | None  # None for all the rest.
    size: int  # In bytes on disk.


def _kind(path: Path) -> str | None:
    plain = path.with_suffix("") if path.suffix.lower() in _CODECS else path
    kind = _KINDS.get(plain.suffix.lower())
    return None if kind == "parquet" and plain != path else kind


def describe(path: StrPath) -> InputFile:
    with open(path, "rb") as file:
        status, sample = os.fstat(file.fileno()), file.read(_SAMPLE_BYTES)
        file.seek(max(status.st_size - _SAMPLE_BYTES, 0))
        digest = hashlib.sha256(sample + file.read(_SAMPLE_BYTES)).hexdigest()
    return InputFile(os.fspath(path), status.st_size, status.st_mtime_ns, digest)


def find_files(inputs: Iterable[StrPath], out: Path | None) -> tuple[list[InputFile], list[Path]]:
    """The files in the order given, with folders and globs sorted; and those of unknown kinds."""
    found: dict[Path, None] = {}
    for given in inputs:
        path = Path(given).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise NotFoundError(f"{given}: no such file or folder, and it matches none.")
        if path.is_file() and not _kind(path):
            raise InvalidValueError(
                f"{given}: the name must end in one of {', '.join(_KINDS)}; and, Parquet aside, may add "
                ".gz or .zst."
            )
        found |= dict.fromkeys(file.absolute() for match in matches for file in _walk(match, out))
    files = [describe(path) for path in found if _kind(path)]
    if not files:
        raise NotFoundError(f"The inputs hold no file whose name ends in {', '.join(_KINDS)}.")
    return files, [path for path in found if not _kind(path)]


def _walk(path: Path, out: Path | None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, but not in circles. Hidden files and our own manifest are no input."""
    if not path.is_dir():
        if not out or path.resolve() != out.resolve() / MANIFEST:
            yield path
    elif path.resolve() not in above:
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, out, (*above, path.resolve()))


def plan_shards(files: Iterable[InputFile], shard_bytes: int, lines: bool) -> list[list[Part]]:
    """Small files share a shard. Large ones are divided, unless they can only be read whole."""
    shards: list[list[Part]] = []
    size = shard_bytes
    for part in (part for file in files for part in _parts(file, shard_bytes, lines)):
        if size + part.size > shard_bytes or not shards:
            shards.append([])
            size = 0
        shards[-1].append(part)
        size += part.size
    return shards


def _parts(file: InputFile, shard_bytes: int, lines: bool) -> Iterator[Part]:
    if file.kind == "parquet":
        layout = open_parquet(file).metadata
        for number in range(layout.num_row_groups):
            share = layout.row_group(number).num_rows / max(layout.num_rows, 1)
            yield Part(file, number, number + 1, int(file.size * share))
    elif file.codec or (file.kind == "text" and not lines):
        yield Part(file, 0, None, file.size)
    else:
        for start in range(0, file.size, shard_bytes):
            yield Part(file, start, start + shard_bytes, min(shard_bytes, file.size - start))


def open_parquet(file: InputFile) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise FormatError(f"{file.path} is not a whole Parquet file: {error}") from None
