"""Keeps a forked child from waiting for threads that only its parent has.

torch runs large operations on a pool of OpenMP threads. GNU's runtime does not notice a fork, so
the child's first large operation would wait for that pool for ever. Since OpenMP 5 the pool can be
released just before the fork, and each process then makes a new one when it needs it. Older builds
of torch lack that call. There the child gets one torch thread, as a DataLoader's workers do.

Importing gputok imports this module, but not torch. Until something else does, there is no pool.
"""

import ctypes
import functools
import os
import sys
import threading

_PAUSE_SOFT = 1  # omp_pause_soft, which keeps the settings.

_parent_threads = 0  # How many threads torch had, if it was limited to one at a fork.


def threads_before_fork() -> int:
    """The count that gputok's own threads keep in a child where torch lost its pool; otherwise 0."""
    return _parent_threads if _parent_threads and not sys.modules["torch"].utils.data.get_worker_info() else 0


def _gnu_openmp() -> ctypes.CDLL | None:
    """torch's OpenMP runtime, if it is GNU's. LLVM's and Intel's look after a fork themselves."""
    extension = sys.modules.get("torch._C")
    return _gnu_openmp_in(extension.__file__) if extension else None


@functools.cache
def _gnu_openmp_in(path: str) -> ctypes.CDLL | None:
    library = ctypes.CDLL(path)  # A look-up also searches the libraries that it links to.
    is_gnu = hasattr(library, "GOMP_barrier") and not hasattr(library, "kmp_set_blocktime")
    return library if is_gnu else None


def _release_torch_pool() -> None:
    if pause := getattr(_gnu_openmp(), "omp_pause_resource_all", None):
        pause(_PAUSE_SOFT)


def _avoid_torch_pool() -> None:
    global _parent_threads
    runtime = _gnu_openmp()
    if runtime and not hasattr(runtime, "omp_pause_resource_all"):
        torch = sys.modules["torch"]
        if torch.get_num_threads() > 1:
            _parent_threads = torch.get_num_threads()
            torch.set_num_threads(1)


def _unlock_cached_properties() -> None:
    """Python 3.11 holds a lock while it computes one, which another thread may have been doing."""
    modules = [module for name, module in sys.modules.items() if name.startswith("gputok.") and module]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for member in (member for owner in classes for member in vars(owner).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_release_torch_pool, after_in_child=_avoid_torch_pool)
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_unlock_cached_properties)
