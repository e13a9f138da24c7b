"""Finds what a caller asks to load by name, by path or as bytes."""

import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from gputok.errors import InvalidTypeError, NotFoundError
from gputok.formats import edits
from gputok.formats.checks import StrPath, as_path, read_file
from gputok.formats.hub import Folder, HubOptions, HubRepository
from gputok.formats.pretrained import read_folder
from gputok.formats.settings import Loaded
from gputok.formats.source import read, source_of
from gputok.spec import Source


def from_pretrained(name_or_folder: StrPath, hub: HubOptions, keywords: Mapping[str, bool | None]) -> Loaded:
    """`keywords` are those of `AutoTokenizer` that change ids, each None unless it was given."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise InvalidTypeError(f"Expected a name or a folder, not {type(name_or_folder).__name__}.")
    path, name = as_path(name_or_folder), os.fspath(name_or_folder)
    given = {key: bool(value) for key, value in keywords.items() if value is not None}
    if os.path.isfile(path):
        spec = from_file(path).spec
        return Loaded(edits.with_bos_and_eos(spec, given) if given.keys() & edits.BOS_AND_EOS else spec)
    if os.path.isdir(path):
        return read_folder(Folder(Path(path, hub["subfolder"] or "")), given)
    if isinstance(name_or_folder, str) and name.count("/") < 2 and name[:1] not in "/.~":
        return read_folder(HubRepository(name, hub), given)
    raise NotFoundError(f"{name}: no such folder.")


def from_file(path: StrPath) -> Loaded:
    return Loaded(read(source_of(read_file(path), str(path))))


def from_bytes(data: bytes) -> Loaded:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidTypeError(f"Expected bytes, not {type(data).__name__}.")
    return Loaded(read(source_of(bytes(data), "The tokenizer's bytes")))


def default() -> Loaded:
    data = resources.files("gputok").joinpath("data/default.model").read_bytes()
    return Loaded(read(Source("sentencepiece", data, "The default model", before=[1], after=[2])))
