"""Makes one shard. Its stages overlap, and only a few blocks are in memory at once:

read and unpack (a thread) -> parse (several) -> tokenize (all of torch's) -> write (the caller's)
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from gputok.corpus import indexed
from gputok.corpus.encoding import Encoded, encode_block
from gputok.corpus.kinds import Part, describe
from gputok.corpus.manifest import Options, shard_name, writing
from gputok.corpus.reading import read_part
from gputok.corpus.records import Block, Job
from gputok.errors import InvalidValueError, StorageError
from gputok.runtime.background import ahead, map_in_threads
from gputok.tokenizer import Tokenizer

Progress = Callable[[int], None]  # Takes bytes of input that have been finished with.
_MOST_PARSERS = 16


class _Output:
    """A file that is being written, and its checksum so far."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum = file, hashlib.sha256()

    def write(self, data: Any) -> None:
        self.file.write(data)
        self.checksum.update(data)

    def finish(self) -> dict[str, Any]:
        self.file.flush()
        return {"size": self.file.tell(), "sha256": self.checksum.hexdigest()}


def make_shard(
    tok: Tokenizer,
    options: Options,
    folder: Path,
    number: int,
    parts: Sequence[Part],
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Returns its entry for the manifest. A shard with no documents has no files."""
    name, dtype = shard_name(number), indexed.dtype_for(len(tok))
    counts = {"documents": 0, "tokens": 0, "skipped": 0}
    with contextlib.ExitStack() as stack:
        # The index is opened first so that it is renamed last: a shard that has one is whole.
        outputs = {
            suffix: _Output(stack.enter_context(writing(folder / f"{name}{suffix}")))
            for suffix in (".idx", ".bin", *[".mask"] * options.chat)
        }
        lengths = stack.enter_context(tempfile.TemporaryFile(dir=folder, prefix="."))
        blocks = ahead(_encoded_blocks(tok, parts, options), tok.device)
        for block, bytes_read in stack.enter_context(contextlib.closing(blocks)):
            if block.lengths.max(initial=0) >= 1 << 31:
                raise InvalidValueError("A document has over 2**31 tokens, which the format cannot index.")
            outputs[".bin"].write(block.ids.astype(dtype, copy=False).data)
            if block.mask is not None:
                outputs[".mask"].write(block.mask.data)
            lengths.write(block.lengths.astype("<i4").data)
            counts["documents"] += len(block.lengths)
            counts["tokens"] += len(block.ids)
            counts["skipped"] += block.skipped
            if progress:
                progress(bytes_read)
        for data in indexed.index_bytes(lengths, counts["documents"], dtype):
            outputs[".idx"].write(data)
        files = {f"{name}{suffix}": outputs[suffix].finish() for suffix in sorted(outputs)}
    if not counts["documents"]:  # Nothing can map an empty file.
        while files:
            (folder / files.popitem()[0]).unlink()
    return {"name": name, **counts, "files": files}


def _encoded_blocks(tok: Tokenizer, parts: Sequence[Part], options: Options) -> Iterator[tuple[Encoded, int]]:
    """Each with the bytes of input that it took."""

    def parse(item: tuple[Job, int]) -> tuple[Block, int]:
        return item[0].parse(), item[1]

    parsers = min(torch.get_num_threads(), _MOST_PARSERS)
    with (
        contextlib.closing(ahead(_jobs(parts, options), tok.device)) as jobs,
        contextlib.closing(map_in_threads(parse, jobs, parsers)) as blocks,
    ):
        for block, bytes_read in blocks:
            yield encode_block(tok, block, options), bytes_read


def _jobs(parts: Sequence[Part], options: Options) -> Iterator[tuple[Job, int]]:
    for part in parts:
        done = 0
        for job in read_part(part, options):
            reached = min(job.bytes_read, part.size)
            yield job, reached - done
            done = reached
        if describe(part.file.path).identity() != part.file.identity():
            raise StorageError(f"{part.file.path} changed while it was being read.")
