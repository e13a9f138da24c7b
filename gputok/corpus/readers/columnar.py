"""Parquet, Arrow's file and stream formats, and a `datasets.Dataset`. Importing this needs pyarrow."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from gputok.corpus import records
from gputok.corpus.conversations import OTHER_FIELDS
from gputok.corpus.fields import NotUtf8, field_names, load_json, look_up
from gputok.corpus.kinds import ARROW, DATASET, PARQUET, InputFile, Part
from gputok.corpus.manifest import DEFAULT_FIELD, Options
from gputok.corpus.records import Block, Numbering, RecordJob
from gputok.errors import FormatError, InvalidValueError
from gputok.inputs.batching import batched

# Rows read from Parquet at once. The size on disk is no guide to their size in memory, since a text
# that is repeated is stored once. A column of categories stays that small until we decode it, but each
# of its batches has a copy of all the categories.
_MOST_ROWS, _MOST_ROWS_OF_CATEGORIES = 256, 1 << 16
_DATASET_ROWS = 1 << 12
_RECORD_TEXTS = "prompt", "completion", "instruction", "input", "output", "system"
_MESSAGE_TEXTS = {"role": "content", "from": "value"}  # By the key that names the speaker.

Batches = Iterator[tuple[pa.RecordBatch, int]]  # Each with the bytes of the part that have been read.


class _Field(NamedTuple):
    path: list[str]  # The names that lead to it, through structs.
    type: pa.DataType


class _Columns(NamedTuple):
    """What is read of a table: one field of text, which stays in Arrow's memory; or else whole columns."""

    names: list[str]
    text: _Field | None = None


@functools.lru_cache(maxsize=2)
def parquet_metadata(file: InputFile) -> pyarrow.parquet.FileMetaData:
    """It lists every row group, so parsing it again for each would take quadratic time."""
    try:
        return pyarrow.parquet.read_metadata(file.path)
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{file.path} is not a whole Parquet file: {error}") from None


def checked(file: InputFile, options: Options) -> InputFile:
    _columns(file, options)
    return file


def read(part: Part, options: Options) -> Iterator[RecordJob]:
    """Yields blocks of about the same size, however the file groups its rows."""
    file, columns, size = part.file, _columns(part.file, options), records.block_bytes(options)
    row = part.start
    if file.kind == PARQUET:
        row = sum(parquet_metadata(file).row_group(k).num_rows for k in range(part.start))
    batches = {PARQUET: _parquet_batches, ARROW: _arrow_batches, DATASET: _dataset_batches}[file.kind]

    def pieces() -> Batches:
        for batch, bytes_read in batches(part, columns, size):
            for piece in _texts(batch, columns.text, size) if columns.text else _rows(batch, columns, size):
                if file.kind != PARQUET:  # Arrow takes the offsets in such a file on trust.
                    piece.validate(full=True)
                yield piece, bytes_read

    for block in batched(pieces(), size, lambda piece: piece[0].nbytes):
        table, place = pa.Table.from_batches([piece for piece, _ in block]), Numbering(file.path, "row")
        if not columns.text:  # A slice would be pickled with all that it was cut from.
            table = (
                table.take(pa.array(range(len(table)), pa.int64()))
                if len(block) == 1
                else table.combine_chunks()
            )
        yield RecordJob(functools.partial(_parse, table, bool(columns.text), row + 1, place), block[-1][1])
        row += len(table)


