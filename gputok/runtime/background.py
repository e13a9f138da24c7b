"""Overlaps the making of items with their use."""

import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")

_AHEAD = 2


def ahead(items: Iterator[Item], device: torch.device) -> Generator[Item, None, None]:
    """The same items, which a thread makes a little ahead for `device`. Close it to stop the thread."""
    made: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(_AHEAD), threading.Event()

    def produce() -> None:
        try:
            if device.type == "cuda":  # Or the thread would also make a context on GPU 0.
                torch.cuda.set_device(device)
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
