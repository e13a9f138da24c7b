"""Measures the host's share of a CUDA call, with a driver that does nothing and a device that takes no time.

All of gputok's own work runs, on one thread. The time inside the real driver and inside torch's
CUDA calls, a few microseconds for each launch or allocation, is not counted.
"""

import contextlib
import functools
import statistics
import time
from typing import NamedTuple
from unittest import mock

import torch

from gputok.backends.cuda import driver
from gputok.backends.cuda.gpu import Gpu
from gputok.backends.cuda.load import find_slices
from gputok.runtime import threads
from gputok.runtime.kernel import Kernel
from gputok.structures.tensors import CPU
from tools.simulated_gpu import SimulatedGpu, on_gpu

_SMALL = 1 << 12  # A longer tensor on the device is cut to this, so that operations on it are free.


class HostTime(NamedTuple):
    seconds: float
    serial_seconds: float  # Of those: outside the kernels that threads run side by side.


class _IdleDriver:
    def __getattr__(self, name):
        setattr(self, name, function := lambda *arguments: (0, 1))
        return function


class InstantGpu(Gpu):
    """Every run succeeds, with no tokens. Only the bounds of slices are true, and they are found once."""

    def __init__(self):
        super().__init__(CPU, driver.DriverContext(0, _IdleDriver()))
        self._bounds, self._answer, self._true = {}, None, torch.ones(1)
        self._pinned = functools.cache(lambda bits, dtype: torch.zeros(1 << bits, dtype=dtype))

    def empty(self, shape, dtype):
        if (shape if type(shape) is int else shape[0]) > _SMALL:
            shape = _SMALL if type(shape) is int else (_SMALL, *shape[1:])
        return torch.empty(shape, dtype=dtype, device=CPU)

    def pinned(self, count, dtype):
        """Its pages are in place, as those of torch's cache of pinned memory are."""
        return self._pinned(count.bit_length(), dtype)[:count]

    def stream(self):
        return 0

    def is_capturing(self):
        return False

    def assert_nonzero(self, flag, message):
        super().assert_nonzero(self._true, message)

    def start_upload(self, tensors):
        return lambda: list(tensors)

    def run(self, kernel, items, *arguments):
        super().run(kernel, items, *arguments)
        if kernel is find_slices:
            key = arguments[0].offsets.data_ptr(), *arguments[1:3]
            if key not in self._bounds:
                SimulatedGpu().run(kernel, items, *arguments)
                self._bounds[key] = arguments[-1].tolist()
            self._answer = self._bounds[key]

    def read(self, values):
        answer, self._answer = self._answer, None
        return answer or [0] * len(values.tolist())


def instant(tok):
    """A copy of a tokenizer on an `InstantGpu`."""
    return on_gpu(tok, InstantGpu())


@contextlib.contextmanager
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def host_time(call, rounds=5, repeats=1):
    """The median of some rounds, after two calls that set workspaces and graphs up."""
    for_each, run, loops, shared, times = threads.for_each, Kernel.__call__, [], [], []

    def counted(size, work):
        loops.append(size)
        for_each(size, work)
        loops.pop()

    def timed(kernel, *arguments):
        start = time.thread_time()
        run(kernel, *arguments)
        shared.append(time.thread_time() - start if loops else 0)

    with (
        _one_thread(),
        mock.patch.object(threads, "for_each", counted),
        mock.patch.object(Kernel, "__call__", timed),
    ):
        call(), call()
        for _ in range(rounds):
            shared.clear()
            start = time.thread_time()
            for _ in range(repeats):
                call()
            seconds = time.thread_time() - start
            times.append((seconds / repeats, (seconds - sum(shared)) / repeats))
    return HostTime(*map(statistics.median, zip(*times)))
