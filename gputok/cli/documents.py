"""Users' texts as Python strings, for the commands that hand them to another library."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from gputok.corpus.files import InputFile, describe, find_files, plan_shards
from gputok.corpus.manifest import Options
from gputok.corpus.records import BadRecord, parse_line
from gputok.errors import FormatError, check_installed
from gputok.formats.checks import BOM


def documents(inputs: Iterable[Path], field: str) -> Iterator[list[str]]:
    """In batches. A file of no known kind has a text a line. Only Parquet and zstd need pyarrow."""
    for given in inputs:
        for file in [describe(given)] if given.is_file() else find_files([given], None)[0]:
            if file.kind == "parquet" or file.codec == "zstd":
                check_installed("pyarrow", "corpus")
                from gputok.corpus.reading import read_part

                options = Options(field, True, False, 1 << 62, True, None)
                parts = (part for shard in plan_shards([file], options.shard_bytes, True) for part in shard)
                yield from (block.texts.to_pylist() for part in parts for block in read_part(part, options))
                continue
            texts = _lines(file, field)
            yield from iter(lambda: list(islice(texts, 1024)), [])  # noqa: B023


def _lines(file: InputFile, field: str) -> Iterator[str]:
    number = 0
    try:
        with (gzip.open if file.codec else open)(file.path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                if (line := line.removeprefix(BOM) if number == 1 else line).strip():
                    yield parse_line(line.removesuffix(b"\n"), file.kind == "jsonl", field)
    except (BadRecord, OSError, EOFError, zlib.error) as problem:
        raise FormatError(f"{file.path}, line {number}: {problem}.") from None
