"""One GPU: its memory and streams, which are torch's, and launches of kernels on it.

Only this file and `driver` need a real GPU. The tests put a simulator behind both.
"""

import functools
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any, NamedTuple

import torch

from gputok.backends.cuda import driver
from gputok.backends.cuda.tiles import THREADS
from gputok.runtime.kernel import Kernel
from gputok.runtime.signature import Signature, flatten, moved
from gputok.structures.tensors import CPU


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int  # In each block.
    arguments: tuple[Any, ...]


def launch_over(items: int, kernel: Kernel, *arguments: Any) -> Launch:
    """A thread for each item, in whole blocks."""
    return Launch(kernel, -(-items // THREADS), THREADS, arguments)


class Gpu:
    def __init__(self, device: torch.device, context: driver.Context) -> None:
        self.device, self.context = device, context
        self._functions: dict[tuple[Kernel, Signature], c_void_p] = {}

    def empty(self, shape: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that can be copied from while the host goes on. Torch reuses it once it has been."""
        return torch.empty(count, dtype=dtype, device=CPU, pin_memory=True)

    def tables(self, value: Any) -> Any:
        """A copy here of the tensors in nested NamedTuples."""
        return moved(value, self.device)

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def is_capturing(self) -> bool:
        """Whether the caller is recording a CUDA graph of their own."""
        return torch.cuda.is_current_stream_capturing()

    def prepare(self, launch: Launch) -> driver.Call:
        words: list[int] = []
        kernel, signature = launch.kernel, flatten(launch.arguments, words)
        if (kernel, signature) not in self._functions:
            self._functions[kernel, signature] = self.context.load(kernel.ptx(signature), kernel.name)
        return driver.Call(self._functions[kernel, signature], launch.blocks, launch.threads, words)

    def launch(self, launch: Launch) -> None:
        if launch.blocks:
            self.context.launch([self.prepare(launch)], self.stream())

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
    return Gpu(device, driver.Context(device.index, driver.library()))
