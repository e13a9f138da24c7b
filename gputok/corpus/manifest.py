"""`manifest.json`: what a folder of shards was made from, and which shards are finished.

Version 2 added conversations and more kinds of input. Version 3 added the counts of labelled tokens
and for each input, and says which records each shard holds.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NotRequired, TypedDict, cast

from gputok.errors import FormatError, GputokError, StorageError, UnsupportedError
from gputok.files import atomic_writer
from gputok.formats.checks import field, naming, parse_json, read_file

MANIFEST, MANIFEST_FORMAT, MANIFEST_VERSION = "manifest.json", "gputok corpus", 3
SHARD_BYTES = 1 << 28
DEFAULT_FIELD = "text"

Record = Mapping[str, Any]  # A line of JSON or a row of a table. Its fields are the user's.
Transform = Callable[[dict[str, Any]], Record | None]


class Options(NamedTuple):
    """Everything but the tokenizer and the inputs that decides what the shards hold."""

    field: str | None = DEFAULT_FIELD  # None for conversations that are told by their fields.
    lines: bool = False
    skip_bad: bool = False
    shard_bytes: int = SHARD_BYTES
    add_special_tokens: bool = True
    split_special_tokens: bool = True
    chat: bool = False
    quotes: bool | None = None  # None for CSV that has them, and TSV whose content tells.
    max_length: int | None = None
    transform: Transform | None = None


class Counts(TypedDict):
    documents: int
    tokens: int
    labelled_tokens: int
    # The records that gave no document: bad ones, conversations beyond `max_length`, and those that
    # `transform` left out.
    skipped: int
    too_long: int
    filtered: int


class FileEntry(TypedDict):
    size: int
    sha256: str


class PartEntry(TypedDict):
    """The records of one input that went into a shard."""

    input: int
    records: int
    documents: int
    tokens: int


class ShardEntry(Counts):
    name: str
    parts: list[PartEntry]
    files: dict[str, FileEntry]


class InputEntry(TypedDict):
    path: str
    size: int
    modified_ns: int
    sample_sha256: str
    documents: NotRequired[int]
    tokens: NotRequired[int]


class Identity(TypedDict):
    """What a run must share with an earlier one to go on from it."""

    dtype: str
    tokenizer: dict[str, object]
    options: dict[str, Any]
    inputs: list[InputEntry]


class Manifest(Counts, Identity):
    """One of an earlier version lacks what later ones added."""

    format: str
    version: int
    complete: bool
    shards: list[ShardEntry]


def total_counts(counts: Sequence[Mapping[str, Any]]) -> Counts:
    return cast(Counts, {name: sum(each[name] for each in counts) for name in Counts.__annotations__})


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


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with naming(path):
        manifest = parse_json(read_file(path))
        if manifest.get("format") != MANIFEST_FORMAT:
            raise FormatError("This is not the manifest of a gputok corpus.")
        if (version := field(manifest, "version", int)) > MANIFEST_VERSION:
            raise UnsupportedError(f"It has format {version}, from a newer gputok. Upgrade.")
        counts = Counts.__annotations__ if version >= 3 else ("documents", "tokens", "skipped")
        shards, inputs = field(manifest, "shards", list), field(manifest, "inputs", list)
        field(manifest, "options", dict)
        for entry in inputs:
            field(entry, "path", str)
        for name in counts:
            total = sum(field(shard, name, int) for shard in shards)
            if field(manifest, name, int) != total and manifest.get("complete"):
                raise FormatError(f"Its count of {name} is not the sum of its shards'.")
        for shard in shards:
            field(shard, "name", str)
            for file in field(shard, "files", dict).values():
                field(file, "size", int)
                field(file, "sha256", str)
            for part in field(shard, "parts", list) if version >= 3 else ():
                if min(field(part, name, int) for name in PartEntry.__annotations__) < 0 or part[
                    "input"
                ] >= len(inputs):
                    raise FormatError(f"A part of {shard['name']} is out of range.")
    return cast(Manifest, manifest)


def write_manifest(folder: Path, identity: Identity, shards: list[ShardEntry], is_complete: bool) -> Manifest:
    """It holds no time and no trace of how the work was shared, so equal runs give equal bytes."""
    documents, tokens = Counter[int](), Counter[int]()
    for part in (part for shard in shards for part in shard["parts"]):
        documents[part["input"]] += part["documents"]
        tokens[part["input"]] += part["tokens"]
    inputs: list[InputEntry] = [
        {**entry, "documents": documents[k], "tokens": tokens[k]}
        for k, entry in enumerate(identity["inputs"])
    ]
    manifest: Manifest = {
        "format": MANIFEST_FORMAT,
        "version": MANIFEST_VERSION,
        "complete": is_complete,
        **total_counts(shards),
        **identity,
        "inputs": inputs,
        "shards": sorted(shards, key=lambda shard: shard["name"]),
    }
    with writing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=1).encode() + b"\n")
    return manifest
