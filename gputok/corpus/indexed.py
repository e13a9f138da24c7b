"""Megatron's indexed format. `.bin` is the ids, end to end. `.idx` is, all little-endian:

| MMIDIDX\\0\\0 | version: u64 | dtype: u8 | sequences: u64 | document marks: u64 |
| each sequence's length: i32 | its byte offset in .bin: i64 | marks 0, 1, ... n: i64 |
"""

import struct
from pathlib import Path

import numpy as np

from gputok.errors import FormatError
from gputok.structures.tensors import ends_of

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_CODES = {"uint16": 8, "int32": 4}


def dtype_for(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "int32"


def index_bytes(lengths: np.ndarray, dtype: str) -> bytes:
    pointers = ends_of(lengths)[:-1] * np.dtype(dtype).itemsize
    header = _HEADER.pack(_MAGIC, 1, _CODES[dtype], len(lengths), len(lengths) + 1)
    marks = np.arange(len(lengths) + 1, dtype="<i8")
    return header + lengths.astype("<i4").tobytes() + pointers.astype("<i8").tobytes() + marks.tobytes()


class Shard:
    """A shard, mapped into memory."""

    def __init__(self, prefix: Path) -> None:
        index = np.memmap(prefix.with_suffix(".idx"), np.uint8, "r")
        magic, _, code, count, _ = _HEADER.unpack_from(index.data)
        dtypes = {code: name for name, code in _CODES.items()}
        if magic != _MAGIC or code not in dtypes or len(index) != _HEADER.size + 20 * count + 8:
            raise FormatError(f"{prefix}.idx is corrupt.")
        self.ids = np.memmap(prefix.with_suffix(".bin"), dtypes[code], "r")
        self._lengths = np.frombuffer(index, "<i4", count, _HEADER.size)
        self._pointers = np.frombuffer(index, "<i8", count, _HEADER.size + 4 * count)

    def document(self, number: int) -> np.ndarray:
        start = self._pointers[number] // self.ids.itemsize
        return self.ids[start : start + self._lengths[number]]
