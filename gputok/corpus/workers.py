"""Worker processes, for conversations. Parsing and rendering them holds the GIL, so threads would not help.

They are forked: a spawned process would take seconds to import torch, and would run the caller's
script again. Only Linux forks safely, so elsewhere the work stays in this process.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, TypeVar

import torch

from gputok.errors import DeviceError

Item = TypeVar("Item")
Result = TypeVar("Result")

_work: Callable[[Any], Any]  # In a worker: what it does with each item.


def can_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


class Workers(Generic[Item, Result]):
    """Runs `work` in processes that start at once. It is inherited, so only items and results must pickle."""

    def __init__(self, work: Callable[[Item], Result], count: int) -> None:
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,))
        self._most_pending = 2 * count
        self._pool.submit(int)  # It forks now, before the caller starts threads or opens its output.

    def map(self, items: Iterable[Item]) -> Generator[Result, None, None]:
        """In order. An item is drawn only when a worker is about to be free for it."""
        pending: deque[Future[Result]] = deque()
        with _naming_death():
            for item in items:
                pending.append(self._pool.submit(_run, item))
                if len(pending) > self._most_pending:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _naming_death() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise DeviceError(
            "A worker process was killed, perhaps for want of memory. The finished shards are good: run the "
            "same command again, with fewer --threads."
        ) from None


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work, sys.stderr = work, sys.__stderr__  # A progress bar may have held the lock of its stand-in.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If the parent is killed, a worker would wait for ever, and keep the output folder locked."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(item: object) -> Any:
    return _work(item)
