"""Divides files into shards. Resuming relies on the division, so it depends on nothing else."""

from collections.abc import Iterable, Iterator

from gputok.corpus.kinds import JSON_LINES, PARQUET, TEXT, InputFile, Part
from gputok.corpus.manifest import Options


def plan_shards(files: Iterable[InputFile], options: Options) -> list[list[Part]]:
    """Small files share a shard. Large ones are divided, unless they can only be read from the start."""
    shards: list[list[Part]] = []
    size = 0
    for part in (part for file in files for part in _parts(file, options)):
        if size + part.size > options.shard_bytes or not shards:
            shards.append([])
            size = 0
        size += part.size
        if shards[-1] and shards[-1][-1].file is part.file:  # Neighbours are read in one go.
            before = shards[-1].pop()
            part = part._replace(start=before.start, size=before.size + part.size)
        shards[-1].append(part)
    return shards


def _parts(file: InputFile, options: Options) -> Iterator[Part]:
    if file.kind == PARQUET:
        from gputok.corpus.readers.columnar import parquet_metadata  # It needs pyarrow.

        metadata = parquet_metadata(file)
        for number in range(metadata.num_row_groups):
            share = metadata.row_group(number).num_rows / max(metadata.num_rows, 1)
            yield Part(file, number, number + 1, int(file.size * share))
    elif file.dataset is not None:
        rows = len(file.dataset)
        step = max(options.shard_bytes * rows // max(file.size, 1), 1)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield Part(file, start, stop, file.size * (stop - start) // rows)
    elif not file.codec and (file.kind == JSON_LINES or (file.kind == TEXT and options.lines)):
        for start in range(0, file.size, options.shard_bytes):
            yield Part(file, start, start + options.shard_bytes, min(options.shard_bytes, file.size - start))
    else:
        yield Part(file, 0, None, file.size)
