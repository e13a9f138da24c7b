"""Parquet, and Arrow's file and stream formats. Importing this needs pyarrow."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from gputok.corpus import records
from gputok.corpus.kinds import PARQUET, InputFile, Part
from gputok.corpus.manifest import Options
from gputok.corpus.records import BadRecord, Block, Job
from gputok.errors import FormatError, InvalidValueError

# Rows decoded from Parquet at once. The size on disk is no guide to their size in memory, since a
# dictionary stores a repeated text once.
_MOST_ROWS = 256


@functools.lru_cache(maxsize=2)
def parquet_metadata(file: InputFile) -> Any:
    """It lists every row group, so parsing it again for each would take quadratic time."""
    try:
        return pyarrow.parquet.read_metadata(file.path)
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{file.path} is not a whole Parquet file: {error}") from None


def check(file: InputFile, options: Options) -> None:
    _path_to_field(file, options)


def read(part: Part, options: Options) -> Iterator[Job]:
    """Yields blocks of about the same size, however the file groups its rows."""
    path, rows, size = _path_to_field(part.file, options), 0, 0
    pending: list[Any] = []

    def job(bytes_read: int) -> Job:
        parse = functools.partial(_parse, pa.Table.from_batches(pending), path, part, rows, options)
        return Job(parse, bytes_read)

    batches = _parquet_batches if part.file.kind == PARQUET else _arrow_batches
    for batch, bytes_read in batches(part, path, options):
        pending.append(batch)
        size += batch.nbytes
        if size >= records.BLOCK_BYTES:
            yield job(bytes_read)
            rows, pending, size = rows + sum(map(len, pending)), [], 0
    if pending:
        yield job(part.size)


def _parquet_batches(part: Part, path: list[str], options: Options) -> Iterator[tuple[Any, int]]:
    metadata = parquet_metadata(part.file)
    groups = range(part.start, metadata.num_row_groups if part.stop is None else part.stop)
    total, done = sum(metadata.row_group(number).num_rows for number in groups), 0
    columns = [".".join(path), *["tools"] * options.chat]
    with pyarrow.parquet.ParquetFile(
        part.file.path, metadata=metadata, buffer_size=1 << 20, pre_buffer=False
    ) as file:
        for number in groups:
            group = metadata.row_group(number)
            rows = min(records.BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1), _MOST_ROWS)
            for batch in file.iter_batches(max(rows, 1), [number], columns, use_threads=False):
                done += len(batch)
                yield batch, part.size * done // total


def _arrow_batches(part: Part, path: list[str], options: Options) -> Iterator[tuple[Any, int]]:
    with _open_arrow(part.file) as (schema, batches):
        columns = [name for name in schema.names if name == path[0] or (options.chat and name == "tools")]
        for batch, bytes_read in batches:
            batch = batch.select(columns)
            rows = max(records.BLOCK_BYTES * len(batch) // max(batch.nbytes, 1), 1)
            for start in range(0, len(batch), rows):
                yield batch.slice(start, rows), bytes_read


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


def _path_to_field(file: InputFile, options: Options) -> list[str]:
    """The names that lead to the field, through structs. Raises if there is none, or it is not text."""
    if file.kind == PARQUET:
        schema = parquet_metadata(file).schema.to_arrow_schema()
    else:
        with _open_arrow(file) as (schema, _):
            pass
    leaves = _as_record(schema, [])
    if not isinstance(found := records.look_up(leaves, options.field), tuple):
        raise records.missing_field(file.path, options.field, records.field_names(leaves))
    path, kind = found
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    is_text = not pa.types.is_nested(kind) and any(word in str(kind) for word in ("string", "binary", "null"))
    if not is_text and not (options.chat and pa.types.is_nested(kind)):
        hint = " For messages, pass --chat." * pa.types.is_nested(kind)
        raise InvalidValueError(f"{file.path}: the field {options.field!r} holds {kind}, not strings.{hint}")
    return path


def _as_record(fields: Any, above: list[str]) -> dict[str, Any]:
    """A schema in the shape of one of its rows, with a path and a type in place of each value."""
    return {
        field.name: _as_record(field.type, [*above, field.name])
        if pa.types.is_struct(field.type)
        else ([*above, field.name], field.type)
        for field in fields
    }


def _parse(table: Any, path: list[str], part: Part, rows_before: int, options: Options) -> Block:
    column = table[path[0]]
    for name in path[1:]:
        column = pc.struct_field(column, [name])
    if not options.chat:
        column = column.cast(pa.large_binary())
        with contextlib.suppress(pa.ArrowInvalid):  # Invalid UTF-8, which is found below.
            if not column.null_count:
                return Block(column.cast(pa.large_string()).combine_chunks())

    def parse(row: int) -> Any:
        try:
            value = column[row].as_py()
            tools = table["tools"][row].as_py() if options.chat and "tools" in table.schema.names else None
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
