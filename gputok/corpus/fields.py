"""Finds a value in a record."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

ABSENT = object()


class BadRecord(Exception):
    """The message says what is wrong with it."""


class Miswritten(BadRecord):
    """The fault is in how the file was saved. Skipping would drop every text of some kind."""


class NotUtf8(Miswritten):
    def __init__(self, what: str = "it") -> None:
        super().__init__(f"{what} is not valid UTF-8. Save the file as UTF-8")


def look_up(record: object, field: str) -> Any:
    """`doc.body` is the field of that very name, or else `body` inside `doc`, or else ABSENT."""
    if not isinstance(record, dict):
        return ABSENT
    if field in record:
        return record[field]
    for dot in (at for at, char in enumerate(field) if char == "."):
        if (value := look_up(record.get(field[:dot]), field[dot + 1 :])) is not ABSENT:
            return value
    return ABSENT


def field_names(record: Mapping[str, object], levels: int = 3) -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, dict) and value and levels > 1:
            yield from (f"{name}.{inner}" for inner in field_names(value, levels - 1))
        else:
            yield str(name)


def as_text(value: object, field: str) -> str:
    if isinstance(value, bytes):
        return decode_utf8(value)
    if not isinstance(value, str):
        raise BadRecord(f"its {field!r} is {'null' if value is None else 'not a string'}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= value[error.start] <= "\udcff":  # How a reader of text passes a bad byte on.
            raise NotUtf8(f"its {field!r} has a lone surrogate, or") from None
        raise BadRecord(f"its {field!r} has a lone surrogate") from None
    return value


def decode_utf8(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise NotUtf8 from None


def load_json(text: str, exact_numbers: bool = True) -> Any:
    """Python refuses an enormous integer, but not a float, so a number that is not needed is one."""
    try:
        return json.loads(text, parse_int=None if exact_numbers else float)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"it is not valid JSON ({getattr(error, 'msg', 'too large')})") from None
