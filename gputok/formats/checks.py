"""Reads files and JSON strictly, and says what is wrong with those that cannot be read."""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from gputok.errors import FormatError, InvalidTypeError, NotFoundError, StorageError, UnsupportedError
from gputok.limits import MAX_TOKEN_BYTES, MAX_TOKEN_ID

BOM = b"\xef\xbb\xbf"
REQUIRED: Any = object()
StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def naming(name: object) -> Iterator[None]:
    """Puts a file's name before what is wrong with it."""
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected a path, not {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # Unlike `Path.expanduser`, it needs no home folder.


def read_file(path: StrPath) -> bytes:
    try:
        return as_path(path).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise NotFoundError(f"{path} is a folder. Load it with from_pretrained.") from None
    except OSError as error:
        raise StorageError(f"{path}: {error.strerror}.") from error


def reject_stand_ins(data: bytes) -> None:
    """Raises for what people get instead of the file that they asked for."""
    head = data[:200].removeprefix(BOM).lstrip().lower()
    if not data.removeprefix(BOM).strip():
        raise FormatError("The file is empty.")
    if head.startswith(b"version https://git-lfs"):
        raise FormatError("This is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if head.startswith((b"<!doctype html", b"<html", b"<?xml")):
        raise FormatError("This is an HTML page, probably an error page. Download the raw file.")
    if head.startswith((b"\x1f\x8b", b"pk\x03\x04")):
        raise FormatError("The file is compressed. Unpack it first.")


def decode_text(data: bytes) -> str:
    reject_stand_ins(data)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(f"The file is not UTF-8, at byte {error.start}.") from None


def parse_json(data: bytes, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    text = decode_text(data)
    try:
        value = json.loads(text, parse_float=parse_float)
    except json.JSONDecodeError as error:
        truncated = error.pos >= len(text.rstrip()) - 6 or error.msg.startswith("Unterminated")
        problem = "The JSON is truncated" if truncated else f"The JSON is invalid ({error.msg})"
        raise FormatError(f"{problem}, at line {error.lineno}, column {error.colno}.") from None
    except (RecursionError, ValueError, OverflowError):
        raise FormatError("The JSON is nested too deeply, or has an enormous number.") from None
    if not isinstance(value, dict):
        raise FormatError("The JSON is not an object.")
    return value


def field(node: Any, name: str, kind: Any, default: Any = REQUIRED) -> Any:
    """A field of a JSON object, of the right type. Null counts as absent."""
    if not isinstance(node, dict):
        raise FormatError(f"Expected an object with {name!r}, but found {node!r:.60}.")
    value = node.get(name)
    if value is None and default is not REQUIRED:
        return default
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        owner = node["type"] if isinstance(node.get("type"), str) else "an object"
        raise FormatError(f"{name!r} in {owner} is missing or has the wrong type: {value!r:.60}.")
    if isinstance(value, str):
        check_texts([value], most=1 << 30)
    if kind is int and not 0 <= value < 1 << 62:
        raise FormatError(f"{name!r} is out of range: {value}.")
    return value


def char_field(node: Any, name: str) -> str:
    if len(value := field(node, name, str)) != 1:
        raise FormatError(f"{name!r} must be one character, not {value!r:.60}.")
    return str(value)


def check_texts(texts: Collection[Any], most: int = MAX_TOKEN_BYTES) -> None:
    try:
        "".join(texts).encode()
    except (TypeError, UnicodeEncodeError):
        raise FormatError("A token or a setting is not a string of valid Unicode.") from None
    if max(map(len, texts), default=0) > most:
        raise UnsupportedError(f"A token is longer than {most:,} characters.")


def check_ids(ids: Iterable[Any]) -> None:
    ids = list(ids)
    if set(map(type, ids)) - {int} or min(ids, default=0) < 0:
        raise FormatError("A token's id is not a whole number of 0 or more.")
    if max(ids, default=0) > MAX_TOKEN_ID:
        raise UnsupportedError(f"A token's id is above {MAX_TOKEN_ID:,}.")
