"""Stands in for a GPU on a machine that has none, so that a tokenizer's PTX can be compiled there."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from gputok.backends.cuda import driver
from gputok.backends.cuda.gpu import Gpu, Launch
from gputok.structures.tensors import CPU


class _IdleDriver:
    """Each of its functions succeeds, and does nothing."""

    def __getattr__(self, name: str) -> Callable[..., tuple[int, int]]:
        return lambda *arguments: (0, 0)


class AbsentGpu(Gpu):
    """It compiles each kernel that it is given, and runs none. So every text comes out with no tokens."""

    def __init__(self) -> None:
        super().__init__(CPU, driver.Context(0, _IdleDriver()))

    def empty(self, shape: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Zeros, which read as a run that went well. NumPy's cost nothing until they are touched."""
        return torch.from_numpy(np.zeros(shape, str(dtype).removeprefix("torch.")))

    def pinned(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self.empty(count, dtype)

    def stream(self) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def launch(self, launch: Launch) -> None:
        self.prepare(launch)  # Even with no blocks, since a real run would have had some.

    def start_upload(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        return lambda: list(tensors)
