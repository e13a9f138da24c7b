"""Makes shards. The stages overlap, from one shard into the next, and few blocks are in memory at once:

read and unpack (a thread) -> parse (several) -> tokenize (all of torch's) -> write (the caller's)

Conversations are parsed and tokenized by worker processes.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from gputok.backends.devices import background_work
from gputok.corpus import indexed, records
from gputok.corpus.conversations import Completion
from gputok.corpus.encoding import Encoded, encode_block
from gputok.corpus.kinds import Part, has_changed
from gputok.corpus.manifest import (
    FileEntry,
    Options,
    PartEntry,
    ShardEntry,
    shard_name,
    total_counts,
    writing,
)
from gputok.corpus.reading import read_part
from gputok.corpus.records import Block, RecordJob
from gputok.corpus.special_tokens import SAMPLED_DOCUMENTS, check_few_spell_special_tokens
from gputok.corpus.workers import Workers, can_fork
from gputok.errors import InvalidValueError, StorageError
from gputok.runtime.background import ahead, map_in_threads
from gputok.tokenizer import Tokenizer

Plan = Mapping[int, Sequence[Part]]  # The parts of each shard, by its number.
Made = Generator[tuple[int, ShardEntry], None, None]  # Each shard's number and entry, as it is finished.
Progress = Callable[[int], None]  # Takes bytes of input that have been finished with.

_MOST_PARSERS = 16
_SENT_AT_ONCE = 1 << 22
_BYTES_SAMPLED = 1 << 24  # Of input. If the first documents are longer, fewer are looked at.


class _Step(NamedTuple):
    """How far a block takes the run."""

    size: int  # In bytes of input.
    ends_part: bool


class _Task(NamedTuple):
    block: Block | Callable[[Options], Block]  # Or the function that parses it.
    step: _Step

    def parsed(self, options: Options) -> tuple[Block, _Step]:
        return (self.block if isinstance(self.block, Block) else self.block(options)), self.step


def make_shards(
    tok: Tokenizer,
    options: Options,
    folder: Path,
    plan: Plan,
    progress: Progress | None = None,
    checks_special_tokens: bool = False,
) -> Made:
    parts, threads = [part for parts in plan.values() for part in parts], torch.get_num_threads()
    tasks = _tasks(parts, options)
    if checks_special_tokens:
        tasks = _after_checking_special_tokens(tok, tasks, options)
    with contextlib.ExitStack() as stack:
        processes = min(threads, sum(part.size for part in parts) // records.block_bytes(options))
        if options.chat and processes > 1 and can_fork():
            workers = Workers(functools.partial(_encode, tok.to("cpu"), options), processes)
            encoded = stack.enter_context(contextlib.closing(workers)).map(tasks)
        else:
            encoded = _encode_in_threads(tok, options, tasks)
        blocks = stack.enter_context(contextlib.closing(ahead(encoded, tok.device)))
        for number, own in plan.items():
            writer = _Writer(folder, shard_name(number), indexed.dtype_for(len(tok)))
            yield number, writer.write(own, blocks, options.chat, progress)


def check_special_tokens(tok: Tokenizer, options: Options, plan: Plan) -> None:
    """For a run whose shards are made elsewhere."""
    tasks = _tasks([part for parts in plan.values() for part in parts], options)
    with contextlib.closing(_after_checking_special_tokens(tok, tasks, options)) as checked:
        next(checked, None)


def _tasks(parts: Sequence[Part], options: Options) -> Generator[_Task, None, None]:
    """Each part has at least one. A transform runs here, so that it sees each record once and in order."""
    for part in parts:
        done, jobs = 0, read_part(part, options)
        first = next(jobs, RecordJob(_no_records, part.size))
        for job, following in pairwise(chain([first], jobs, [None])):
            assert job
            if following is None and has_changed(part.file):
                raise StorageError(f"{part.file.path} changed while it was being read.")
            reached = part.size if following is None else min(max(job.bytes_read, done), part.size)
            yield _Task(
                job.parse(options) if options.transform else job.parse, _Step(reached - done, not following)
            )
            done = reached


def _no_records(options: Options) -> Block:
    return Block([])


def _after_checking_special_tokens(
    tok: Tokenizer, tasks: Iterator[_Task], options: Options
) -> Generator[_Task, None, None]:
    """The same tasks, once the first documents have been looked at. Messages always stay text."""
    first: list[_Task] = []
    texts: list[str] = []
    documents = size = 0
    for task in tasks:
        block, step = task.parsed(options)
        first.append(_Task(block, step))
        sample = block.documents[: SAMPLED_DOCUMENTS - documents]
        for document in sample if isinstance(sample, list) else sample.to_pylist():
            texts += ["".join(document)] if isinstance(document, str | Completion) else []
        documents, size = documents + len(sample), size + step.size
        if documents == SAMPLED_DOCUMENTS or size > _BYTES_SAMPLED:
            break
    with background_work(tok.device):
        check_few_spell_special_tokens(tok, texts)
    while first:
        yield first.pop(0)
    yield from tasks


def _encode(tok: Tokenizer, options: Options, task: _Task) -> tuple[Encoded, _Step]:
    block, step = task.parsed(options)
    return encode_block(tok, block, options), step


def _encode_in_threads(
    tok: Tokenizer, options: Options, tasks: Iterator[_Task]
) -> Generator[tuple[Encoded, _Step], None, None]:
    parsers = min(torch.get_num_threads(), _MOST_PARSERS)
    with (
        background_work(tok.device),
        contextlib.closing(ahead(tasks, tok.device)) as read,
        contextlib.closing(map_in_threads(lambda task: task.parsed(options), read, parsers)) as blocks,
    ):
        for block, step in blocks:
            yield encode_block(tok, block, options), step


class _Output:
    """A file that is being written, and its checksum so far."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum, self.sent = file, hashlib.sha256(), 0

    def write(self, data: bytes | memoryview) -> None:
        self.checksum.update(data)
        self.file.write(data)
        if (size := self.file.tell()) - self.sent >= _SENT_AT_ONCE and hasattr(os, "posix_fadvise"):
            # This starts new pages on their way to the disk, so that the shard's end need not wait for all.
            os.posix_fadvise(self.file.fileno(), self.sent, size - self.sent, os.POSIX_FADV_DONTNEED)
            self.sent = size

    def finish(self) -> FileEntry:
        self.file.flush()
        return {"size": self.file.tell(), "sha256": self.checksum.hexdigest()}


