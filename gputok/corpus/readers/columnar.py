"""Parquet, and Arrow's file and stream formats. Importing this needs pyarrow."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from gputok.corpus import records
from gputok.corpus.kinds import ARROW, PARQUET, InputFile, Part
from gputok.corpus.manifest import Options
from gputok.corpus.records import BadRecord, Block, Job
from gputok.errors import FormatError, InvalidValueError

# Rows read from Parquet at once. The size on disk is no guide to their size in memory, since a text
# that is repeated is stored once. A column of categories stays that small until we decode it, but each
# of its batches has a copy of all the categories.
_MOST_ROWS, _MOST_ROWS_OF_CATEGORIES = 256, 1 << 16


class _Field(NamedTuple):
    path: list[str]  # The names that lead to it, through structs.
    type: Any


@functools.lru_cache(maxsize=2)
def parquet_metadata(file: InputFile) -> Any:
    """It lists every row group, so parsing it again for each would take quadratic time."""
    try:
        return pyarrow.parquet.read_metadata(file.path)
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{file.path} is not a whole Parquet file: {error}") from None


def check(file: InputFile, options: Options) -> None:
    _find_field(file, options)


def read(part: Part, options: Options) -> Iterator[Job]:
    """Yields blocks of about the same size, however the file groups its rows."""
    field, rows, size = _find_field(part.file, options), 0, 0
    pending: list[Any] = []

    def job(bytes_read: int) -> Job:
        return Job(functools.partial(_parse, pa.Table.from_batches(pending), part, rows, options), bytes_read)

    batches = _parquet_batches(part, field, options) if part.file.kind == PARQUET else _arrow_batches(part)
    for batch, bytes_read in batches:
        for documents in _slices(batch, field, options):
            if part.file.kind == ARROW:  # Arrow takes the offsets in such a file on trust.
                documents.validate(full=True)
            pending.append(documents)
            size += documents.nbytes
            if size >= records.BLOCK_BYTES:
                yield job(bytes_read)
                rows, pending, size = rows + sum(map(len, pending)), [], 0
    if pending:
        yield job(part.size)


def _slices(batch: Any, field: _Field, options: Options) -> Iterator[Any]:
    """Batches of about a block at most, with the columns `document` and, if it applies, `tools`."""
    column = batch.column(field.path[0])
    for name in field.path[1:]:
        column = pc.struct_field(column, [name])
    size, has_categories = column.nbytes, pa.types.is_dictionary(column.type)
    if has_categories:
        size = pc.sum(pc.binary_length(column.dictionary).take(column.indices), min_count=0).as_py()
    rows = max(records.BLOCK_BYTES * len(column) // max(size, 1), 1)
    for start in range(0, len(column), rows):
        documents = column.slice(start, rows)
        documents = documents.dictionary_decode() if has_categories else documents
        is_text = not pa.types.is_nested(documents.type)  # As bytes, so that invalid UTF-8 is only a bad row.
        columns = {"document": documents.cast(pa.large_binary()) if is_text else documents}
        if options.chat and "tools" in batch.schema.names:
            columns["tools"] = batch.column("tools").slice(start, rows)
        yield pa.record_batch(columns)


def _parquet_batches(part: Part, field: _Field, options: Options) -> Iterator[tuple[Any, int]]:
    metadata = parquet_metadata(part.file)
    groups = range(part.start, metadata.num_row_groups if part.stop is None else part.stop)
    total, done = sum(metadata.row_group(number).num_rows for number in groups), 0
    columns = [".".join(field.path), *["tools"] * options.chat]
    most_rows = _MOST_ROWS_OF_CATEGORIES if pa.types.is_dictionary(field.type) else _MOST_ROWS
    with pyarrow.parquet.ParquetFile(
        part.file.path, metadata=metadata, buffer_size=1 << 20, pre_buffer=False
    ) as file:
        for number in groups:
            group = metadata.row_group(number)
            rows = min(records.BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1), most_rows)
            for batch in file.iter_batches(max(rows, 1), [number], columns, use_threads=False):
                done += len(batch)
                yield batch, part.size * done // total


def _arrow_batches(part: Part) -> Iterator[tuple[Any, int]]:
    with _open_arrow(part.file) as (_, batches):
        yield from batches


@contextlib.contextmanager
def _open_arrow(file: InputFile) -> Iterator[tuple[Any, Iterator[tuple[Any, int]]]]:
    """The schema and the batches. Feather is Arrow's file format, and `datasets` saves its stream format."""
    with pa.OSFile(file.path) as source:
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source)
            count = reader.num_record_batches
            yield reader.schema, ((reader.get_batch(k), file.size * k // count) for k in range(count))
        else:
            source.seek(0)
            reader = pa.ipc.open_stream(source)
            yield reader.schema, ((batch, source.tell()) for batch in reader)


def _find_field(file: InputFile, options: Options) -> _Field:
    """Raises if there is none, or it is not text."""
    if file.kind == PARQUET:
        schema = parquet_metadata(file).schema.to_arrow_schema()
    else:
        with _open_arrow(file) as (schema, _):
            pass
    leaves = _as_record(schema, [])
    if not isinstance(found := records.look_up(leaves, options.field), _Field):
        raise records.missing_field(file.path, options.field, records.field_names(leaves))
    kind = found.type.value_type if pa.types.is_dictionary(found.type) else found.type
    is_text = not pa.types.is_nested(kind) and any(word in str(kind) for word in ("string", "binary", "null"))
    if not is_text and not (options.chat and pa.types.is_nested(kind)):
        hint = " For messages, pass --chat to gputok corpus." * pa.types.is_nested(kind)
        raise InvalidValueError(f"{file.path}: the field {options.field!r} holds {kind}, not strings.{hint}")
    return found


def _as_record(fields: Any, above: list[str]) -> dict[str, Any]:
    """A schema in the shape of one of its rows, with a `_Field` in place of each value."""
    return {
        field.name: _as_record(field.type, [*above, field.name])
        if pa.types.is_struct(field.type)
        else _Field([*above, field.name], field.type)
        for field in fields
    }


def _parse(table: Any, part: Part, rows_before: int, options: Options) -> Block:
    column, has_tools = table["document"], "tools" in table.schema.names
    if not options.chat:
        with contextlib.suppress(pa.ArrowInvalid):  # Invalid UTF-8, which is found below.
            if not column.null_count:
                return Block(column.cast(pa.large_string()).combine_chunks())

    def parse(row: int) -> Any:
        try:
            value = column[row].as_py()
            tools = table["tools"][row].as_py() if has_tools else None
        except UnicodeDecodeError:
            raise BadRecord("it is not valid UTF-8") from None
        value = records.decode_utf8(value) if isinstance(value, bytes) else _without_nulls(value)
        return records.document_in({"tools": _without_nulls(tools), options.field: value}, options)

    def place(row: int) -> str:
        earlier = sum(parquet_metadata(part.file).row_group(k).num_rows for k in range(part.start))
        return f"{part.file.path}, row {earlier + rows_before + row + 1}"

    return records.collect(enumerate(range(len(column))), parse, place, options)


def _without_nulls(value: Any) -> Any:
    """A column gives each message the keys of all of them, and a template may test for a key."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "content"}
    return value
