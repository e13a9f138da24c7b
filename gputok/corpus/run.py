"""Tokenizes a corpus, or whatever of it an earlier run did not finish."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

from gputok.corpus import indexed
from gputok.corpus.encoding import text_options
from gputok.corpus.files import find_files
from gputok.corpus.folder import earlier_manifest, finished_shards, locked
from gputok.corpus.kinds import InputFile
from gputok.corpus.manifest import SHARD_BYTES, Options, shard_name, write_manifest
from gputok.corpus.plan import plan_shards
from gputok.corpus.shard import make_shard
from gputok.errors import (
    FormatError,
    GputokError,
    InvalidTypeError,
    InvalidValueError,
    StorageError,
    check_count,
    check_installed,
)
from gputok.formats.checks import StrPath, as_path
from gputok.tokenizer import Tokenizer

# The manifest lists every shard, so saving it after each of many small ones would take quadratic
# time. It is saved again once the work since has taken this many times as long as saving did.
_WORK_PER_SAVE = 10


def tokenize_corpus(
    inputs: StrPath | Iterable[StrPath],
    out: StrPath,
    tok: Tokenizer,
    *,
    field: str = "text",
    lines: bool = False,
    skip_bad: bool = False,
    shard_bytes: int = SHARD_BYTES,
    add_special_tokens: bool = True,
    split_special_tokens: bool | None = None,
    ray: str | None = None,
    ray_gpus: bool = True,
    progress: Callable[[int, int], None] | None = None,
    chat: bool = False,
    quotes: bool = True,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
) -> dict[str, Any]:
    """Writes `.bin` and `.idx` shards and `manifest.json` in `out`, and returns the manifest.

    `inputs` are files, folders and globs; `include` and `exclude` are patterns that choose among the
    files of the last two. A record or a row is a document, and so is a text file; or, with `lines`,
    each of its lines. With `chat`, the field holds messages, and the assistant's labels are stored.
    `quotes=False` is for CSV or TSV in which quotes are only text. `ray` is a cluster's address.
    `progress(done, total)` is told of bytes of input. Running it again does only what is missing.
    """
    check_installed("pyarrow", "corpus")
    if ray is not None:
        check_installed("ray", "ray")
    shard_bytes = check_count("shard_bytes", shard_bytes, least=1)
    options = Options(
        field, lines, skip_bad, shard_bytes, add_special_tokens, split_special_tokens, chat, quotes
    )
    folder, tokenizer = as_path(out).absolute(), _describe_tokenizer(tok, options)
    try:
        files = find_files(
            _one_or_many(inputs),
            options,
            folder,
            _one_or_many(include),
            _one_or_many(exclude),
            _version_1_inputs(folder),
        )
        with locked(folder):
            run = _Run(folder, tok, tokenizer, files, options, progress)
            manifest = run.finish(run.make_here() if ray is None else run.make_on_ray(ray, ray_gpus))
    except OSError as error:
        if isinstance(error, GputokError):
            raise
        raise StorageError(f"{error.filename or folder}: {error.strerror}.") from error
    if manifest["skipped"] and not manifest["documents"]:
        raise FormatError(
            f"Every record of {files[0].path}{' and the other inputs' * (len(files) > 1)} is bad, or is "
            "not UTF-8. To see why, run without --skip-bad."
        )
    return manifest


def _one_or_many(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def _describe_tokenizer(tok: Tokenizer, options: Options) -> dict[str, Any]:
    """All about it that decides what the shards hold."""
    if not isinstance(tok, Tokenizer):
        raise InvalidTypeError(f"tok must be a gputok.Tokenizer, not {type(tok).__name__}.")
    described = {"fingerprint": tok.fingerprint, "vocab_size": len(tok)}
    if not options.chat:
        return described | {"empty_document": tok.encode("", **text_options(options))}
    if not tok.chat_template:
        raise InvalidValueError("This tokenizer has no chat template. Assign one, or pass --chat-template.")
    if options.split_special_tokens is False:
        raise InvalidValueError("With --chat, special tokens in a message are always kept as text.")
    template = json.dumps([tok.chat_template, tok.bos_token, tok.eos_token], sort_keys=True, default=dict)
    return described | {"chat_template": hashlib.sha256(template.encode()).hexdigest()}


def _version_1_inputs(folder: Path) -> set[str] | None:
    manifest = earlier_manifest(folder)
    if not manifest or manifest["version"] != 1:
        return None
    return {file["path"] for file in manifest.get("inputs", ())}


Made = Generator[tuple[int, dict[str, Any]], None, None]  # Each shard's number and its entry.


class _Run:
    """The shards that are still to be made, and the record of those that are finished."""

    def __init__(
        self,
        folder: Path,
        tok: Tokenizer,
        tokenizer: dict[str, Any],
        files: Sequence[InputFile],
        options: Options,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self.folder, self.tok, self.options, self.progress = folder, tok, options, progress
        is_plain = not options.chat and options.quotes and all(file.fits_version_1 for file in files)
        self.version = 1 if is_plain else 2
        self.identity = {
            "dtype": indexed.dtype_for(len(tok)),
            "tokenizer": tokenizer,
            "options": options.as_stored(self.version),
            "inputs": [file.identity() for file in files],
        }
        self.finished = finished_shards(folder, self.version, self.identity)
        shards = plan_shards(files, options)
        self.todo = {k: parts for k, parts in enumerate(shards) if shard_name(k) not in self.finished}
        self.sizes = [sum(part.size for part in parts) for parts in shards]
        self.total_bytes = sum(self.sizes)
        self.bytes_done = self.total_bytes - sum(self.sizes[number] for number in self.todo)

    def make_here(self) -> Made:
        for number, parts in self.todo.items():
            yield number, make_shard(self.tok, self.options, self.folder, number, parts, self._advance)

    def make_on_ray(self, address: str, use_gpus: bool) -> Made:
        from gputok.corpus.cluster import make_shards_on_ray

        if self.todo:
            yield from make_shards_on_ray(address, self.tok, use_gpus, self.options, self.folder, self.todo)

    def finish(self, made: Made) -> dict[str, Any]:
        """Records the shards as they are made, and returns the final manifest."""
        self._save()
        self._advance(0)
        bytes_finished = self.bytes_done
        try:
            with contextlib.closing(made):
                for number, entry in made:
                    self.finished[entry["name"]] = entry
                    if time.monotonic() >= self.next_save:
                        self._save()
                    bytes_finished += self.sizes[number]
                    self._advance(bytes_finished - self.bytes_done)
        except BaseException:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                self._save()
            raise
        return self._save()

    def _save(self) -> dict[str, Any]:
        start, shards = time.monotonic(), list(self.finished.values())
        manifest = write_manifest(self.folder, self.version, self.identity, shards, len(self.sizes))
        self.next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - start)
        return manifest

    def _advance(self, size: int) -> None:
        self.bytes_done += size
        if self.progress:
            self.progress(self.bytes_done, self.total_bytes)
