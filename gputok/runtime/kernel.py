"""A kernel: a function of an item's number and its arguments, compiled on first use."""

import os
import threading
from array import array
from collections.abc import Callable
from typing import Any

from gputok.runtime import cache, host
from gputok.runtime.language import device
from gputok.runtime.signature import Signature, digest, flatten

# LLVM is not re-entrant, and a child must not inherit the lock from a thread that it lacks.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Kernel:
    """Decorates `function(item, *arguments)`. There is one build for each signature."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = device(function)
        self.name = function.__name__
        self._builds: dict[tuple[Signature, Any], Any] = {}

    def __call__(self, *arguments: Any) -> None:
        """Runs item 0 on this thread."""
        words = [0, 1, 0, 0, 0]
        self.on_host(flatten(arguments, words)).call(array("q", words).tobytes())

    def on_host(self, signature: Signature, checked: bool = False) -> host.HostFunction:
        return self._builds.get((signature, checked)) or self._build(
            (signature, checked), lambda: host.load(self._code("object_code", signature, checked), self.name)
        )

    def ptx(self, signature: Signature) -> bytes:
        with _compiling:
            return self._code("ptx", signature)

    def _build(self, key: tuple[Signature, Any], build: Callable[[], Any]) -> Any:
        with _compiling:
            if key not in self._builds:
                self._builds[key] = build()
            return self._builds[key]

    def _code(self, target: str, signature: Signature, *options: bool) -> bytes:
        def build() -> bytes:
            from gputok.runtime import compiler  # Numba takes a while to import.

            return getattr(compiler, target)(self.function, signature, *options)

        return cache.fetch(self.name, f"{target}{options}{digest(self.function, signature)}", build)
