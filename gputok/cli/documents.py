"""Users' texts as Python strings, for the commands that do not make shards."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from gputok.cli.common import plain_warnings
from gputok.corpus.files import find_files
from gputok.corpus.kinds import CSV, TEXT, TSV, InputFile, Part, describe
from gputok.corpus.manifest import Options
from gputok.corpus.reading import checked, read_part
from gputok.corpus.records import SKIP_HINT, MissingField
from gputok.errors import FormatError

_BATCH_TEXTS = 1024


def documents(inputs: Iterable[Path], field: str) -> Iterator[list[str]]:
    """The texts of anything that `gputok corpus --lines` reads, in batches.

    A file of no known kind has a text a line. Only Parquet, Arrow and zstd need pyarrow.
    """
    options = Options(field, lines=True)
    try:
        for given in inputs:
            with plain_warnings():
                files = [_named_file(given, options)] if given.is_file() else find_files([given], options)
            for job in (job for file in files for job in read_part(Part(file), options)):
                block = job.parse().documents
                for start in range(0, len(block), _BATCH_TEXTS):
                    texts = block[start : start + _BATCH_TEXTS]
                    yield texts if isinstance(texts, list) else texts.to_pylist()
    except FormatError as error:
        raise FormatError(str(error).removesuffix(SKIP_HINT)) from None  # These commands have no such flag.


def _named_file(path: Path, options: Options) -> InputFile:
    file = describe(path)
    try:
        return checked(file, options)
    except MissingField as error:
        if file.kind not in (CSV, TSV) or options.field != Options().field:
            raise
        warnings.warn(f"{error} Until then, each line is a text.", stacklevel=1)
        return checked(file._replace(kind=TEXT), options)
