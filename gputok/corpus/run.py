"""Tokenizes a corpus, or whatever of it an earlier run did not finish."""

import contextlib
import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import cast

from gputok.corpus import indexed
from gputok.corpus.encoding import text_options
from gputok.corpus.files import Choice, CorpusSource, find_files
from gputok.corpus.folder import check_same_run, earlier_manifest, finished_shards, locked
from gputok.corpus.kinds import InputFile
from gputok.corpus.manifest import (
    DEFAULT_FIELD,
    SHARD_BYTES,
    Identity,
    Manifest,
    Options,
    ShardEntry,
    Transform,
    write_manifest,
)
from gputok.corpus.plan import plan_shards
from gputok.corpus.shard import Made, check_special_tokens, make_shards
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
from gputok.formats.fingerprint import function_digest
from gputok.tokenizer import Tokenizer

# The manifest lists every shard, so saving it after each of many small ones would take quadratic
# time. It is saved again once the work since has taken this many times as long as saving did.
_WORK_PER_SAVE = 10


def tokenize_corpus(
    source: CorpusSource | Iterable[CorpusSource],
    out: StrPath,
    tok: Tokenizer | None = None,
    *,
    field: str | None = None,
    chat: bool = False,
    max_length: int | None = None,
    transform: Transform | None = None,
    split: str | None = None,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    lines: bool = False,
    quotes: bool | None = None,
    skip_bad: bool = False,
    shard_bytes: int = SHARD_BYTES,
    add_special_tokens: bool = True,
    split_special_tokens: bool | None = None,
    ray: str | None = None,
    ray_gpus: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> Manifest:
    """Writes `.bin` and `.idx` shards and `manifest.json` in `out`, and returns the manifest.

    `source` is a file, a folder, a glob or a `datasets.Dataset`, or several. `split`, `include` and
    `exclude` choose among the files of a folder or a glob. A document is a record's `field`, by default
    `text`; or a text file, or with `lines` each of its lines. With `chat`, a record is a conversation in
    one of the usual formats, `max_length` fits it by turns, and labels are stored too. `transform`
    first reshapes each record, or returns None to leave it out. `ray` is a cluster's address.
    `progress(done, total)` is told of bytes of input. Running it again does only what is missing.
    """
    check_installed("pyarrow", "corpus")
    if ray is not None:
        check_installed("ray", "ray")
    if tok is None:
        warnings.warn("No tokenizer was given, so the small embedded model is used.", stacklevel=2)
        tok = Tokenizer.default()
    _check_arguments(tok, field, chat, max_length, transform)
    folder = as_path(out).absolute()
    is_one = isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "with_format")
    sources = cast(
        list[CorpusSource], [source] if is_one or not isinstance(source, Iterable) else list(source)
    )
    include, exclude = ([given] if isinstance(given, str) else list(given) for given in (include, exclude))
    try:
        earlier = earlier_manifest(folder, tok)
        before = earlier["options"] if earlier else {}  # What the caller leaves open stays as it was.
        options = Options(
            field=(before.get("field") if chat else DEFAULT_FIELD) if field is None else field,
            lines=lines,
            skip_bad=skip_bad,
            shard_bytes=check_count("shard_bytes", shard_bytes, least=1),
            add_special_tokens=add_special_tokens,
            split_special_tokens=before.get("split_special_tokens", True)
            if split_special_tokens is None
            else split_special_tokens,
            chat=chat,
            quotes=before.get("quotes") if quotes is None else quotes,
            max_length=None if max_length is None else check_count("max_length", max_length, least=1),
            transform=transform,
        )
        files = find_files(sources, options, Choice(include, exclude, split), earlier)
        with locked(folder):
            run = _Run(folder, tok, files, options, progress)
            checks = split_special_tokens is None and not earlier
            return run.finish(
                run.make_here(checks) if ray is None else run.make_on_ray(ray, ray_gpus, checks)
            )
    except OSError as error:
        if isinstance(error, GputokError):
            raise
        raise StorageError(f"{error.filename or folder}: {error.strerror}.") from error


def _check_arguments(
    tok: Tokenizer, field: str | None, chat: bool, max_length: int | None, transform: Transform | None
) -> None:
    if not isinstance(tok, Tokenizer):
        raise InvalidTypeError(f"tok must be a gputok.Tokenizer, not {type(tok).__name__}.")
    if not isinstance(field, str | None):
        raise InvalidTypeError(
            f"field must be one name, not {field!r:.60}. To join several, pass transform=."
        )
    if transform is not None and not callable(transform):
        raise InvalidTypeError(f"transform must be a function of a record, not {type(transform).__name__}.")
    if max_length is not None and not chat:
        raise InvalidValueError("--max-length fits conversations, so it needs --chat. Text is stored whole.")
    if not (chat or tok.eos_token or tok.sep_token):
        raise InvalidValueError(
            "This tokenizer names no token to end documents with. Pass --eos-token, or assign eos_token."
        )


