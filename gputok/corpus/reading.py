"""Reads a part of a file as Arrow arrays of documents, a few megabytes at a time.

Arrow parses a whole block at once. Only a block that it finds fault with is read again a line at a
time, to name the line or to skip it.
"""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from gputok.corpus.files import InputFile, Part, open_parquet
from gputok.corpus.manifest import Options
from gputok.corpus.records import BadRecord, parse_line
from gputok.errors import FormatError, InvalidValueError
from gputok.formats.checks import BOM

_BLOCK_BYTES = 1 << 22
_RECORDS_SEARCHED = 1000  # For the field, before deciding that its name is wrong.


class Block(NamedTuple):
    texts: Any
    skipped: int
    progress: int  # Bytes on disk.


def read_part(part: Part, options: Options) -> Iterator[Block]:
    try:
        if part.file.kind == "parquet":
            yield from _parquet_blocks(part, options)
        else:
            yield from _line_blocks(part, options)
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{part.file.path} is corrupt, truncated or unreadable: {error}") from None


def _raw_blocks(part: Part, whole: bool) -> Iterator[tuple[bytes, int, int]]:
    """Whole lines, where they start, and how many bytes of the part on disk have been read."""
    with pa.OSFile(part.file.path) as raw:
        raw.seek(max(part.start - 1, 0))
        stream = io.BufferedReader(pa.CompressedInputStream(raw, part.file.codec) if part.file.codec else raw)
        at = part.start - 1 + len(stream.readline()) if part.start else 0
        while part.stop is None or at < part.stop:
            data = stream.read(-1 if whole else min(_BLOCK_BYTES, (part.stop or at + _BLOCK_BYTES) - at))
            if not data:
                return
            data += b"" if data.endswith(b"\n") else stream.readline()
            yield data, at, min(raw.tell() - part.start, part.size)
            at += len(data)


def _line_blocks(part: Part, options: Options) -> Iterator[Block]:
    whole, done = part.file.kind == "text" and not options.lines, 0
    for data, at, reached in _raw_blocks(part, whole):
        data = data if at else data.removeprefix(BOM)
        texts, skipped = _parse_block(data, part.file.kind == "jsonl", whole, options.field), 0
        if texts is None:
            texts, skipped = _parse_lines(data, part.file, at, whole, options)
        yield Block(texts, skipped, reached - done)
        done = reached


def _parse_block(data: bytes, is_json: bool, whole: bool, field: str) -> Any:
    """The documents, or None if anything is amiss."""
    try:
        block = pa.LargeStringArray.from_buffers(
            1, pa.py_buffer(np.array([0, len(data)])), pa.py_buffer(data)
        )
        block.validate(full=True)
        if whole:
            return block
        if not is_json:
            lines = pc.replace_substring_regex(pc.split_pattern(block, "\n").flatten(), r"\r$", "")
            return lines.filter(pc.not_equal(pc.ascii_trim_whitespace(lines), ""))
        if not data[:4096].lstrip().startswith(b"{"):
            return None
        texts = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, (1 << 31) - 1)),
            pyarrow.json.ParseOptions(
                pa.schema([(field, pa.large_string())]), unexpected_field_behavior="ignore"
            ),
        )[field]
        texts.validate(full=True)
    except pa.ArrowException:
        return None
    # Arrow also takes two records on a line, or one on several, which JSON Lines does not.
    lines = data.count(b"\n") + (not data.endswith(b"\n"))
    is_one_a_line = len(texts) == lines or len(texts) == sum(bool(line.strip()) for line in data.split(b"\n"))
    return texts if is_one_a_line and not texts.null_count else None


def _parse_lines(data: bytes, file: InputFile, at: int, whole: bool, options: Options) -> tuple[Any, int]:
    texts, skipped = [], 0
    for number, line in enumerate(data.split(b"\n")):
        try:
            if line.strip():
                texts.append(parse_line(line, file.kind == "jsonl", options.field))
        except BadRecord as problem:
            if not options.skip_bad:
                raise _stop(f"{file.path}, line {_lines_before(file, at) + number + 1}", problem) from None
            skipped += 1
    return pa.array([] if whole else texts, pa.large_string()), min(skipped, 1) if whole else skipped


def _lines_before(file: InputFile, position: int) -> int:
    return sum(data.count(b"\n") for data, _, _ in _raw_blocks(Part(file, 0, position, 0), False))


def _stop(place: str, problem: object) -> FormatError:
    return FormatError(f"{place}: {problem}. To skip and count such records, pass --skip-bad.")


def _parquet_blocks(part: Part, options: Options) -> Iterator[Block]:
    file = open_parquet(part.file)
    check_field(part.file, options.field)
    group = file.metadata.row_group(part.start)
    rows = int(np.clip(_BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1), 1, 1 << 13))
    row = sum(file.metadata.row_group(number).num_rows for number in range(part.start))
    for batch in file.iter_batches(rows, [part.start], [options.field], use_threads=False):
        data = batch.column(0).cast(pa.large_binary())
        try:
            texts = data.cast(pa.large_string())
        except pa.ArrowInvalid:
            texts = pa.array([_decoded(value) for value in data.to_pylist()], pa.large_string())
        if texts.null_count and not options.skip_bad:
            bad = texts.is_null().to_pylist().index(True)
            problem = "is not valid UTF-8" if data[bad].is_valid else "is null"
            raise _stop(f"{part.file.path}, row {row + bad + 1}", f"its {options.field!r} {problem}")
        yield Block(texts.drop_null(), texts.null_count, part.size * len(data) // group.num_rows)
        row += len(data)


def _decoded(value: bytes | None) -> str | None:
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError:
        return None


def check_field(file: InputFile, field: str) -> bool:
    """Whether the file has any fields. Raises for a wrong name, which skipping records must not hide."""
    if file.kind == "parquet":
        schema = open_parquet(file).schema_arrow
        kinds = {
            column.name: column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            for column in schema
        }
        if field in kinds and not any(
            name in str(kinds[field]).split("_") for name in ("string", "binary", "null")
        ):
            raise InvalidValueError(f"{file.path}: the field {field!r} holds {kinds[field]}, not strings.")
        fields = list(kinds)
    else:
        fields = list(dict.fromkeys(name for record in _first_records(file) for name in record))
    if fields and field not in fields:
        raise InvalidValueError(
            f"{file.path} has no field {field!r}. Pass --field with one of: {', '.join(fields)}."
        )
    return bool(fields)


def _first_records(file: InputFile) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(pa.ArrowException, OSError):  # Reading it in earnest will say why.
        data = next(_raw_blocks(Part(file, 0, None, 0), False), (b"",))[0] if file.kind == "jsonl" else b""
        for line in data.split(b"\n", _RECORDS_SEARCHED)[:_RECORDS_SEARCHED]:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict):
                    yield record
