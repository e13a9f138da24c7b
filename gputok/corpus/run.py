"""Tokenizes a corpus, or whatever of it an earlier run did not finish."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from gputok.corpus import indexed
from gputok.corpus.files import find_files, plan_shards
from gputok.corpus.manifest import DRAFTS, MANIFEST, Options, read_manifest, shard_name, write_manifest
from gputok.errors import (
    GputokError,
    InvalidTypeError,
    InvalidValueError,
    StorageError,
    check_count,
    check_installed,
)
from gputok.formats.checks import StrPath, as_path, field
from gputok.tokenizer import Tokenizer

SHARD_BYTES = 1 << 28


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
) -> dict[str, Any]:
    """Writes `.bin` and `.idx` shards and `manifest.json` in `out`, and returns the manifest.

    `inputs` are files, folders and globs. A JSON Lines record or a Parquet row is a document, and
    so is a text file; or, with `lines`, each of its lines. `ray` is a cluster's address.
    `progress(done, total)` is told of bytes of input. Running it again does only what is missing.
    """
    check_installed("pyarrow", "corpus")
    if not isinstance(tok, Tokenizer):
        raise InvalidTypeError(f"tok must be a gputok.Tokenizer, not {type(tok).__name__}.")
    if ray is not None:
        check_installed("ray", "ray")
    options = Options(
        field,
        lines,
        skip_bad,
        check_count("shard_bytes", shard_bytes, least=1),
        add_special_tokens,
        split_special_tokens,
    )
    folder = as_path(out).absolute()
    try:
        return _run(
            [inputs] if isinstance(inputs, str | os.PathLike) else inputs,
            folder,
            tok,
            options,
            ray,
            ray_gpus,
            progress or (lambda done, total: None),
        )
    except OSError as error:
        if isinstance(error, GputokError):
            raise
        raise StorageError(f"{error.filename or folder}: {error.strerror}.") from error


def _run(
    inputs: Iterable[StrPath],
    folder: Path,
    tok: Tokenizer,
    options: Options,
    address: str | None,
    use_gpus: bool,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    from gputok.corpus.reading import check_field
    from gputok.corpus.shard import encoding_options, make_shard

    files, ignored = find_files(inputs, folder)
    if ignored:
        warnings.warn(f"Left out {len(ignored)} files of unknown kinds, such as {ignored[0]}.", stacklevel=3)
    for file in files:
        if file.kind != "text" and check_field(file, options.field):
            break
    shards = plan_shards(files, options.shard_bytes, options.lines)
    template = tok.encode("", **encoding_options(options))
    identity = {
        "dtype": indexed.dtype_for(len(tok)),
        "tokenizer": {"fingerprint": tok.fingerprint, "vocab_size": len(tok), "empty_document": template},
        "options": options._asdict(),
        "inputs": [file._asdict() for file in files],
    }
    with _locked(folder):
        finished = _finished_shards(folder, identity)
        manifest = write_manifest(folder, identity, list(finished.values()), len(shards))
        todo = {number: parts for number, parts in enumerate(shards) if shard_name(number) not in finished}
        sizes = [sum(part.size for part in parts) for parts in shards]
        total = sum(sizes)
        done = reported = total - sum(sizes[number] for number in todo)

        def advance(amount: int) -> None:
            nonlocal reported
            reported += amount
            progress(reported, total)

        advance(0)
        made: Any = ((k, make_shard(tok, options, folder, k, parts, advance)) for k, parts in todo.items())
        if address is not None and todo:
            from gputok.corpus.cluster import make_shards_on_ray

            made = make_shards_on_ray(address, tok, use_gpus, options, folder, todo)
        with contextlib.closing(made):
            for number, entry in made:
                finished[entry["name"]], done = entry, done + sizes[number]
                manifest = write_manifest(folder, identity, list(finished.values()), len(shards))
                advance(done - reported)
    return manifest


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps a second run out, and clears away the drafts of any process that was killed."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(f"Another run is writing to {folder}.") from None
            except OSError:
                pass  # Some network file systems have no locks.
        _remove_drafts(folder)
        stack.callback(_remove_drafts, folder)
        yield


def _remove_drafts(folder: Path) -> None:
    for draft in folder.glob(DRAFTS):
        draft.unlink(missing_ok=True)


def _finished_shards(folder: Path, identity: dict[str, Any]) -> dict[str, dict[str, Any]]:
    if not (folder / MANIFEST).exists():
        if any(folder.glob("shard-*.bin")):
            raise InvalidValueError(f"{folder} has shards but no manifest. Use another folder.")
        return {}
    manifest = read_manifest(folder)
    if not manifest["shards"] and not any(folder.glob("shard-*.bin")):
        return {}
    # A run that a bad record stopped may go on past it: the finished shards had none to skip.
    if not manifest.get("complete") and identity["options"]["skip_bad"]:
        manifest["options"] = field(manifest, "options", dict) | {"skip_bad": True}
    for name in ("tokenizer", "options", "inputs"):
        if manifest.get(name) != identity[name]:
            raise InvalidValueError(
                f"{folder} was started with different "
                f"{name if name != 'tokenizer' else 'tokenizer settings'} "
                f"({_difference(manifest.get(name), identity[name])}). Use another folder, or empty this one."
            )

    def is_there(name: str, size: int) -> bool:
        return (folder / name).is_file() and (folder / name).stat().st_size == size

    return {
        shard["name"]: shard
        for shard in manifest["shards"]
        if all(is_there(name, file["size"]) for name, file in shard["files"].items())
    }


def _difference(before: Any, now: Any) -> str:
    if isinstance(now, dict):
        key = next((key for key in now if key not in before or before[key] != now[key]), None)
        return f"{key} was {before.get(key)!r}, and is {now.get(key)!r}"
    changed = [file["path"] for file in now if file not in before] + [
        file["path"] for file in before if file not in now
    ]
    return f"{changed[0]} is new, changed or gone" if changed else "they are in another order"
