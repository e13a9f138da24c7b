"""All that decoding knows of a back end. Its rules are in `stages/decoding/`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from gputok.inputs.text import Text
from gputok.runtime.kernel import Kernel
from gputok.spec import Step
from gputok.stages.decoding.gather import Gather, TokenTable
from gputok.stages.decoding.stops import FirstStops
from gputok.stages.stream import ROW_BYTE, Stream

Tables = TypeVar("Tables")
Build = tuple[Kernel, tuple[object, ...]]  # A kernel, and arguments of the types that it gets.


class ItemJob(Protocol):
    """A NamedTuple of tensors, with work for each item that no other item depends on."""

    def run(self, item: int, /) -> None: ...


class Gathered(NamedTuple):
    """Rows of valid UTF-8."""

    data: torch.Tensor
    offsets: torch.Tensor
    ends: torch.Tensor | None  # If asked for: where each cell's text starts, and where the last one's ends.
    unknown_cell: int | None  # The first with an unknown id that is not skipped.
    faulty_row: int | None  # The first in which bytes had to be replaced.


class DecodeDriver(ABC):
    """Runs the rules of decoding on one device. Any number of threads may call it."""

    device: torch.device

    @abstractmethod
    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor: ...

    @abstractmethod
    def tables(self, value: Tables) -> Tables:
        """Nested NamedTuples, with their tensors on this device."""

    @abstractmethod
    def read(self, values: torch.Tensor) -> list[int]:
        """Waits for the device."""

    @abstractmethod
    def for_each(self, items: int, job: ItemJob, work: int) -> None:
        """`work` is about how many tokens or bytes all the items have."""

    @abstractmethod
    def gather(self, gather: Gather, with_ends: bool) -> Gathered:
        """The offsets must run from 0 to the number of cells. It waits for the device once."""

    @abstractmethod
    def find_stops(self, job: FirstStops) -> None:
        """It never waits for the device."""

    @abstractmethod
    def normalize(self, steps: tuple[Step, ...], text: Text) -> tuple[Text, torch.Tensor]:
        """Runs a normaliser's steps on each row. Also gives where each new byte's character was."""

    def short_row_decoder(self, table: TokenTable, skipped: int) -> Callable[[np.ndarray], str | None]:
        """A quick way to the text of one row on the host. None means that the row must go the usual way."""
        return lambda ids: None

    def passes_check(self, found: Callable[[], object], expected: Callable[[], object]) -> bool:
        """Whether its kernels give the CPU's results. If not, it warns."""
        return True

    def check_process(self) -> None:  # noqa: B027
        """Raises if it cannot be used in this process."""

    @staticmethod
    @abstractmethod
    def builds(
        gather: Gather, stops: FirstStops, jobs: list[ItemJob], normalizers: list[tuple[Step, ...]]
    ) -> Iterator[Build]:
        """What it would launch, given values like these. The CPU's builds for normalisers are not listed."""


def text_of(stream: Stream, length: int) -> tuple[Text, torch.Tensor]:
    """A stream's rows, and each byte's origin among the rows that were loaded, without the ROW bytes."""
    data, origins = stream.text[:length], stream.origin[:length]
    is_text = data != ROW_BYTE
    markers = (~is_text).nonzero()[:, 0]
    offsets = markers - torch.arange(len(markers), device=data.device)
    return Text(data[is_text], offsets), (origins - (~is_text).cumsum(0))[is_text]
