"""Whatever a caller passes as texts, as host rows or as a `Text`."""

import itertools
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch

from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.inputs.rows import HostRows, rows_of_bytes

BAD_OFFSETS = "A Text's offsets must start at 0 or more, never decrease, and end within its data."
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_list(texts: Any) -> list[Any] | tuple[Any, ...]:
    if isinstance(texts, list | tuple):
        return texts
    if isinstance(texts, str):
        return (texts,)
    if (
        not isinstance(texts, Iterable)
        or isinstance(texts, bytes | bytearray | Mapping | Set)
        or getattr(texts, "ndim", 1) != 1
    ):
        raise InvalidTypeError(f"Expected a string or a sequence of strings, not {type(texts).__name__}.")
    for method in ("to_pylist", "tolist"):
        if hasattr(texts, method):
            return getattr(texts, method)()
    return list(texts)


def is_arrow(texts: Any) -> bool:
    return type(texts).__module__.startswith("pyarrow") and hasattr(texts, "null_count")


def arrow_buffers(array: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of an Arrow string array, shared rather than copied, and its offsets."""
    import pyarrow as pa

    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        raise InvalidTypeError(f"Expected an Arrow array of strings, not of {array.type}.")
    array = array.cast(pa.large_string())  # This brings out the nulls among a dictionary's values.
    if array.null_count:
        row = array.is_null().to_pylist().index(True)
        raise InvalidTypeError("Row {row} is null, not a string.", row=row)
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    _, offsets, data = array.buffers()
    if not len(array) or not data:
        return torch.from_numpy(np.zeros(0, np.uint8)), torch.from_numpy(np.zeros(len(array) + 1, np.int64))
    ends = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return torch.from_numpy(np.asarray(_Writable(data))), torch.from_numpy(ends.copy())


class _Writable:
    """Shows a read-only buffer to NumPy as writable, since torch has no other kind of tensor."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self.__array_interface__ = {
            "shape": (buffer.size,),
            "typestr": "|u1",
            "data": (buffer.address, False),
            "version": 3,
        }


def checked_offsets(data: torch.Tensor, offsets: torch.Tensor) -> np.ndarray:
    """A copy of the offsets in host memory, which nobody else can change."""
    ends = offsets.cpu().numpy().copy()
    if ends[0] < 0 or ends[-1] > len(data) or (ends[1:] < ends[:-1]).any():
        raise InvalidValueError(BAD_OFFSETS)
    return ends


def host_rows(data: torch.Tensor, offsets: torch.Tensor, trusted: torch.Tensor | None = None) -> HostRows:
    """`trusted` has a flag for each byte of `data`."""
    data, ends = data.cpu(), checked_offsets(data, offsets)
    if trusted is None:
        return rows_of_bytes(data, ends)
    flags = trusted.cpu()
    return rows_of_bytes(data, ends)._replace(owner=(data, flags), trust=flags.data_ptr() - data.data_ptr())


def byte_rows(data: torch.Tensor, offsets: torch.Tensor) -> list[bytes]:
    ends, content = checked_offsets(data, offsets).tolist(), data.cpu().numpy()
    return [content[start:end].tobytes() for start, end in itertools.pairwise(ends)]


def repaired(rows: Iterable[str | bytes], replace: bool) -> list[str]:
    """Rows with U+FFFD for whatever is not Unicode. Unless `replace`, raises for the first such."""
    texts = []
    for number, row in enumerate(rows):
        try:
            if isinstance(row, bytes):
                row = row.decode(errors="replace" if replace else "strict")
            elif not replace:
                row.encode()
        except UnicodeError as error:
            what = "invalid UTF-8" if isinstance(row, bytes) else "a lone surrogate"
            raise InvalidValueError(
                f"Row {{row}} has {what} at position {error.start}. "  # type: ignore[attr-defined]
                'Pass errors="replace" to read it as U+FFFD.',
                row=number,
            ) from None
        texts.append(_SURROGATE.sub("\ufffd", row))
    return texts
