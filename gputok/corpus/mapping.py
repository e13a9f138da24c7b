"""Maps a file into memory without keeping it open.

Shuffling needs every shard mapped at once. Before Python 3.13 its `mmap` holds a descriptor for each
map, and a process may often have only 1,024. `torch.from_file` holds none, but its maps are writable,
and Linux refuses one of those that is larger than the machine's memory.
"""

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from gputok.errors import StorageError


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def map_file(path: Path) -> np.ndarray:
    """Its bytes, read-only. They stay mapped for as long as any view of them lives."""
    try:
        if not path.stat().st_size:  # No system maps an empty file.
            return np.zeros(0, np.uint8)
        if os.name != "posix":
            return np.memmap(path, np.uint8, "r")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise StorageError(f"{path} could not be mapped into memory: {error.strerror}.") from error
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False  # A thread may still read it.
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
