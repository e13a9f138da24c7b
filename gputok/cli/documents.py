"""Users' texts as Python strings, for the commands that do not make shards."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gputok.cli.common import plain_warnings
from gputok.corpus.files import Choice, find_files
from gputok.corpus.kinds import Part, describe
from gputok.corpus.manifest import Options
from gputok.corpus.reading import checked, read_part
from gputok.corpus.records import SKIP_HINT
from gputok.corpus.splits import ALL
from gputok.errors import FormatError

_BATCH_TEXTS = 1024


def documents(
    inputs: Iterable[Path],
    field: str,
    lines: bool = True,
    quotes: bool | None = None,
    skip_bad: bool | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> Iterator[list[str]]:
    """The texts of anything that `gputok corpus` reads, in batches.

    A file of no known kind is plain text. Only Parquet, Arrow and zstd need the `corpus` extra.
    `skip_bad` is None for a command that has no such flag, so that no error suggests it.
    """
    options = Options(field, lines=lines, skip_bad=bool(skip_bad), quotes=quotes)
    try:
        for given in inputs:
            with plain_warnings():
                if given.is_file():
                    files = [checked(describe(given), options)]
                else:
                    files = find_files([given], options, Choice(include, exclude, ALL))
            skipped = 0
            for job in (job for file in files for job in read_part(Part(file), options)):
                block = job.parse(options)
                skipped += block.skipped
                for start in range(0, len(block.documents), _BATCH_TEXTS):
                    texts = block.documents[start : start + _BATCH_TEXTS]
                    yield texts if isinstance(texts, list) else texts.to_pylist()
            if skipped:
                with plain_warnings():
                    warnings.warn(f"Skipped {skipped:,} bad records in {given}.", stacklevel=1)
    except FormatError as error:
        raise FormatError(str(error).removesuffix(SKIP_HINT if skip_bad is None else "")) from None
