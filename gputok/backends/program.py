"""A program: kernels that are bound to their buffers once, and then run in one native call."""

from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from gputok.runtime import threads
from gputok.runtime.host import HostFunction
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, call_kernel
from gputok.runtime.signature import NEXT_BLOCK, NEXT_FUNCTION, flatten
from gputok.structures.tensors import CPU, on_huge_pages

Invocation = tuple[Kernel, tuple[Any, ...]]  # A kernel and its arguments.


class Launcher:
    """How CPU kernels get their memory and run. Tests and profiles use others."""

    def empty(self, shape: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=CPU)

    def launch(self, kernel: Kernel, items: int, *arguments: Any) -> None:
        """Runs a kernel now. Each item may go to another thread."""
        if items == 1:
            return kernel(*arguments)
        words = [0, 0, 0]
        call = kernel.on_host(flatten(arguments, words)).call
        threads.for_each(items, lambda k: call(array("q", [k, k + 1, *words]).tobytes()))

    def link(
        self, steps: Sequence[Invocation], scratch: Sequence[torch.Tensor], again: torch.Tensor
    ) -> Callable[[], None]:
        """A function that runs the steps in order, and again for as long as they leave `again[0]` set.

        They expect nothing of what `scratch` holds when it is called.
        """
        return _Chain(steps, again).run if steps else lambda: None


@Kernel
def run_rounds(item: int, function: int, block: int, again: I64) -> None:
    call_kernel(function, block)
    while again[0]:
        call_kernel(function, block)


def _bound(kernel: Kernel, arguments: tuple[Any, ...]) -> tuple[HostFunction, array]:
    words = [0, 1, 0, 0, 0]
    return kernel.on_host(flatten(arguments, words)), array("q", words)


class _Chain:
    """Each kernel's block of arguments names the next kernel, which it calls when it is done."""

    def __init__(self, steps: Sequence[Invocation], again: torch.Tensor) -> None:
        self._links = [_bound(*step) for step in steps]
        for (_, block), (function, following) in pairwise(self._links):
            block[NEXT_FUNCTION], block[NEXT_BLOCK] = function.address, following.buffer_info()[0]
        function, block = self._links[0]
        loop, self._block = _bound(run_rounds, (function.address, block.buffer_info()[0], again))
        self._call, self._address = loop.call, self._block.buffer_info()[0]

    def run(self) -> None:
        self._call(self._address)


class Program:
    """Collects steps and their buffers, and keeps both alive."""

    def __init__(self, launcher: Launcher, huge_pages: bool = False) -> None:
        self._launcher, self._huge_pages = launcher, huge_pages
        self.steps: list[Invocation] = []
        self._scratch: list[torch.Tensor] = []
        self._shared: dict[tuple[str, int], torch.Tensor] = {}
        self.again = self.settings(1)  # A kernel sets it to have all the steps run once more.

    def buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Scratch memory, which holds nothing of use when a run starts."""
        with torch.inference_mode(False):  # It outlives the call that made it.
            if self._huge_pages:
                self._scratch.append(on_huge_pages(count * dtype.itemsize).view(dtype))
            else:
                self._scratch.append(self._launcher.empty(count, dtype))
        return self._scratch[-1]

    def settings(self, count: int) -> torch.Tensor:
        """Words that start at zero and keep their values from run to run."""
        with torch.inference_mode(False):
            return torch.zeros(count, dtype=torch.int64, device=CPU)

    def shared(self, name: str, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A buffer that successive stages use in turn."""
        if (name, count) not in self._shared:
            self._shared[name, count] = self.buffer(count, dtype)
        return self._shared[name, count]

    def add(self, kernel: Kernel, *arguments: Any) -> None:
        self.steps.append((kernel, arguments))

    def link(self) -> Callable[[], None]:
        """A function that runs the program, for as long as the program lives."""
        return self._launcher.link(self.steps, self._scratch, self.again)
