"""Keeps a forked worker, such as those of `datasets.map(num_proc=)`, from hanging inside torch."""

import contextlib
import os
from collections.abc import Iterator

import torch

_IMPORTED_IN = os.getpid()


@contextlib.contextmanager
def one_thread_if_forked() -> Iterator[None]:
    """A child has none of its parent's OpenMP threads, and a large torch operation waits for them forever.

    torch's own `DataLoader` sets its workers to one thread for the same reason. The setting is put
    back afterwards, since the rest of the process is not gputok's.
    """
    threads = 1 if os.getpid() == _IMPORTED_IN else torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
