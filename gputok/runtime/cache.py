"""The folder that keeps compiled kernels and built tables from one process to the next.

    file:  | SHA-256 of the key and the content | content |

A file that fails that check is built again, as is one that another user could have written. A
folder that is missing or read-only is no error: the cache can cost time, but never change a result.
Each kind of file has a limit on its total size, beyond which those used longest ago are deleted.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from gputok.errors import StorageError
from gputok.files import atomic_writer

_CHECKSUM = 32
_KEY_DIGITS = 32


def folder() -> Path:
    """Raises an OSError if there is none, which reading and writing take as they take any other."""
    chosen = os.environ.get("GPUTOK_CACHE")
    try:
        return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gputok")).expanduser()
    except RuntimeError:
        raise StorageError("This user has no home folder to keep a cache in. Set GPUTOK_CACHE.") from None


class Entry(NamedTuple):
    """The place of one file, which may not exist."""

    name: str  # For people who look into the folder.
    kind: str  # The file's extension.
    key: str  # All that the content depends on.

    @property
    def path(self) -> Path:
        digits = hashlib.sha256(self.key.encode()).hexdigest()[:_KEY_DIGITS]
        return folder() / f"{self.name}-{digits}.{self.kind}"

    def read(self) -> bytes | None:
        try:
            with self.path.open("rb", buffering=0) as file:
                if not _trusted(os.fstat(file.fileno())):
                    return None
                checksum, content = file.read(_CHECKSUM), file.read()
        except OSError:
            return None
        if checksum != self._checksum(content):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)  # Marks it as used.
        return content

    def write(self, content: bytes, most_bytes: int) -> None:
        """`most_bytes` is the limit for all files of this kind."""
        if _CHECKSUM + len(content) > most_bytes:
            return
        with contextlib.suppress(OSError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            _shrink(self.kind, most_bytes - _CHECKSUM - len(content))
            with atomic_writer(self.path, mode=0o644, durable=False) as file:
                file.write(self._checksum(content))
                file.write(content)

    def _checksum(self, content: bytes) -> bytes:
        hasher = hashlib.sha256(self.key.encode())
        hasher.update(content)
        return hasher.digest()


def _trusted(status: os.stat_result) -> bool:
    """Kernels are executed and follow tables unchecked, so only this user or root may write either."""
    return os.name != "posix" or (status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022)


def _shrink(kind: str, most_bytes: int) -> None:
    """Drafts count too, since a process that is killed leaves its own. Other files are left alone."""
    name, found = f"*-{'[0-9a-f]' * _KEY_DIGITS}.{kind}", []
    for path in (*folder().glob(name), *folder().glob(f".{name}.*.draft")):
        with contextlib.suppress(OSError):  # Another process has just deleted it.
            status = path.stat()
            found.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(found, reverse=True):
        most_bytes -= size
        if most_bytes < 0:
            path.unlink(missing_ok=True)
