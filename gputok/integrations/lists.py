"""Columns of a `Ragged` as Python's lists, which is most of the cost of a call that returns lists."""

import functools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import TypeVar

import numpy as np

from gputok.collate.options import Side

Item = TypeVar("Item")
Span = tuple[int, int]

_MOST_SHARED = 1 << 19


def int_rows(values: np.ndarray, spans: Iterable[Span]) -> list[list[int]]:
    """`values[start:end].tolist()` for each span, but with None for -1.

    Every list shares the same `int` objects, so it is a fifth of the size. Their addresses are gathered
    as plain numbers and then seen as objects, so that a token's reference count is touched only once.
    """
    highest = int(values.max(initial=0))
    if highest >= _MOST_SHARED:
        objects = np.where(values < 0, None, values)  # type: ignore[call-overload]
    else:
        addresses = _shared_ints(1 << highest.bit_length())[0].take(values)
        layout = addresses.__array_interface__ | {"typestr": "|O", "descr": [("", "|O")]}
        objects = np.asarray(SimpleNamespace(__array_interface__=layout, owner=addresses))
    return [objects[start:end].tolist() for start, end in spans]


@functools.cache
def _shared_ints(count: int) -> tuple[np.ndarray, list[int | None]]:
    """The addresses of `range(count)` and then of None; and the objects, which this cache keeps alive."""
    smaller = _shared_ints(count // 2)[1][:-1] if count > 1 else []
    objects = [*smaller, *range(len(smaller), count), None]
    return np.fromiter(map(id, objects), np.uintp, count + 1), objects


def pair_rows(values: np.ndarray, spans: Iterable[Span]) -> list[list[Span]]:
    """The same for `[tokens, 2]` offsets, with a tuple for each token."""
    return [list(zip(*values[start:end].T.tolist())) for start, end in spans]


def padded(row: list[Item], length: int, filler: Item, side: Side) -> list[Item]:
    padding = [filler] * (length - len(row))
    return padding + row if side == "left" else row + padding
