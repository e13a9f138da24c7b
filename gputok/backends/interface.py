"""All that the rest of gputok knows of a back end."""

import string
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch

from gputok.backends.layout import Matrix
from gputok.backends.request import Frame, Joined, Padding, Request, Tokens
from gputok.compile.pipeline import Pipeline
from gputok.compile.schedule import Mode, Schedule
from gputok.inputs.rows import HostRows, rows_of_strings
from gputok.inputs.text import Text
from gputok.runtime.kernel import Kernel
from gputok.runtime.signature import Signature

Input = HostRows | Text


class Collator(ABC):
    """Lays tokens out in their template, on one device."""

    device: torch.device

    @abstractmethod
    def measure(self, tokens: Tokens, frame: Frame) -> tuple[int, int]:
        """The tokens in all rows, and in the longest."""

    @abstractmethod
    def join(self, tokens: Tokens, frame: Frame, dtype: torch.dtype) -> Joined:
        """The rows end to end. Their columns are laid out alike, in the same dtype."""

    @abstractmethod
    def pad(self, tokens: Tokens, frame: Frame, padding: Padding) -> Matrix:
        """No row may be longer than the padding's width."""

    @abstractmethod
    def pad_column(self, tokens: Tokens, frame: Frame, padding: Padding, name: str) -> torch.Tensor:
        """One of the tokens' columns, laid out as `pad` lays out their ids."""


class Backend(ABC):
    """Takes text to tokens on one device. Any number of threads may call it."""

    pipeline: Pipeline
    collator: Collator
    device: torch.device

    @abstractmethod
    def schedule(self, mode: Mode) -> Schedule:
        """What it runs in a mode, with the tables on its device."""

    @abstractmethod
    def kernels(self, mode: Mode) -> Iterator[tuple[Kernel, Signature]]:
        """The builds that the mode's schedule needs."""

    @abstractmethod
    def source_of(self, text: Text) -> Input:
        """The form in which this back end would rather read a `Text`."""

    def source_of_strings(self, texts: Sequence[object]) -> Input:
        """The same for a list, whose items may prove not to be strings."""
        return rows_of_strings(texts)

    @abstractmethod
    def fits_one_run(self, source: Input, request: Request) -> bool:
        """Whether a batch is small enough for `encode`."""

    @abstractmethod
    def encode(self, source: Input, request: Request) -> Tokens:
        """One run. It raises `BadText` if a row is not Unicode."""

    @abstractmethod
    def encode_in_parts(self, source: Input, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        """As many runs as a large batch needs."""

    @abstractmethod
    def encode_padded(
        self, text: Text, specials: int, frame: Frame, padding: Padding
    ) -> tuple[Matrix, torch.Tensor]:
        """Never waits for the device. Bad input gives all padding, and a status that is not zero."""

    def encode_short(self, text: str, specials: int) -> list[int] | None:
        """The ids of one string, with no template; or None if it has to go the usual way."""
        return None

    def prefers_no_sync(self, text: Text) -> bool:
        """Whether `encode_padded` is the better way to pad this text to a fixed shape."""
        return False

    def runner_for(self, *batches: object, request: Request = Request()) -> "Backend":  # noqa: B008
        """This back end; or another, if that would be quicker for these texts or this one fails its check."""
        return self

    def receive(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Brings the results of `runner_for` to this device."""
        return list(tensors)

    def check_process(self) -> None:  # noqa: B027
        """Raises if this back end cannot be used in this process."""

    @property
    def letter_sizes(self) -> list[int]:
        """How many tokens each letter makes alone. The text after a cut starts with a spare letter."""
        return self.pipeline.cached("letters", self._count_letters)

    def _count_letters(self) -> list[int]:
        with self.encode(rows_of_strings(string.ascii_lowercase), Request()) as tokens:
            return (tokens.ends[: tokens.rows] - tokens.starts[: tokens.rows]).tolist()
