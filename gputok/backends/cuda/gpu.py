"""One GPU: its memory and streams, which are torch's, and launches of kernels on it.

Only this file and `driver` need a real GPU. The tests put a simulator behind both.
"""

import contextlib
import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from gputok.backends.cuda import driver
from gputok.backends.cuda.tiles import THREADS
from gputok.runtime.kernel import Kernel
from gputok.runtime.signature import Signature, flatten, moved
from gputok.structures.tensors import CPU

Tables = TypeVar("Tables")


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int  # In each block.
    arguments: tuple[object, ...]


def launch_over(items: int, kernel: Kernel, *arguments: object) -> Launch:
    """A thread for each item, in whole blocks."""
    return Launch(kernel, -(-items // THREADS), THREADS, arguments)


class Gpu:
    def __init__(self, device: torch.device, context: driver.DriverContext) -> None:
        self.device, self.context = device, context
        self.is_lost = False  # After a kernel's fault, CUDA refuses all work until the process ends.
        self._functions: dict[tuple[Kernel, Signature], driver.Handle] = {}

    def empty(self, shape: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that can be copied from while the host goes on. Torch reuses it once it has been."""
        return torch.empty(count, dtype=dtype, device=CPU, pin_memory=True)

    def tables(self, value: Tables) -> Tables:
        """A copy here of the tensors in nested NamedTuples."""
        return moved(value, self.device)

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def is_capturing(self) -> bool:
        """Whether the caller is recording a CUDA graph of their own."""
        return torch.cuda.is_current_stream_capturing()

    def prepare(self, launch: Launch) -> driver.KernelCall:
        words: list[int] = []
        kernel, signature = launch.kernel, flatten(launch.arguments, words)
        if (function := self._functions.get((kernel, signature))) is None:
            function = self.context.load(kernel.ptx(signature), kernel.name)
            self._functions[kernel, signature] = function
        return driver.KernelCall(function, launch.blocks, launch.threads, words)

    def rebind(self, calls: Sequence[driver.KernelCall], *arguments: tuple[int | torch.Tensor, ...]) -> None:
        """Quickly gives prepared calls new first arguments, which are flat tuples of the same types."""
        words = array("q", [v if isinstance(v, int) else v.data_ptr() for part in arguments for v in part])
        for call in calls:
            call.words[: len(words)] = words

    def launch(self, launch: Launch) -> None:
        if launch.blocks:
            self.context.launch([self.prepare(launch)], self.stream())

    def run(self, kernel: Kernel, items: int, *arguments: object) -> None:
        """Launches a thread for each item, in whole blocks, on the current stream."""
        self.launch(launch_over(items, kernel, *arguments))

    def assert_nonzero(self, flag: torch.Tensor, message: str) -> None:
        """Does not wait. If it fails, the device prints the message, and every later CUDA call raises."""
        torch._assert_async(flag, message)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """This thread's work meanwhile neither waits for other threads' nor disturbs their captures."""
        with self.context.relaxed_capture(), torch.cuda.stream(torch.cuda.Stream(self.device)):
            yield

    def read(self, values: torch.Tensor) -> list[int]:
        """Brings numbers back to the host. This is where the device is waited for."""
        return values.tolist()

    def start_upload(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Copies pinned tensors on a stream of their own, beside whatever kernels are running.

        The function that it returns makes later kernels wait for the copies, and gives them.
        """
        with torch.cuda.stream(self._copy_stream):
            copies = [tensor.to(self.device, non_blocking=True) for tensor in tensors]
        done = self._copy_stream.record_event()

        def finish() -> list[torch.Tensor]:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(done)
            for copy in copies:
                copy.record_stream(stream)
            return copies

        return finish

    @functools.cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


@functools.cache
def gpu_at(device: torch.device) -> Gpu:
    return Gpu(device, driver.DriverContext(device.index, driver.bindings()))
