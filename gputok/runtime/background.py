"""Overlaps the making of items with their use."""

import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")


def ahead(items: Iterator[Item], most: int = 2) -> Generator[Item, None, None]:
    """The same items, which a thread makes up to `most` ahead. Close it to stop the thread."""
    made: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(most), threading.Event()

    def produce() -> None:
        try:
            while room.acquire() and not closed.is_set():
                made.put((next(items), None))
        except BaseException as error:
            made.put((None, error))

    thread = threading.Thread(target=produce, name="gputok-ahead", daemon=True)
    thread.start()
    try:
        while True:
            item, error = made.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            room.release()
            yield item
    finally:
        closed.set()
        room.release()
        thread.join(timeout=10)  # So that it is done with the source, unless that has stalled.
