"""Where and how kernels run, and programs: launches that are bound once and run many times.

Sizes live in device memory, so a program's launches depend on its buffers' capacity alone.
"""

import ctypes
import math
import random
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gputok.runtime import cuda, threads
from gputok.runtime.kernel import Kernel
from gputok.runtime.signature import (
    FAULTS,
    LONGEST,
    METER_WORDS,
    NEXT_BLOCK,
    NEXT_FUNCTION,
    Signature,
    flatten,
)

CPU = torch.device("cpu")
Step = Callable[[], Any]


@dataclass(frozen=True)
class Schedule:
    """The CPU schedule: a thread takes a chunk of text through every stage as one tile."""

    device: torch.device = CPU
    tile: int = 0  # Bytes of text for each work item, a multiple of BLOCK; 0 for all of them.

    def empty(self, shape: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def bind(self, kernel: Kernel, items: int, arguments: tuple[Any, ...]) -> Step:
        return _HostLaunch(kernel, items, arguments)

    def bind_tensor_op(self, name: str, operation: Step) -> Step:
        return operation

    def launch(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        """Runs a kernel now. On the CPU, each item may go to another thread."""
        if items == 1:
            return kernel(*arguments)
        words = [1, items, 0, 0, 0]
        call = kernel.on_host(flatten(arguments, words)).call
        threads.for_each(items, lambda k: call(array("q", [k, k + 1, *words]).tobytes()))

    def refresh(self, scratch: list[torch.Tensor]) -> None:
        """Called with a program's scratch buffers before each run."""

    def read(self, values: torch.Tensor) -> list[int]:
        """Brings counts back to the host. This is where a device is waited for."""
        return values.tolist()


@dataclass(frozen=True)
class CudaSchedule(Schedule):
    """Each stage is a launch over small tiles, on torch's current stream."""

    tile: int = 128  # Chosen for enough threads on a megabyte of text; not tuned on a GPU.

    def bind(self, kernel: Kernel, items: int, arguments: tuple[Any, ...]) -> Step:
        words: list[int] = []
        function = kernel.on_cuda(flatten(arguments, words), self.device.index)
        return cuda.CudaLaunch(function, items, words)

    def launch(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        self.bind(kernel, items, arguments)()


class Event(NamedTuple):
    """Something that a GPU would have been asked to do."""

    name: str
    items: int = 0
    longest: int = 0  # Memory accesses by the busiest item.
    kernel: Kernel | None = None
    signature: Signature = None


@dataclass(frozen=True)
class CheckedSchedule(CudaSchedule):
    """The CUDA schedule on the CPU: items shuffled, scratch poisoned, every access checked.

    With `tile=0` it checks the CPU schedule's kernels instead.
    """

    events: list[Event] = field(default_factory=list, compare=False)

    def empty(self, shape: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        buffer = super().empty(shape, dtype)
        self.refresh([buffer])
        return buffer

    def refresh(self, scratch: list[torch.Tensor]) -> None:
        poison = _shuffler.choice((0x00, 0x55, 0xAA, 0xE2, 0xFF))
        for buffer in scratch:
            ctypes.memset(buffer.data_ptr(), poison, buffer.nbytes)

    def bind(self, kernel: Kernel, items: int, arguments: tuple[Any, ...]) -> Step:
        def run() -> None:
            meter = torch.zeros(METER_WORDS, dtype=torch.int64)
            first = stride = _shuffler.randrange(1, 1 << 20)
            while items and math.gcd(stride, items) != 1:
                stride += 1
            words = [first, first + items, stride, items, 0, 0, meter.data_ptr()]
            signature = flatten(arguments, words, checked=True)
            kernel.on_host(signature, checked=True).call(array("q", words).tobytes())
            if meter[FAULTS]:
                raise IndexError(f"{kernel.name} made {meter[FAULTS]} accesses out of bounds")
            self.events.append(Event(kernel.name, items, int(meter[LONGEST]), kernel, signature))

        return run

    def bind_tensor_op(self, name: str, operation: Step) -> Step:
        def run() -> None:
            operation()
            self.events.append(Event(name))

        return run

    def read(self, values: torch.Tensor) -> list[int]:
        self.events.append(Event("read back"))
        return values.tolist()


_shuffler = random.Random(0)


class _HostLaunch:
    """A launch on the calling thread, which goes on to any launch chained behind it."""

    def __init__(self, kernel: Kernel, items: int, arguments: tuple[Any, ...]) -> None:
        words = [0, items, 1, items, 0, 0, 0]
        self.function = kernel.on_host(flatten(arguments, words))
        self.block = array("q", words)
        self.address = self.block.buffer_info()[0]

    def then(self, following: "_HostLaunch") -> None:
        self.block[NEXT_FUNCTION] = following.function.address
        self.block[NEXT_BLOCK] = following.address

    def __call__(self) -> None:
        self.function.call(self.address)


class Program:
    """Launches in order, with their buffers. On the CPU they all run in one native call."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.scratch: list[torch.Tensor] = []
        self.scratch_bytes = 0
        self._shared: dict[tuple[str, int], torch.Tensor] = {}
        self._entries: list[Step] = []
        self._bound: list[tuple[Step, Any]] = []  # Keeps blocks and tensors alive.

    def buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Scratch memory, which holds nothing of use when a run starts."""
        with torch.inference_mode(False):  # It outlives the call that made it.
            self.scratch.append(self.schedule.empty(count, dtype))
        self.scratch_bytes += self.scratch[-1].nbytes
        return self.scratch[-1]

    def settings(self, count: int) -> torch.Tensor:
        """Words that start at zero and keep their values from run to run."""
        with torch.inference_mode(False):
            return self.schedule.empty(count, torch.int64).zero_()

    def shared(self, name: str, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A buffer that successive stages use in turn."""
        if (name, count) not in self._shared:
            self._shared[name, count] = self.buffer(count, dtype)
        return self._shared[name, count]

    def add(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        self._append(self.schedule.bind(kernel, items, arguments), arguments)

    def add_prefix_sum(self, counts: torch.Tensor, sums: torch.Tensor) -> None:
        step = self.schedule.bind_tensor_op("cumsum", lambda: torch.cumsum(counts, 0, out=sums))
        self._append(step, None)

    def _append(self, step: Step, arguments: Any) -> None:
        previous = self._bound[-1][0] if self._bound else None
        if isinstance(previous, _HostLaunch) and isinstance(step, _HostLaunch):
            previous.then(step)
        else:
            self._entries.append(step)
        self._bound.append((step, arguments))

    def run(self) -> None:
        for step in self._entries:
            step()
