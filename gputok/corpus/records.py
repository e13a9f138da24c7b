"""What every reader shares: turning records into documents, and what to do with a bad one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from gputok.corpus.conversations import FORMATS, FORMATS_IN_WORDS, ChatRecord, Completion, conversation_in
from gputok.corpus.fields import ABSENT, BadRecord, Miswritten, as_text, field_names, look_up
from gputok.corpus.manifest import DEFAULT_FIELD, Options
from gputok.errors import FormatError, InvalidTypeError, InvalidValueError

BLOCK_BYTES = 1 << 22  # About how much of a file is parsed and tokenized at once.
RECORDS_SEARCHED = 1000  # For a good one, before deciding that the file or the field's name is wrong.
SKIP_HINT = " To skip and count such records, pass --skip-bad."
_FIELDS_SHOWN = 40

Document = str | ChatRecord | Completion
Raw = TypeVar("Raw")  # A record before it is parsed.


class MissingField(InvalidValueError):
    """A whole file lacks the field."""


@dataclass(frozen=True)
class Numbering:
    """Names a record for a message, as "a.csv, line 7"."""

    path: str
    unit: str

    def __call__(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"


class Block(NamedTuple):
    documents: Any  # An Arrow array of strings, or a list of documents.
    # For each record that gave no document, how many of the block's documents precede it.
    gaps: Sequence[int] = ()
    skipped: int = 0  # How many of those were bad.
    place: Callable[[int], str] = str  # Names a record by its number.
    numbers: Sequence[int] = ()  # Of the record of each document in a list.


class RecordJob(NamedTuple):
    """A block that has been read. It pickles, so that any thread or process can parse it."""

    parse: Callable[[Options], Block]
    bytes_read: int  # On disk, since the start of the part.


def block_bytes(options: Options) -> int:
    """Conversations take far longer than text, so less of them is enough to keep a worker busy."""
    return max(BLOCK_BYTES // 16, 1) if options.chat else BLOCK_BYTES


def needs_whole_records(options: Options) -> bool:
    return options.chat or options.transform is not None


def wanted_fields(options: Options) -> Sequence[Sequence[str]]:
    """A record must have all the fields of one of these."""
    return FORMATS if options.field is None else [[options.field]]


def collect(
    records: Iterable[tuple[int, Raw]],
    parse: Callable[[Raw], object],
    place: Callable[[int], str],
    options: Options,
) -> Block:
    """The documents of numbered records. A bad one stops the run, or is counted."""
    documents: list[Document] = []
    numbers, gaps, problems = [], [], []
    for number, raw in records:
        try:
            record = parse(raw)
            if options.transform and isinstance(record, dict):
                record = _transformed(record, options, place, number)
                if record is None:
                    gaps.append(len(documents))
                    continue
            documents.append(document_in(record, options))
            numbers.append(number)
        except BadRecord as problem:
            gaps.append(len(documents))
            problems.append((number, problem))
    if problems and not options.skip_bad:
        number, first = problems[0]
        raise bad_record(place(number), first, is_rare=len(problems) <= len(documents))
    return Block(documents, gaps, len(problems), place, numbers)


def _transformed(
    record: dict[str, Any], options: Options, place: Callable[[int], str], number: int
) -> dict[str, Any] | None:
    assert options.transform
    try:
        changed = options.transform(record)
    except Exception as error:
        raise InvalidValueError(f"{place(number)}: transform raised {error!r}.") from error
    if not isinstance(changed, Mapping | None):
        raise InvalidTypeError(
            f"{place(number)}: transform must return a dict, or None to leave the record out; not "
            f"{changed!r:.60}."
        )
    return None if changed is None else dict(changed)


def document_in(record: object, options: Options) -> Document:
    if not isinstance(record, dict):
        raise BadRecord("it is not a JSON object")
    if options.chat:
        return conversation_in(record, options.field)
    value = look_up(record, field := options.field or DEFAULT_FIELD)
    if value is ABSENT:
        raise BadRecord(f"it has no field {field!r}, only {', '.join(map(repr, field_names(record))):.400}")
    if isinstance(value, list) and value and isinstance(value[0], dict):
        raise BadRecord(f"its {field!r} is not a string (for messages, pass --chat to gputok corpus)")
    return as_text(value, field)


def bad_record(place: str, problem: object, is_rare: bool) -> FormatError:
    """Skipping is suggested only where it would keep most of the records, and no one kind would be lost."""
    return FormatError(f"{place}: {problem}.{SKIP_HINT * (is_rare and not isinstance(problem, Miswritten))}")


def wrong_kind(place: str, problem: object) -> FormatError:
    return FormatError(f"{place}: {problem}. The whole file is affected, so --skip-bad does not apply.")


def missing_field(place: str, names: Iterable[str], options: Options) -> MissingField:
    unique = dict.fromkeys(names)
    shown = (name if name.isprintable() and name == name.strip() else repr(name) for name in unique)
    listed = ", ".join(name[:80] for name in islice(shown, _FIELDS_SHOWN))
    if options.field is None:
        return MissingField(
            f"{place} has no {FORMATS_IN_WORDS}. If a field holds lists of messages, name it with --field; "
            f"or reshape the records with tokenize_corpus(transform=). Its fields are: {listed}."
        )
    if any(unique.keys() >= set(fields) for fields in FORMATS):
        advice = "leave --field out" if options.chat else "pass --chat to gputok corpus"
        return MissingField(
            f"{place} has no field {options.field!r}. It seems to hold fine-tuning data, for which {advice}. "
            f"--field takes just one of: {listed}."
        )
    return MissingField(f"{place} has no field {options.field!r}. Pass --field with one of: {listed}.")


def has_wanted_fields(record: object, options: Options) -> bool:
    return any(all(look_up(record, name) is not ABSENT for name in names) for names in wanted_fields(options))


def check_first_records(records: Iterable[tuple[int, object]], place: Numbering, options: Options) -> None:
    """Raises for a wrong field or a wrong kind of file, which skipping records must not hide.

    A record that could not be parsed is given as its `BadRecord`.
    """
    seen = []
    for number, record in islice(records, RECORDS_SEARCHED):
        if _is_of_the_right_shape(record, options):
            return
        seen.append((number, record))
    if not seen:
        return
    objects = [(number, record) for number, record in seen if isinstance(record, dict)]
    if objects and not any(has_wanted_fields(record, options) for _, record in objects):
        names = (name for _, record in objects for name in field_names(record))
        raise missing_field(f"{place(objects[0][0])}: the file", names, options)
    number, record = (objects or seen)[0]
    try:
        document_in(record, options)
    except BadRecord as problem:
        raise wrong_kind(place(number), record if isinstance(record, BadRecord) else problem) from None


def _is_of_the_right_shape(record: object, options: Options) -> bool:
    if options.transform:
        return isinstance(record, dict)
    if options.chat:
        return has_wanted_fields(record, options)
    value = look_up(record, options.field or DEFAULT_FIELD)
    return value is not ABSENT and not isinstance(value, list | dict)
