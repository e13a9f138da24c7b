"""The CPU threads. Kernels release the GIL, so Python's own threads run them in parallel."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(max(os.cpu_count() or 1, 8), thread_name_prefix="gputok")


def count() -> int:
    """How many threads a call may use."""
    return torch.get_num_threads()


def for_each(size: int, work: Callable[[int], None]) -> None:
    """Calls `work(0)`, `work(1)`, ... on at most `torch.get_num_threads()` threads.

    This thread is one of them. An exception, Ctrl-C included, stops the others after their
    current item, and is raised only once they have let go of the caller's memory.
    """
    items, stopped = iter(range(size)), False

    def drain() -> None:
        nonlocal stopped
        try:
            for item in items:
                if stopped:
                    return
                work(item)
        except BaseException:
            stopped = True
            raise

    helpers = min(size, count()) - 1
    futures = [_pool(os.getpid()).submit(drain) for _ in range(helpers)]
    try:
        drain()
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
