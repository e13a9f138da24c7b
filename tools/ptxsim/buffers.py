"""Host buffers as global memory: where they lie, and how they are passed."""

import ctypes
import struct
from typing import Any

import numpy as np

from .parser import PtxError

Extent = tuple[int, int]  # The address of the first byte, and of the one after the last.
_NEAR = 256  # A fault this few bytes outside a buffer is described by that buffer.
_Empty = ctypes.c_ubyte * 0


def allocate(size: int) -> Any:
    """Zeroed bytes, aligned as the driver aligns them, with a gap after them that no other buffer has."""
    memory = bytearray(size + 1024)
    return (ctypes.c_ubyte * size).from_buffer(memory, -address(memory) % 512)


def address(buffer: Any) -> int:
    return ctypes.addressof(_Empty.from_buffer(buffer))


def extent(buffer: Any, is_written: bool = True) -> Extent:
    if hasattr(buffer, "data_ptr"):
        if not (buffer.is_cpu and buffer.is_contiguous()):
            raise PtxError("A tensor must be contiguous, and on the CPU.")
        return (start := buffer.data_ptr()), start + buffer.nbytes
    view = memoryview(buffer)
    if not view.c_contiguous or (view.readonly and is_written):
        raise PtxError("A buffer must be contiguous, and writable unless it is in `read_only`.")
    start = np.frombuffer(view, np.uint8).ctypes.data if view.readonly else address(view)
    return start, start + view.nbytes


def merged(extents: list[Extent]) -> list[int]:
    """Starts and ends in order, with overlapping views joined. The first range is empty, at zero."""
    edges = [0, 0]
    for start, end in sorted(extents):
        if start < edges[-1]:
            edges[-1] = max(edges[-1], end)
        elif start < end:
            edges += start, end
    return edges


def bytes_of(value: Any, size: int) -> bytes:
    """A parameter as the kernel reads it."""
    if isinstance(value, float):
        return struct.pack("<f" if size == 4 else "<d", value)
    if isinstance(value, bytes):
        if len(value) != size:
            raise PtxError(f"A parameter of {size} bytes was given {len(value)}.")
        return value
    number = value if isinstance(value, int) else extent(value, is_written=False)[0]
    return number.to_bytes(size, "little", signed=number < 0)


def is_buffer(value: Any) -> bool:
    return not isinstance(value, (int, float, bytes))


def describe(at: int, groups: dict[str, list[Any]]) -> str:
    """Names the buffer that holds the address, or the nearest one, since an address alone says little."""
    found = []
    for group, values in groups.items():
        for index, value in enumerate(values):
            if group != "params" or is_buffer(value):
                start, end = extent(value, is_written=False)
                place = f" The address is byte {at - start} of {group}[{index}], which has {end - start}."
                found.append((max(start - at, at + 1 - end, 0), place))
    distance, place = min(found, key=lambda pair: pair[0], default=(_NEAR, ""))
    return place if distance < _NEAR else ""