def _describe_tokenizer(tok: Tokenizer, options: Options) -> dict[str, object]:
    """All about it that decides what the shards hold."""
    described = {"fingerprint": tok.fingerprint, "vocab_size": len(tok)}
    if not options.chat:
        return described | {"empty_document": tok.encode("", **text_options(options))}
    template = function_digest(tok.chat_template) if callable(tok.chat_template) else tok.chat_template
    settings: list[object] = [template, tok.bos_token, tok.eos_token]
    if tok.chat_control_tokens is not None:
        settings.append(sorted(tok.chat_control_tokens))
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=dict).encode()).hexdigest()
    return described | {"chat_template": digest}


class _Run:
    """The shards that are still to be made, and the record of those that are finished."""

    def __init__(
        self,
        folder: Path,
        tok: Tokenizer,
        files: Sequence[InputFile],
        options: Options,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self.folder, self.tok, self.options, self.progress = folder, tok, options, progress
        self.identity: Identity = {
            "dtype": indexed.dtype_for(len(tok)),
            "tokenizer": _describe_tokenizer(tok, options),
            "options": options._asdict()
            | {"transform": options.transform and function_digest(options.transform)},
            "inputs": [file.identity() for file in files],
        }
        shards, self.finished = plan_shards(files, options), dict[int, ShardEntry]()
        if earlier := earlier_manifest(folder, tok):  # It is read again, now that no other run can change it.
            check_same_run(folder, earlier, self.identity, files)
            self.finished = finished_shards(folder, earlier, shards, options)
        self.todo = {number: parts for number, parts in enumerate(shards) if number not in self.finished}
        self.sizes = [sum(part.size for part in parts) for parts in shards]
        self.total_bytes = sum(self.sizes)
        self.bytes_done = self.total_bytes - sum(self.sizes[number] for number in self.todo)

    def make_here(self, checks_special_tokens: bool) -> Made:
        return make_shards(
            self.tok, self.options, self.folder, self.todo, self._advance, checks_special_tokens
        )

    def make_on_ray(self, address: str, use_gpus: bool, checks_special_tokens: bool) -> Made:
        from gputok.corpus.cluster import make_shards_on_ray

        if checks_special_tokens:
            check_special_tokens(self.tok, self.options, self.todo)
        if self.todo:
            yield from make_shards_on_ray(address, self.tok, use_gpus, self.options, self.folder, self.todo)

    def finish(self, made: Made) -> Manifest:
        """Records the shards as they are made, and returns the final manifest."""
        self._save()
        self._advance(0)
        bytes_finished = self.bytes_done
        try:
            with contextlib.closing(made):
                for number, entry in made:
                    self.finished[number] = entry
                    if time.monotonic() >= self.next_save:
                        self._save()
                    bytes_finished += self.sizes[number]
                    self._advance(bytes_finished - self.bytes_done)
        except BaseException:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                self._save()
            raise
        if not (manifest := self._save())["complete"]:
            raise FormatError(self._why_nothing_is_left(manifest))
        return manifest

    def _why_nothing_is_left(self, manifest: Manifest) -> str:
        inputs = manifest["inputs"]
        causes = (
            (manifest["skipped"], "are bad, or are not UTF-8 (to see why, run without --skip-bad)"),
            (manifest["too_long"], f"cannot be fitted into --max-length {self.options.max_length}"),
            (manifest["filtered"], "are left out by transform"),
        )
        listed = "; ".join(f"{count:,} {cause}" for count, cause in causes if count)
        others = " and the other inputs" * (len(inputs) > 1)
        return f"Every record of {inputs[0]['path']}{others} gave no document: {listed}."

    def _save(self) -> Manifest:
        """A corpus whose every record was left out is never complete."""
        start, shards = time.monotonic(), list(self.finished.values())
        has_records = any(part["records"] for shard in shards for part in shard["parts"])
        is_whole = len(shards) == len(self.sizes) and has_records == any(
            shard["documents"] for shard in shards
        )
        manifest = write_manifest(self.folder, self.identity, shards, is_whole)
        self.next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - start)
        return manifest

    def _advance(self, size: int) -> None:
        self.bytes_done += size
        if self.progress:
            self.progress(self.bytes_done, self.total_bytes)
