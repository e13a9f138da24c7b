"""Text and JSON Lines.

A whole block is parsed at once, into an Arrow array. Python reads a line at a time: a block with a fault,
to name the line or to skip it; whole records; and everything, if Arrow is not installed.
"""

import functools
import io
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from gputok.corpus import records
from gputok.corpus.fields import BadRecord, NotUtf8, decode_utf8, load_json
from gputok.corpus.kinds import JSON_LINES, TEXT, InputFile, Part, has_arrow, open_bytes
from gputok.corpus.manifest import DEFAULT_FIELD, Options
from gputok.corpus.readers.json_field import PADDING, field_texts
from gputok.corpus.records import Block, Numbering, RecordJob
from gputok.formats.checks import BOM

Bytes = TypeVar("Bytes", bytes, bytearray)


def checked(file: InputFile, options: Options) -> InputFile:
    def parsed(line: bytes) -> object:
        try:
            return load_json(line.decode("utf-8-sig", "replace"), exact_numbers=False)
        except BadRecord as problem:
            return problem

    if file.kind == JSON_LINES:
        with open_bytes(file) as (stream, _):
            lines = enumerate(stream, 1)
            first = ((number, parsed(line)) for number, line in lines if line.removeprefix(BOM).strip())
            records.check_first_records(first, Numbering(file.path, "line"), options)
    return file


def read(part: Part, options: Options) -> Iterator[RecordJob]:
    if part.file.kind == TEXT and not options.lines:
        with open_bytes(part.file) as (stream, _):
            whole = stream.read()
        if whole.removeprefix(BOM):
            yield RecordJob(functools.partial(_parse_whole_file, whole, part.file), part.size)
        return
    for data, start, bytes_read in _blocks_of_lines(part, records.block_bytes(options)):
        data += PADDING  # Blank lines, which are no records.
        yield RecordJob(functools.partial(_parse_block, data, start, part.file), bytes_read)


def _blocks_of_lines(part: Part, size: int) -> Iterator[tuple[bytearray, int, int]]:
    """Whole lines, the byte at which they start, and how many bytes of the part have been read.

    A part begins and ends after an LF. Within it, a block of text may also end after a lone CR.
    """
    stop = 1 << 62 if part.stop is None else part.stop
    size = min(size, 8 * part.file.size + 1024)  # Clearing a whole block for each small file would be slow.
    with open_bytes(part.file) as (stream, bytes_read):
        at = stream.seek(part.start - 1) if part.start else 0
        while part.start and at < stop and (data := stream.readline(size)):
            at += len(data)  # This line started in the part before.
            if data.endswith(b"\n"):
                break
        start, rest = at, bytearray()  # What has been read of the next line.
        while at < stop:
            # A long line doubles what is read, so that it is copied only a few times.
            block = bytearray(len(rest) + min(max(size, len(rest)), stop - at))
            block[: len(rest)] = rest
            if not (count := stream.readinto(memoryview(block)[len(rest) :])):
                break
            at, end = at + count, len(rest) + count
            cut = block.rfind(b"\n", 0, end) + 1
            if part.file.kind == TEXT:
                cut = max(cut, block.rfind(b"\r", cut, end - 1) + 1)  # A final CR may be half of a CRLF.
            rest = block[cut:end]
            del block[cut:]
            if block:
                yield block, start, bytes_read() - part.start
                start += cut
            if at == stop and rest:  # The line goes on in the next part.
                stop += _length_of_line(stream, max(size, len(rest)))
        if rest:
            yield rest, start, part.size


def _length_of_line(stream: io.BufferedReader, most: int) -> int:
    """Of what is left of it, up to `most`. The stream stays where it is."""
    length = len(stream.readline(most))
    stream.seek(-length, io.SEEK_CUR)
    return length


def _split_lines(data: bytearray, file: InputFile) -> list[bytearray]:
    """In text a lone CR ends a line, as it does for Python. In JSON it is only white space."""
    return data.splitlines() if file.kind == TEXT else data.removesuffix(b"\n").split(b"\n")


def _without_boms(data: Bytes, file: InputFile) -> Bytes:
    """Files that were joined with `cat` can have one at the start of any line."""
    data = data[len(BOM) :] if data.startswith(BOM) else data
    if file.kind == TEXT and not data.isascii():
        return data.replace(b"\n" + BOM, b"\n").replace(b"\r" + BOM, b"\r")
    return data


def _parse_whole_file(data: bytes, file: InputFile, options: Options) -> Block:
    try:
        text = _without_boms(data, file).decode()
    except UnicodeDecodeError as error:
        if options.skip_bad:
            return Block([], gaps=[0], skipped=1)
        line = len(error.object[: error.start + 1].splitlines())
        raise records.bad_record(f"{file.path}, line {line}", NotUtf8(), is_rare=False) from None
    record = {options.field or DEFAULT_FIELD: text}
    return records.collect([(1, record)], dict, Numbering(file.path, "line"), options)


def _parse_block(data: bytearray, start: int, file: InputFile, options: Options) -> Block:
    data = _without_boms(data, file)
    is_whole = records.needs_whole_records(options)
    if not is_whole and has_arrow() and (texts := _parse_at_once(data, file, options)) is not None:
        return Block(texts)

    def parse(line: bytearray) -> object:
        text = decode_utf8(line)
        return {options.field or DEFAULT_FIELD: text} if file.kind == TEXT else load_json(text, is_whole)

    lines = (line.removeprefix(BOM) for line in _split_lines(data, file))
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return records.collect(numbered, parse, functools.partial(_place, file, start), options)


def _place(file: InputFile, start: int, number: int) -> str:
    """Of a line of the block at `start`. Lines are not counted as they pass, so this reads the file again."""
    blocks = _blocks_of_lines(Part(file, 0, start), records.BLOCK_BYTES)
    before = (block[: max(start - at, 0)] for block, at, _ in blocks)
    return f"{file.path}, line {sum(len(_split_lines(block, file)) for block in before if block) + number}"


def _parse_at_once(data: bytearray, file: InputFile, options: Options) -> Any:
    """The texts as an Arrow array, or None if anything is amiss."""
    import pyarrow as pa

    def strings(text: object, offsets: np.ndarray) -> pa.Array:
        return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))

    if file.kind == JSON_LINES:
        found = field_texts(data, options.field or DEFAULT_FIELD)
        return found and strings(*found)

    import pyarrow.compute as pc

    block = strings(data.replace(b"\r", b"\n"), np.array([0, len(data)]))
    try:
        block.validate(full=True)
    except pa.ArrowInvalid:
        return None
    lines = pc.split_pattern(block, "\n").flatten()
    return lines.filter(pc.not_equal(pc.ascii_trim_whitespace(lines), ""))
