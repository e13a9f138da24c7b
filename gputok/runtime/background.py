"""Overlaps the making of items with their use."""

import atexit
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from gputok.errors import InvalidValueError

Item = TypeVar("Item")

_AHEAD = 2
_JOIN_SECONDS = 10  # For a thread that was told to stop. Only a stalled source takes this long.


class _Producer(threading.Thread):
    """Puts `(item, None)` in `made` for each item, and then `(None, the exception that ended them)`.

    It is a daemon so that an iterator which nobody closed does not keep the program alive.
    """

    def __init__(self, items: Iterator[Any], device: torch.device) -> None:
        super().__init__(name="gputok-ahead", daemon=True)
        self.items, self.device, self.is_stopping = items, device, False
        self.made: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.free_slots = threading.Semaphore(_AHEAD)

    def run(self) -> None:
        try:
            if self.device.type == "cuda":  # Or the thread would also make a context on GPU 0.
                torch.cuda.set_device(self.device)
            while self.free_slots.acquire() and not self.is_stopping:
                self.made.put((next(self.items), None))
            raise SystemExit  # Anyone who still waits must not take this for the end of the items.
        except BaseException as error:
            self.made.put((None, error))
        finally:
            if isinstance(self.items, Generator):
                self.items.close()

    def stop(self) -> None:
        """Waits until the thread has finished with its source."""
        if self.is_alive() and not self.is_stopping:
            self.is_stopping = True
            self.free_slots.release()
            if threading.current_thread() is not self:  # The garbage collector can run on any thread.
                self.join(_JOIN_SECONDS)


@atexit.register
def _stop_producers() -> None:
    """Python kills daemon threads as it shuts down, and killing one inside torch aborts the process."""
    for thread in threading.enumerate():
        if isinstance(thread, _Producer):
            thread.stop()


def ahead(items: Iterator[Item], device: torch.device) -> Generator[Item, None, None]:
    """The same items, which a thread makes a little ahead for `device`. Close it to stop the thread."""
    producer, process = _Producer(items, device), os.getpid()
    producer.start()
    try:
        while True:
            if os.getpid() != process:  # A forked child has no such thread, and would wait for ever.
                raise InvalidValueError("This iterator was started before a fork. Start a new one here.")
            item, error = producer.made.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            producer.free_slots.release()
            yield item
    finally:
        producer.stop()


def map_in_threads(
    function: Callable[[Any], Item], inputs: Iterable[Any], threads: int
) -> Generator[Item, None, None]:
    """Like `Executor.map`, but it draws an input only when a thread is about to be free for it.

    Each input gets a thread of its own, since an executor takes no work once the main thread has ended.
    """

    def run(future: Future[Item], value: Any) -> None:
        try:
            future.set_result(function(value))
        except BaseException as error:
            future.set_exception(error)

    pending: deque[Future[Item]] = deque()
    try:
        for value in inputs:
            future: Future[Item] = Future()
            threading.Thread(target=run, args=(future, value), name="gputok-map").start()
            pending.append(future)
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait(pending)
