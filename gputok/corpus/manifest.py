"""`manifest.json`: what a folder of shards was made from, and which shards are finished.

Version 2 adds conversations, whose shards have a `.mask`, and more kinds of input. A corpus that
needs neither is still written as version 1.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypedDict

from gputok.errors import FormatError, GputokError, StorageError, UnsupportedError
from gputok.files import atomic_writer
from gputok.formats.checks import field, naming, parse_json, read_file

MANIFEST, MANIFEST_VERSION = "manifest.json", 2
COUNTS = "documents", "tokens", "skipped"
SHARD_BYTES = 1 << 28


class FileEntry(TypedDict):
    size: int
    sha256: str


class Options(NamedTuple):
    """Everything but the tokenizer and the inputs that decides what the shards hold."""

    field: str = "text"
    lines: bool = False
    skip_bad: bool = False
    shard_bytes: int = SHARD_BYTES
    add_special_tokens: bool = True
    split_special_tokens: bool | None = None
    chat: bool = False  # From version 2 on.
    quotes: bool = True  # From version 2 on.

    def as_stored(self, version: int) -> dict[str, Any]:
        absent = ("chat", "quotes") if version == 1 else ()
        return {name: value for name, value in self._asdict().items() if name not in absent}


def shard_name(number: int) -> str:
    return f"shard-{number:07d}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """`atomic_writer`, with an error that tells how to go on."""
    try:
        with atomic_writer(path) as file:
            yield file
    except OSError as error:
        if isinstance(error, GputokError):
            raise
        raise StorageError(
            f"{path} could not be written: {error.strerror}. What was finished is still good: "
            "put that right and run the same command again."
        ) from error


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    with naming(path):
        manifest = parse_json(read_file(path))
        if manifest.get("format") != "gputok corpus":
            raise FormatError("This is not the manifest of a gputok corpus.")
        if (version := field(manifest, "version", int)) > MANIFEST_VERSION:
            raise UnsupportedError(f"It has format {version}, from a newer gputok. Upgrade.")
        for shard in field(manifest, "shards", list):
            for name, kind in {"name": str, "files": dict, **dict.fromkeys(COUNTS, int)}.items():
                field(shard, name, kind)
            for file in shard["files"].values():
                field(file, "size", int)
                field(file, "sha256", str)
    return manifest


def write_manifest(
    folder: Path, version: int, identity: dict[str, Any], shards: list[dict[str, Any]], planned: int
) -> dict[str, Any]:
    """It holds no time and no trace of how the work was shared, so equal runs give equal bytes."""
    manifest = {
        "format": "gputok corpus",
        "version": version,
        "complete": len(shards) == planned,
        **{name: sum(shard[name] for shard in shards) for name in COUNTS},
        **identity,
        "shards": sorted(shards, key=lambda shard: shard["name"]),
    }
    with writing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=1).encode() + b"\n")
    return manifest
