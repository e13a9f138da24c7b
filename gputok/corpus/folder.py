"""The output folder: keeping a second run out of it, and finding what an earlier run finished."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gputok.corpus.manifest import MANIFEST, Options, read_manifest
from gputok.errors import InvalidValueError, StorageError
from gputok.formats.checks import field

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


def earlier_manifest(folder: Path) -> dict[str, Any] | None:
    """The manifest of a run that left shards here. With none, any run may start afresh."""
    has_shards = any(folder.glob("shard-*.bin"))
    if not (folder / MANIFEST).exists():
        if has_shards:
            raise InvalidValueError(f"{folder} has shards but no manifest. Use another folder.")
        return None
    manifest = read_manifest(folder)
    return manifest if has_shards or any(shard["documents"] for shard in manifest["shards"]) else None


def finished_shards(folder: Path, version: int, identity: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Their entries by name. Raises if they were made from anything else."""
    if not (manifest := earlier_manifest(folder)):
        return {}
    # Version 1 does not store the newer options, and so has their defaults.
    before = manifest | {"options": Options()._asdict() | field(manifest, "options", dict)}
    now = identity | {"options": Options()._asdict() | identity["options"]}
    # A run that a bad record stopped may go on past it: the finished shards had none to skip.
    if not manifest.get("complete") and now["options"]["skip_bad"]:
        before["options"]["skip_bad"] = True
    for name, words in (("options", "options"), ("tokenizer", "tokenizer settings"), ("inputs", "inputs")):
        if before.get(name) != now[name]:
            raise InvalidValueError(
                f"{folder} was started with different {words} ({_difference(before.get(name), now[name])}). "
                "Use another folder, or empty this one."
            )
    if manifest["version"] != version:
        raise InvalidValueError(
            f"{folder} was made by an older gputok, which took every JSON file for JSON Lines. "
            "Use another folder, or empty this one."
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
