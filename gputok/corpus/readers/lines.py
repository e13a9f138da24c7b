"""Text and JSON Lines.

Arrow parses a whole block at once. Python reads a line at a time: a block that Arrow finds fault
with, to name the line or to skip it; conversations; and everything, if Arrow is not installed.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gputok.corpus import records
from gputok.corpus.kinds import JSON_LINES, TEXT, InputFile, Part, has_arrow, open_bytes
from gputok.corpus.manifest import Options
from gputok.corpus.records import BadRecord, Block, Job
from gputok.formats.checks import BOM


def check(file: InputFile, options: Options) -> None:
    def parsed(line: bytes) -> Any:
        try:
            return records.load_json(line.decode("utf-8-sig", "replace"), exact_numbers=False)
        except BadRecord as problem:
            return problem

    if file.kind == JSON_LINES:
        with open_bytes(file) as (stream, _):
            lines = enumerate(stream, 1)
            first = ((number, parsed(line)) for number, line in lines if line.removeprefix(BOM).strip())
            records.check_first_records(first, lambda number: f"{file.path}, line {number}", options)


def read(part: Part, options: Options) -> Iterator[Job]:
    if part.file.kind == TEXT and not options.lines:
        with open_bytes(part.file) as (stream, _):
            whole = stream.read()
        if whole:
            yield Job(functools.partial(_parse_whole_file, whole, part.file, options), part.size)
        return
    for data, start, bytes_read in _blocks_of_lines(part):
        yield Job(functools.partial(_parse_block, data, start, part.file, options), bytes_read)


def _blocks_of_lines(part: Part) -> Iterator[tuple[bytes, int, int]]:
    """Whole lines, the byte at which they start, and how many bytes of the part have been read.

    A part begins and ends after an LF. Within it, a block of text may also end after a lone CR.
    """
    stop = 1 << 62 if part.stop is None else part.stop
    with open_bytes(part.file) as (stream, bytes_read):
        at = stream.seek(part.start - 1) if part.start else 0
        while part.start and at < stop and (data := stream.readline(records.BLOCK_BYTES)):
            at += len(data)  # This line started in the part before.
            if data.endswith(b"\n"):
                break
        start, is_mid_line = at, False
        pending: list[bytes | memoryview] = []
        while at < stop or is_mid_line:
            size = records.BLOCK_BYTES
            if not (data := stream.read(min(size, stop - at)) if at < stop else stream.readline(size)):
                break
            at, is_mid_line = at + len(data), not data.endswith(b"\n")
            cut = data.rfind(b"\n") + 1
            if part.file.kind == TEXT:
                cut = max(cut, data.rfind(b"\r", cut, -1) + 1)  # A final CR may be half of a CRLF.
            if cut:
                block, pending = b"".join([*pending, memoryview(data)[:cut]]), []
                yield block, start, bytes_read() - part.start
                start += len(block)
            pending.append(data[cut:])
        if block := b"".join(pending):
            yield block, start, part.size


def _split_lines(data: bytes, file: InputFile) -> list[bytes]:
    """In text a lone CR ends a line, as it does for Python. In JSON it is only white space."""
    return data.splitlines() if file.kind == TEXT else data.removesuffix(b"\n").split(b"\n")


def _parse_whole_file(data: bytes, file: InputFile, options: Options) -> Block:
    try:
        return Block([data.decode("utf-8-sig")])
    except UnicodeDecodeError as error:
        if options.skip_bad:
            return Block([], skipped=1)
        line = len(error.object[: error.start + 1].splitlines())
        raise records.bad_record(f"{file.path}, line {line}", "it is not valid UTF-8") from None


def _parse_block(data: bytes, start: int, file: InputFile, options: Options) -> Block:
    data = data if start else data.removeprefix(BOM)
    if not options.chat and has_arrow() and (texts := _parse_with_arrow(data, file, options)) is not None:
        return Block(texts)

    def parse(line: bytes) -> Any:
        text = records.decode_utf8(line)
        if file.kind == TEXT:
            return text
        # Files that were joined with `cat` can have a BOM on any line.
        return records.document_in(records.load_json(text.removeprefix("\ufeff"), options.chat), options)

    def place(number: int) -> str:
        """Lines are not counted as they pass, so this reads the file again."""
        before = (block[: max(start - at, 0)] for block, at, _ in _blocks_of_lines(Part(file, 0, start)))
        return f"{file.path}, line {sum(len(_split_lines(b, file)) for b in before if b) + number}"

    lines = ((number, line) for number, line in enumerate(_split_lines(data, file), 1) if line.strip())
    return records.collect(lines, parse, place, options)


def _parse_with_arrow(data: bytes, file: InputFile, options: Options) -> Any:
    """The texts, or None if anything is amiss."""
    import pyarrow as pa
    import pyarrow.compute as pc

    data = data.replace(b"\r", b"\n") if file.kind == TEXT else data
    try:
        block = pa.LargeStringArray.from_buffers(
            1, pa.py_buffer(np.array([0, len(data)])), pa.py_buffer(data)
        )
        block.validate(full=True)
        if file.kind == JSON_LINES:
            return _json_column(data, options.field)
        lines = pc.split_pattern(block, "\n").flatten()
        return lines.filter(pc.not_equal(pc.ascii_trim_whitespace(lines), ""))
    except pa.ArrowException:
        return None


def _json_column(data: bytes, field: str) -> Any:
    import pyarrow as pa
    import pyarrow.json

    if not data[:4096].lstrip().startswith(b"{"):
        return None
    path = field.split(".") if "." in field and f'"{field}"'.encode() not in data else [field]
    record_type = pa.large_string()
    for name in reversed(path):
        record_type = pa.struct([(name, record_type)])
    texts = pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, (1 << 31) - 1)),
        pyarrow.json.ParseOptions(pa.schema(list(record_type)), unexpected_field_behavior="ignore"),
    ).column(0)
    for _ in path[1:]:
        (texts,) = texts.flatten()
    texts.validate(full=True)
    # Arrow also takes two records on a line, or one on several, which JSON Lines does not.
    lines = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")) + (not data.endswith(b"\n"))
    is_one_a_line = len(texts) == lines or len(texts) == sum(bool(line.strip()) for line in data.split(b"\n"))
    return texts if is_one_a_line and not texts.null_count else None
