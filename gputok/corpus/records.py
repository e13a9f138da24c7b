"""What every reader shares: finding the document in a record, and what to do with a bad one."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from gputok.corpus.manifest import Options
from gputok.errors import FormatError, InvalidValueError

BLOCK_BYTES = 1 << 22  # About how much of a file is parsed and tokenized at once.
RECORDS_SEARCHED = 1000  # For a good one, before deciding that the file or the field's name is wrong.
ABSENT: Any = object()
SKIP_HINT = " To skip and count such records, pass --skip-bad."
_FIELDS_SHOWN = 40

Place = Callable[[int], str]  # Names a record by its number, as "a.jsonl, line 7".


class BadRecord(Exception):
    """The message says what is wrong with it."""


class MissingField(InvalidValueError):
    """A whole file lacks the field."""


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None


class Block(NamedTuple):
    documents: Any  # An Arrow array of strings, or a list of strings or of conversations.
    skipped: int = 0
    place: Place = str  # Of each document in a list.


class Job(NamedTuple):
    """A block that has been read, and that any thread can parse."""

    parse: Callable[[], Block]
    bytes_read: int  # On disk, since the start of the part.


def collect(
    records: Iterable[tuple[int, Any]], parse: Callable[[Any], Any], place: Place, options: Options
) -> Block:
    """The documents of numbered records. A bad one stops the run, or is counted."""
    documents, numbers, skipped = [], [], 0
    for number, record in records:
        try:
            documents.append(parse(record))
            numbers.append(number)
        except BadRecord as problem:
            if not options.skip_bad:
                raise bad_record(place(number), problem) from None
            skipped += 1
    return Block(documents, skipped, lambda document: place(numbers[document]))


def bad_record(place: str, problem: object) -> FormatError:
    return FormatError(f"{place}: {problem}.{SKIP_HINT}")


def wrong_kind(place: str, problem: object) -> FormatError:
    return FormatError(f"{place}: {problem}. The whole file is affected, so --skip-bad does not apply.")


def missing_field(place: str, field: str, names: Iterable[str]) -> MissingField:
    shown = (name if name.isprintable() and name == name.strip() else repr(name) for name in names)
    listed = ", ".join(name[:80] for name in islice(dict.fromkeys(shown), _FIELDS_SHOWN))
    return MissingField(f"{place} has no field {field!r}. Pass --field with one of: {listed}.")


def decode_utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise BadRecord("it is not valid UTF-8") from None


def load_json(text: str, exact_numbers: bool = True) -> Any:
    """Python refuses an enormous integer, but not a float, so a number that is not needed is one."""
    try:
        return json.loads(text, parse_int=None if exact_numbers else float)
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"it is not valid JSON ({getattr(error, 'msg', 'too large')})") from None


def look_up(record: Any, field: str) -> Any:
    """`doc.body` is the field of that very name, or else `body` inside `doc`, or else ABSENT."""
    if not isinstance(record, dict):
        return ABSENT
    if field in record:
        return record[field]
    for dot in (at for at, char in enumerate(field) if char == "."):
        if (value := look_up(record.get(field[:dot]), field[dot + 1 :])) is not ABSENT:
            return value
    return ABSENT


def field_names(record: dict[str, Any], levels: int = 3) -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, dict) and value and levels > 1:
            yield from (f"{name}.{inner}" for inner in field_names(value, levels - 1))
        else:
            yield name


def check_first_records(records: Iterable[tuple[int, Any]], place: Place, options: Options) -> None:
    """Raises for a wrong field or a wrong kind of file, which skipping records must not hide.

    A record that could not be parsed is given as its `BadRecord`.
    """
    seen = []
    for number, record in islice(records, RECORDS_SEARCHED):
        value = look_up(record, options.field)
        if value is not ABSENT and (options.chat or not isinstance(value, list | dict)):
            return
        seen.append((number, record))
    if not seen:
        return
    objects = [(number, record) for number, record in seen if isinstance(record, dict)]
    if objects and all(look_up(record, options.field) is ABSENT for _, record in objects):
        names = (name for _, record in objects for name in field_names(record))
        raise missing_field(f"{place(objects[0][0])}: the file", options.field, names)
    number, record = (objects or seen)[0]
    try:
        document_in(record, options)
    except BadRecord as problem:
        raise wrong_kind(place(number), record if isinstance(record, BadRecord) else problem) from None


def document_in(record: Any, options: Options) -> str | Conversation:
    if not isinstance(record, dict):
        raise BadRecord("it is not a JSON object")
    value, name = look_up(record, options.field), repr(options.field)
    if value is ABSENT:
        raise BadRecord(f"it has no field {name}, only {', '.join(map(repr, field_names(record))):.400}")
    if value is None:
        raise BadRecord(f"its {name} is null")
    if options.chat:
        return _conversation(value, record.get("tools"), name)
    if not isinstance(value, str):
        hint = " (for messages, pass --chat to gputok corpus)" * isinstance(value, list)
        raise BadRecord(f"its {name} is not a string{hint}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRecord(f"its {name} is not valid UTF-8, or has a lone surrogate") from None
    return value


def _conversation(messages: Any, tools: Any, name: str) -> Conversation:
    """Either list may be stored as a string of JSON, as it must be in a CSV file."""
    messages, tools = (
        load_json(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
        for value in (messages, tools)
    )
    if not isinstance(messages, list) or not messages:
        raise BadRecord(f"its {name} is not a list of one or more messages")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise BadRecord(f"its message {number} has no 'role': {message!r:.80}")
        if not isinstance(message.get("content"), str | list | dict) and not message.get("tool_calls"):
            raise BadRecord(f"its message {number} has no text as its 'content': {message!r:.80}")
    return Conversation(messages, tools or None)
