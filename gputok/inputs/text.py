"""Text as tensors."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch

from gputok.errors import InvalidTypeError, InvalidValueError, check_choice
from gputok.inputs import containers
from gputok.inputs.packing import pack_rows
from gputok.inputs.rows import rows_of_strings


class Text:
    """A batch of texts as UTF-8: row k is `data[offsets[k] : offsets[k + 1]]`.

    `data` is a flat uint8 tensor, and `offsets` holds `rows + 1` integers on the same device. Their
    values are checked when the text is tokenized, so making a `Text` never synchronises.
    """

    def __init__(self, data: torch.Tensor, offsets: torch.Tensor) -> None:
        if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8:
            raise InvalidTypeError("A Text's data must be a tensor of torch.uint8.")
        if not isinstance(offsets, torch.Tensor) or offsets.dtype not in (torch.int32, torch.int64):
            raise InvalidTypeError("A Text's offsets must be a tensor of torch.int64 or torch.int32.")
        if data.dim() != 1 or offsets.dim() != 1 or offsets.numel() < 1:
            raise InvalidValueError("A Text's data and offsets must be flat, with rows + 1 offsets.")
        if data.device != offsets.device:
            raise InvalidValueError(
                f"A Text's data is on {data.device}, but its offsets are on {offsets.device}."
            )
        self._data, self._offsets = data.contiguous(), offsets.to(torch.int64).contiguous()

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def offsets(self) -> torch.Tensor:
        return self._offsets

    @property
    def device(self) -> torch.device:
        return self._data.device

    @classmethod
    def from_strings(cls, texts: str | Iterable[str], *, errors: str = "strict") -> "Text":
        """Packs strings on the CPU. With `errors="replace"`, a lone surrogate becomes U+FFFD."""
        check_choice("errors", errors, "strict", "replace")
        if containers.is_arrow(texts):
            return cls(*containers.arrow_buffers(texts))
        strings = containers.as_list(texts)
        packed = pack_rows(rows_of_strings(strings)) or pack_rows(
            rows_of_strings(containers.repaired(strings, errors == "replace"))
        )
        assert packed
        return cls(*packed)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Text":
        return Text(
            *(t.to(torch.device(device), non_blocking=non_blocking) for t in (self._data, self._offsets))
        )

    def pin_memory(self) -> "Text":
        """A copy in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return Text(self._data.pin_memory(), self._offsets.pin_memory())

    def tolist(self) -> list[str]:
        """The rows as strings. It synchronises, and raises if one is not UTF-8."""
        ends, data = containers.checked_offsets(self._data, self._offsets), self._data.cpu().numpy()
        try:
            if len(self) > 16 and ends[-1] - ends[0] < 256 * len(
                self
            ):  # One split is quicker for short rows.
                apart = np.insert(data[ends[0] : ends[-1]], ends[1:-1] - ends[0], 0)
                if len(rows := str(apart.data, "utf-8").split("\0")) == len(
                    self
                ):  # None has a NUL of its own.
                    return rows
            view = data.data
            return [str(view[start:end], "utf-8") for start, end in pairwise(ends.tolist())]
        except UnicodeDecodeError:
            return containers.repaired(containers.byte_rows(self._data, self._offsets), replace=False)

    def __len__(self) -> int:
        return self._offsets.numel() - 1

    def __repr__(self) -> str:
        return f"Text(rows={len(self)}, bytes={self._data.numel()}, device={self.device})"


class TrustedText(Text):
    """A rendered chat: `trusted` is 1 for each byte that the template itself wrote."""

    trusted: torch.Tensor


class ArrowStrings(Protocol):
    """An Arrow array of strings, chunked or not."""

    def to_pylist(self) -> list[Any]: ...


# What a call takes. With `is_split_into_words`, each row is a sequence of words.
Texts: TypeAlias = str | Iterable[str] | Iterable[Sequence[str]] | ArrowStrings | Text
