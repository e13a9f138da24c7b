"""A batch in host memory, read where it lies: Python's strings are not copied or encoded.

    entry:  | address | count of units | width | weight of all rows up to and including this |

The width is 1, 2 or 4 for a string's code units, as CPython stores them, or UTF8 for bytes. A
row's weight is its count plus one, for its ROW byte. Strings are encoded after all on a Python
whose layout `strings` does not know.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok.errors import InvalidTypeError
from gputok.inputs import strings
from gputok.inputs.strings import ADDRESS, ASCII, COUNT, ENTRY, UTF8, WEIGHT, WIDTH  # noqa: F401
from gputok.structures.tensors import byte_table, ends_of


class HostRows(NamedTuple):
    table: torch.Tensor  # [rows, ENTRY], flat.
    size: int
    weight: int
    owner: Any  # Keeps the memory alive.
    trust: int = 0  # For a rendered chat: how far from each byte lies the flag that says it is trusted.

    def entries(self) -> np.ndarray:
        return self.table.numpy()[: ENTRY * self.size].reshape(-1, ENTRY)

    def with_entries(self, entries: np.ndarray) -> "HostRows":
        """Other rows, or parts of rows, in the same memory."""
        return rows_of_entries(entries, self.owner)._replace(trust=self.trust)


def rows_of_entries(entries: np.ndarray, owner: Any) -> HostRows:
    """Takes over an array of entries, and works out their weights."""
    np.cumsum(entries[:, COUNT] + 1, out=entries[:, WEIGHT])
    weight = int(entries[-1, WEIGHT]) if len(entries) else 0
    return HostRows(torch.from_numpy(entries.ravel()), len(entries), weight, owner)


def rows_of_bytes(data: torch.Tensor, offsets: np.ndarray) -> HostRows:
    """The offsets must have been checked."""
    entries = np.empty((len(offsets) - 1, ENTRY), np.int64)
    entries[:, ADDRESS] = offsets[:-1] + data.data_ptr()
    entries[:, COUNT], entries[:, WIDTH] = np.diff(offsets), UTF8
    return rows_of_entries(entries, data)


def rows_of_strings(texts: Sequence[Any]) -> HostRows:
    items = tuple(texts)
    if strings.layout_is_known():
        table, weight = strings.describe(items)
        if weight >= 0:
            return HostRows(table, len(items), weight, items)
    for row, item in enumerate(items):
        if not isinstance(item, str):
            raise InvalidTypeError(f"Row {{row}} is {type(item).__name__}, not str: {item!r:.60}", row=row)
    # A subclass, such as NumPy's, keeps its text elsewhere, so it too goes by the public API. A lone
    # surrogate is let through here, to be found with its row like any other bytes that are not UTF-8.
    encoded = [str.encode(item, errors="surrogatepass") for item in items]
    return rows_of_bytes(byte_table(b"".join(encoded)), ends_of(list(map(len, encoded))))