def _texts(batch: pa.RecordBatch, field: _Field, most: int) -> Iterator[pa.RecordBatch]:
    """The field alone, about `most` bytes at a time. It is binary, so invalid UTF-8 is only a bad row."""
    column = batch.column(field.path[0])
    for name in field.path[1:]:
        column = pc.struct_field(column, [name])
    size, has_categories = column.nbytes, pa.types.is_dictionary(column.type)
    if has_categories:
        size = pc.sum(pc.binary_length(column.dictionary).take(column.indices), min_count=0).as_py()
    rows = max(most * len(column) // max(size, 1), 1)
    for start in range(0, len(column), rows):
        texts = column.slice(start, rows)
        texts = texts.dictionary_decode() if has_categories else texts
        yield pa.record_batch({".".join(field.path): texts.cast(pa.large_binary())})


def _rows(batch: pa.RecordBatch, columns: _Columns, most: int) -> Iterator[pa.RecordBatch]:
    batch = batch.select(columns.names)
    rows = max(most * len(batch) // max(batch.nbytes, 1), 1)
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _parquet_batches(part: Part, columns: _Columns, size: int) -> Batches:
    metadata = parquet_metadata(part.file)
    groups = range(part.start, metadata.num_row_groups if part.stop is None else part.stop)
    total, done = sum(metadata.row_group(number).num_rows for number in groups), 0
    has_categories = columns.text and pa.types.is_dictionary(columns.text.type)
    most_rows = _MOST_ROWS_OF_CATEGORIES if has_categories else _MOST_ROWS
    with pyarrow.parquet.ParquetFile(
        part.file.path, metadata=metadata, buffer_size=1 << 20, pre_buffer=False
    ) as file:
        for number in groups:
            group = metadata.row_group(number)
            rows = min(size * group.num_rows // max(group.total_byte_size, 1), most_rows)
            for batch in file.iter_batches(max(rows, 1), [number], columns.names, use_threads=False):
                done += len(batch)
                yield batch, part.size * done // total


def _dataset_batches(part: Part, columns: _Columns, size: int) -> Batches:
    rows = part.file.dataset
    assert rows is not None
    stop = len(rows) if part.stop is None else part.stop
    step = min(max(size * len(rows) // max(part.file.size, 1), 1), _DATASET_ROWS)
    for start in range(part.start, stop, step):
        end = min(start + step, stop)
        for batch in rows[start:end].to_batches():
            yield batch, part.size * (end - part.start) // (stop - part.start)


def _arrow_batches(part: Part, columns: _Columns, size: int) -> Batches:
    with _open_arrow(part.file) as (_, batches):
        yield from batches


@contextlib.contextmanager
def _open_arrow(file: InputFile) -> Iterator[tuple[pa.Schema, Batches]]:
    """Feather is Arrow's file format, and `datasets` saves its stream format."""
    with pa.OSFile(file.path) as source:
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source)
            count = reader.num_record_batches
            yield reader.schema, ((reader.get_batch(k), file.size * k // count) for k in range(count))
        else:
            source.seek(0)
            reader = pa.ipc.open_stream(source)
            yield reader.schema, ((batch, source.tell()) for batch in reader)


def _schema(file: InputFile) -> pa.Schema:
    if file.dataset is not None:
        return file.dataset[:0].schema
    if file.kind == PARQUET:
        with pyarrow.parquet.ParquetFile(file.path, metadata=parquet_metadata(file)) as opened:
            return opened.schema_arrow
    with _open_arrow(file) as (schema, _):
        return schema


def _columns(file: InputFile, options: Options) -> _Columns:
    """Raises if the table lacks the field, or it is of the wrong type."""
    schema = _schema(file)
    if options.transform:
        return _Columns(schema.names)
    leaves, wanted = (
        _as_record(schema, []),
        [name for names in records.wanted_fields(options) for name in names],
    )
    tops = [top for top in schema.names if any(f"{name}.".startswith(f"{top}.") for name in wanted)]
    is_inside_json = options.field is not None and any(_holds_objects(schema.field(top)) for top in tops)
    if not (is_inside_json or records.has_wanted_fields(leaves, options)):
        raise records.missing_field(file.path, field_names(leaves), options)
    if options.chat:
        return _Columns([name for name in schema.names if name in (*tops, *OTHER_FIELDS)])
    found = look_up(leaves, options.field or DEFAULT_FIELD)
    if is_inside_json and not (
        isinstance(found, _Field) and pa.types.is_string(found.type) and len(found.path) > 1
    ):
        return _Columns(tops)
    if not isinstance(found, _Field):
        raise records.missing_field(file.path, field_names(leaves), options)
    kind = found.type.value_type if pa.types.is_dictionary(found.type) else found.type
    if pa.types.is_nested(kind) or not any(word in str(kind) for word in ("string", "binary", "null")):
        hint = " For messages, pass --chat to gputok corpus." * pa.types.is_nested(kind)
        raise InvalidValueError(f"{file.path}: the field {options.field!r} holds {kind}, not strings.{hint}")
    return _Columns([".".join(found.path)], found)


def _as_record(fields: pa.Schema | pa.StructType, above: list[str]) -> dict[str, object]:
    """A schema in the shape of one of its rows, with a `_Field` in place of each value."""
    return {
        field.name: _as_record(field.type, [*above, field.name])
        if pa.types.is_struct(field.type)
        else _Field([*above, field.name], field.type)
        for field in fields
    }


def _holds_objects(field: pa.Field) -> bool:
    """Whether it has values whose fields the schema does not list."""
    if pa.types.is_struct(field.type):
        return any(map(_holds_objects, field.type))
    return _is_json(field) or pa.types.is_map(field.type)


def _is_json(field: pa.Field) -> bool:
    """`datasets` keeps uneven fields so. A pyarrow that does not know the type leaves its name aside."""
    name = getattr(field.type, "extension_name", None)
    return name == "arrow.json" or (field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.json"


def _parse(table: pa.Table, is_text: bool, first: int, place: Numbering, options: Options) -> Block:
    if is_text and not table[0].null_count:
        with contextlib.suppress(pa.ArrowInvalid):  # Invalid UTF-8, which is found below.
            return Block(table[0].cast(pa.large_string()).combine_chunks())
    texts = _RECORD_TEXTS if options.chat and not options.transform else ()
    restorers = {
        field.name: _restorer(field, field.name in texts, may_hold_messages=field.name not in OTHER_FIELDS)
        for field in table.schema
    }
    rows = None
    with contextlib.suppress(UnicodeDecodeError):
        rows = table.to_pylist()

    def parse(row: int) -> dict[str, object]:
        try:
            record = rows[row] if rows else table.slice(row, 1).to_pylist()[0]
        except UnicodeDecodeError:
            raise NotUtf8 from None
        return {name: None if value is None else restorers[name](value) for name, value in record.items()}

    return records.collect(enumerate(range(len(table)), first), parse, place, options)


def _restorer(
    field: pa.Field, is_text: bool = False, may_hold_messages: bool = False
) -> Callable[[Any], object]:
    """A function that takes a value of this field, not a null, back to what it was as JSON.

    A struct gives each value the keys of all of them, with nulls; and Python gets a map as pairs. Nothing
    inside a message is another, though a call's arguments may be named `from` and `value`.
    """
    kind = field.type
    if _is_json(field):
        return _message_text if is_text else load_json
    if pa.types.is_struct(kind):
        texts = [
            _MESSAGE_TEXTS[child.name] for child in kind if child.name in _MESSAGE_TEXTS and may_hold_messages
        ]
        inner = {
            child.name: _restorer(child, child.name in texts, may_hold_messages and not texts)
            for child in kind
        }
        return lambda value: {name: inner[name](item) for name, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        restore = _restorer(kind.item_field)
        return lambda pairs: {name: None if item is None else restore(item) for name, item in pairs}
    if hasattr(kind, "value_field"):  # Any kind of list.
        restore = _restorer(kind.value_field, may_hold_messages=may_hold_messages)
        return lambda items: [None if item is None else restore(item) for item in items]
    return lambda value: value


def _message_text(stored: str) -> object:
    """`datasets` stores a string that is valid JSON, such as a tool's result, just as it stands."""
    value = load_json(stored)
    is_parts = isinstance(value, list) and value and all(isinstance(p, dict) and "type" in p for p in value)
    return value if is_parts or isinstance(value, str) else stored
