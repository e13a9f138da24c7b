"""A kernel: a function of an item's number and its arguments, compiled on first use."""

import functools
import hashlib
import os
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite

from gputok.errors import StorageError
from gputok.garbage import collection_paused
from gputok.runtime import cache, host
from gputok.runtime.language import device
from gputok.runtime.signature import Signature, digest, flatten
from gputok.version import VERSION

_MOST_CACHED_BYTES = 128 << 20  # A kernel has 2 to 200 kB.

# LLVM is not re-entrant, and a child must not inherit the lock from a thread that it lacks.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )

KERNELS: list["Kernel"] = []  # All that have been defined.


class Kernel:
    """Decorates `function(item, *arguments)`. There is one build for each signature."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = device(function)
        self.name = function.__name__
        self._builds: dict[tuple[Signature, bool], host.HostFunction] = {}
        self._ptx_signatures: set[Signature] = set()
        KERNELS.append(self)

    def __call__(self, *arguments: Any) -> None:
        """Runs item 0 on this thread."""
        words = [0, 1, 0, 0, 0]
        self.on_host(flatten(arguments, words)).call(array("q", words).tobytes())

    def on_host(self, signature: Signature, checked: bool = False) -> host.HostFunction:
        return self._builds.get((signature, checked)) or self._load(signature, checked)

    def ptx(self, signature: Signature) -> bytes:
        self._ptx_signatures.add(signature)
        return self.code(signature, host.GPU)

    def store_builds(self, processors: Sequence[host.Processor]) -> list[cache.Entry]:
        """Makes sure of each build that this process has used: its PTX, or its code for these CPUs."""
        builds = [(signature, host.GPU, False) for signature in self._ptx_signatures]
        builds += [(signature, cpu, checked) for signature, checked in self._builds for cpu in processors]
        for build in builds:
            self.code(*build)
        return [self.entry(*build) for build in builds]

    def _load(self, signature: Signature, checked: bool) -> host.HostFunction:
        """Code that was tuned for this CPU; or else portable code, if `gputok compile` left some."""
        with _compiling:
            if (signature, checked) not in self._builds:
                stored = (self.entry(signature, cpu, checked).read() for cpu in host.runnable_processors())
                code = next(filter(None, stored), None) or self.code(signature, host.processor(), checked)
                self._builds[signature, checked] = host.load(bytes(code), self.name)
            return self._builds[signature, checked]

    def entry(self, signature: Signature, target: host.Processor, checked: bool = False) -> cache.Entry:
        """A build's place in the cache."""
        key = f"{_toolchain()}{target}{checked}{digest(self.function, signature)}"
        return cache.Entry(self.name, "kernel", key)

    def code(self, signature: Signature, target: host.Processor, checked: bool = False) -> bytes:
        """An object file or PTX: from the cache, or else compiled and put there."""
        entry = self.entry(signature, target, checked)
        with _compiling:
            if stored := entry.read():
                return bytes(stored)
            _announce()
            with collection_paused():
                from gputok.runtime import compiler  # Most processes never need it.

                code = compiler.machine_code(self.function, signature, target, checked)
        entry.write(code, _MOST_CACHED_BYTES)
        return code


@functools.cache
def _toolchain() -> str:
    """All that a build depends on, other than the kernel's own code and its target."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return repr((hashlib.sha256(sources).hexdigest(), VERSION, llvmlite.__version__, sys.version_info[:2]))


@functools.cache
def _announce() -> None:
    try:
        where = f"they are kept in {cache.folder()}"
    except StorageError:
        where = "set GPUTOK_CACHE to keep them"
    print(f"gputok: compiling kernels for first use; {where}", file=sys.stderr)
