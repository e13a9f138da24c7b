"""The output folder: keeping a second run out of it, and finding what an earlier run finished."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from gputok.corpus.indexed import GAPS, Shard
from gputok.corpus.kinds import JSON, InputFile, Part
from gputok.corpus.manifest import (
    MANIFEST,
    Identity,
    InputEntry,
    Manifest,
    Options,
    PartEntry,
    ShardEntry,
    read_manifest,
    shard_name,
    writing,
)
from gputok.corpus.reading import read_part
from gputok.corpus.special_tokens import splits_by_default
from gputok.errors import GputokError, InvalidValueError, StorageError
from gputok.tokenizer import Tokenizer

_LOCK = ".lock"
_DRAFTS = ".*.draft"  # As `atomic_writer` names them.


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second run out, and clears away the drafts of any process that was killed."""
    import filelock  # It takes a while to import.

    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
        except filelock.Timeout:
            raise StorageError(f"Another run is writing to {folder}.") from None
        except (OSError, NotImplementedError):
            pass  # Some network file systems have no locks.
        stack.callback(_remove_lock_file, folder)
        _remove_drafts(folder)
        stack.callback(_remove_drafts, folder)
        yield


def _remove_lock_file(folder: Path) -> None:
    """While it is still held, so that it is never another run's. On Windows filelock removes it."""
    with contextlib.suppress(OSError):
        (folder / _LOCK).unlink()


def _remove_drafts(folder: Path) -> None:
    for draft in folder.glob(_DRAFTS):
        draft.unlink(missing_ok=True)


def earlier_manifest(folder: Path, tok: Tokenizer) -> Manifest | None:
    """That of a run which left shards here, with today's options. With none, any run may start afresh."""
    has_shards = any(folder.glob("shard-*.bin"))
    if not (folder / MANIFEST).exists():
        if has_shards:
            raise InvalidValueError(f"{folder} has shards but no manifest. Use another folder.")
        return None
    manifest = read_manifest(folder)
    if manifest["version"] < 3:
        options = manifest["options"] = Options(quotes=True)._asdict() | manifest["options"]
        if options["split_special_tokens"] is None:
            options["split_special_tokens"] = options["chat"] or splits_by_default(tok)
    return manifest if has_shards or any(shard["documents"] for shard in manifest["shards"]) else None


def check_same_run(folder: Path, manifest: Manifest, identity: Identity, files: Sequence[InputFile]) -> None:
    """Raises if the earlier run's shards were made from anything else."""
    options = manifest["options"]
    # A run that a bad record stopped may go on past it: the finished shards had none to skip.
    if not manifest.get("complete") and identity["options"]["skip_bad"]:
        options = options | {"skip_bad": True}
    for words, difference in (
        ("options", _changed_setting(options, identity["options"])),
        ("tokenizer settings", _changed_setting(manifest.get("tokenizer", {}), identity["tokenizer"])),
        ("inputs", _changed_input(manifest["inputs"], identity["inputs"])),
    ):
        if difference:
            raise InvalidValueError(
                f"{folder} was started with different {words} ({difference}). "
                "Use another folder, or empty this one."
            )
    if manifest["version"] == 1 and any(file.kind == JSON for file in files):
        raise InvalidValueError(
            f"{folder} was made by an older gputok, which took every JSON file for JSON Lines. "
            "Use another folder, or empty this one."
        )


def _changed_setting(before: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    key = next((key for key in (*now, *before) if before.get(key) != now.get(key)), None)
    return key and f"{key} was {before.get(key)!r}, and is {now.get(key)!r}"


def _changed_input(before: Sequence[InputEntry], now: Sequence[InputEntry]) -> str | None:
    old, new = (
        [
            (file["path"], file.get("size"), file.get("modified_ns"), file.get("sample_sha256"))
            for file in files
        ]
        for files in (before, now)
    )
    if changed := set(old) ^ set(new):
        return f"{min(file[0] for file in changed)} is new, changed or gone"
    return None if old == new else "they are in another order"


def finished_shards(
    folder: Path, manifest: Manifest, plan: Sequence[Sequence[Part]], options: Options
) -> dict[int, ShardEntry]:
    """The entries of those whose files are all there, in today's format, by number."""

    def is_there(name: str, size: int) -> bool:
        return (folder / name).is_file() and (folder / name).stat().st_size == size

    by_name, finished = {shard["name"]: shard for shard in manifest["shards"]}, {}
    for number, parts in enumerate(plan):
        entry = by_name.get(shard_name(number))
        if not (entry and all(is_there(name, file["size"]) for name, file in entry["files"].items())):
            continue
        if current := entry if manifest["version"] >= 3 else _upgraded(folder, entry, parts, options):
            finished[number] = current
    return finished


def _upgraded(folder: Path, old: ShardEntry, parts: Sequence[Part], options: Options) -> ShardEntry | None:
    """Adds what versions 1 and 2 did not note. None if the shard has to be made again to learn that.

    If it has several inputs or skipped records, those are read again, but not tokenized.
    """
    sizes, gaps = [(old["documents"], old["documents"])], list[int]()  # Each part's records and documents.
    if len(parts) > 1 or old["skipped"]:
        sizes, documents = [], 0
        with contextlib.suppress(GputokError):
            for part in parts:
                first, gaps_before = documents, len(gaps)
                for block in (job.parse(options) for job in read_part(part, options)):
                    gaps += (documents + gap for gap in block.gaps)
                    documents += len(block.documents)
                sizes.append((documents - first + len(gaps) - gaps_before, documents - first))
        if (len(sizes), documents, len(gaps)) != (len(parts), old["documents"], old["skipped"]):
            return None
    files, lengths, labelled = dict(old["files"]), np.zeros(0, np.int32), old["tokens"]
    if old["documents"]:
        shard = Shard(folder / old["name"], options.chat)
        lengths, labelled = (
            shard.lengths,
            labelled if shard.mask is None else int(np.count_nonzero(shard.mask)),
        )
        if gaps:
            with writing(folder / (name := old["name"] + GAPS)) as file:
                file.write(data := np.array(gaps, "<i8").tobytes())
            files[name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    shares = np.split(lengths, np.cumsum([documents for _, documents in sizes]))
    entries: list[PartEntry] = [
        {
            "input": part.file.number,
            "records": records,
            "documents": documents,
            "tokens": int(share.sum(dtype=np.int64)),
        }
        for part, (records, documents), share in zip(parts, sizes, shares)
    ]
    return {
        "name": old["name"],
        "documents": old["documents"],
        "tokens": old["tokens"],
        "labelled_tokens": labelled,
        "skipped": old["skipped"],
        "too_long": 0,
        "filtered": 0,
        "parts": entries,
        "files": dict(sorted(files.items())),
    }
