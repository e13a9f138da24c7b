"""The CPU threads. Kernels release the GIL, so Python's own threads run them in parallel.

`concurrent.futures` refuses work once the main thread has returned, although a server's other
threads may run on for days. So the helpers here are daemon threads, which are busy only while a
caller waits for them.
"""

import os
import queue
import threading
from collections.abc import Callable

import torch

from gputok.runtime import forks


class _Offer:
    """Work for one helper. The caller withdraws it when no items are left, taken up or not."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._running = threading.Lock()

    def take_up(self) -> None:
        with self._running:
            if self._work:
                self._work()

    def withdraw(self) -> None:
        """Waits, if the helper has begun. Afterwards the helper holds nothing of the caller's."""
        with self._running:
            self._work = None


_Inbox = queue.SimpleQueue[_Offer]


class _Pool:
    """Each helper is known by its inbox, and is lent to one caller at a time."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child has none of its parent's threads."""
        self._idle: list[_Inbox] = []
        self._size, self._lock = 0, threading.Lock()

    def borrow(self, wanted: int) -> list[_Inbox]:
        """It gives fewer if other callers keep the machine busy, or if no thread can be started."""
        with self._lock:
            while len(self._idle) < wanted and self._size < max(wanted, os.cpu_count() or 1, 8):
                inbox = _Inbox()
                try:
                    threading.Thread(target=_serve, args=(inbox,), name="gputok", daemon=True).start()
                except RuntimeError:  # The process is at its limit, or Python is shutting down.
                    break
                self._idle.append(inbox)
                self._size += 1
            return [self._idle.pop() for _ in range(min(wanted, len(self._idle)))]

    def give_back(self, helpers: list[_Inbox]) -> None:
        with self._lock:
            self._idle += helpers


def _serve(inbox: _Inbox) -> None:
    while True:
        inbox.get().take_up()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)


def count() -> int:
    """How many threads a call may use."""
    allowed = torch.get_num_threads()
    return allowed if allowed > 1 else forks.threads_before_fork() or 1


def for_each(size: int, work: Callable[[int], None]) -> None:
    """Calls `work(0)`, `work(1)`, ... on at most `count()` threads.

    This thread is one of them. An exception, Ctrl-C included, stops the others after their
    current item, and is raised only once they have let go of the caller's memory.
    """
    items = iter(range(size))
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for item in items:
                if errors:
                    return
                work(item)
        except BaseException as error:
            errors.append(error)

    helpers = _pool.borrow(min(size, count()) - 1) if size > 1 else []
    offers = [_Offer(drain) for _ in helpers]
    try:
        for inbox, offer in zip(helpers, offers):
            inbox.put(offer)
        drain()
    finally:
        _pool.give_back(helpers)  # Each finishes this offer before it looks at another.
        for offer in offers:
            offer.withdraw()
    try:
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # An error's traceback holds this list, and with it the caller's memory.
