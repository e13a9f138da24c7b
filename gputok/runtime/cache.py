"""The disk cache of compiled kernels.

A file is the SHA-256 of its key and content, then the content. A file that fails that check is
compiled again, as is one that another user could have written. A read-only folder is no error: the
cache can cost time, but never change a result.
"""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from gputok.files import atomic_writer
from gputok.runtime import host
from gputok.version import VERSION


def folder() -> Path:
    chosen = os.environ.get("GPUTOK_CACHE")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gputok")).expanduser()


def fetch(name: str, identity: str, build: Callable[[], bytes]) -> bytes:
    """The cached code of this identity, built and stored if need be."""
    key = hashlib.sha256((_toolchain() + identity).encode()).digest()
    path = folder() / f"{name}-{key.hex()[:32]}"
    with contextlib.suppress(OSError), path.open("rb") as file:
        checksum, code = file.read(32), file.read()
        if _trusted(os.fstat(file.fileno())) and checksum == hashlib.sha256(key + code).digest():
            return code
    _announce()
    code = build()
    with contextlib.suppress(OSError):
        _store(path, hashlib.sha256(key + code).digest() + code)
    return code


def _trusted(status: os.stat_result) -> bool:
    """Cached code is executed, so only this user or root may have been able to write it."""
    return os.name != "posix" or (status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022)


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_writer(path, mode=0o644, durable=False) as file:
        file.write(content)


@functools.cache
def _toolchain() -> str:
    """All that a build depends on, other than the kernel's own code."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    versions = VERSION, metadata.version("numba"), metadata.version("llvmlite"), sys.version_info[:2]
    return repr((hashlib.sha256(sources).hexdigest(), versions, sys.platform, host.processor()))


@functools.cache
def _announce() -> None:
    print(f"gputok: compiling kernels for first use; they are kept in {folder()}", file=sys.stderr)