class _Writer(NamedTuple):
    folder: Path
    name: str
    dtype: str

    def write(
        self,
        parts: Sequence[Part],
        blocks: Iterator[tuple[Encoded, _Step]],
        has_mask: bool,
        progress: Progress | None,
    ) -> ShardEntry:
        """Takes the blocks of these parts. No file is written before it has something to hold."""
        counts, entries = total_counts([]), []
        with contextlib.ExitStack() as stack:
            outputs: dict[str, _Output] = {}

            def output(suffix: str) -> _Output:
                if suffix not in outputs:
                    outputs[suffix] = _Output(
                        stack.enter_context(writing(self.folder / f"{self.name}{suffix}"))
                    )
                return outputs[suffix]

            output(".idx")  # It is opened first so that it is renamed last: a shard that has one is whole.
            lengths = stack.enter_context(tempfile.TemporaryFile(dir=self.folder, prefix="."))
            for part in parts:
                entry: PartEntry = {"input": part.file.number, "records": 0, "documents": 0, "tokens": 0}
                entries.append(entry)
                for block, step in blocks:
                    if block.lengths.max(initial=0) >= 1 << 31:
                        raise InvalidValueError(
                            "A document has over 2**31 tokens, which the format cannot index."
                        )
                    output(".bin").write(block.ids.astype(self.dtype, copy=False).data)
                    if block.mask is not None:
                        output(".mask").write(block.mask.data)
                    if len(block.gaps):
                        output(indexed.GAPS).write((counts["documents"] + block.gaps).astype("<i8").data)
                    lengths.write(block.lengths.astype("<i4").data)
                    counts = total_counts([counts, block.counts()])
                    entry["records"] += len(block.lengths) + len(block.gaps)
                    entry["documents"] += len(block.lengths)
                    entry["tokens"] += len(block.ids)
                    if progress:
                        progress(step.size)
                    if step.ends_part:
                        break
            for data in indexed.index_bytes(lengths, counts["documents"], self.dtype):
                outputs[".idx"].write(data)
            files = {f"{self.name}{suffix}": outputs[suffix].finish() for suffix in sorted(outputs)}
        while files and not counts["documents"]:  # Other readers cannot map an empty file.
            (self.folder / files.popitem()[0]).unlink()
        return {"name": self.name, **counts, "parts": entries, "files": files}
