"""Megatron's indexed format. `.bin` is the ids, end to end. `.idx` is, all little-endian:

| MMIDIDX\\0\\0 | version: u64 | dtype: u8 | sequences: u64 | document marks: u64 |
| each sequence's length: i32 | its byte offset in .bin: i64 | marks 0, 1, ... n: i64 |

Two more files are ours. Conversations have a `.mask`: a byte for each id, 1 if it has a label. If any
record gave no document, `.gaps` has an i64 for each such: how many of the shard's documents precede it.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from gputok.corpus.mapping import map_file
from gputok.errors import FormatError
from gputok.structures.tensors import ends_of

GAPS = ".gaps"

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_CODES = {"uint16": 8, "int32": 4}
_DOCUMENTS_AT_ONCE = 1 << 18


def dtype_for(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "int32"


def index_bytes(lengths: IO[bytes], count: int, dtype: str) -> Iterator[bytes]:
    """The index, a piece at a time, from a file of `count` lengths as the index has them."""

    def stretches() -> Iterator[bytes]:
        lengths.seek(0)
        return iter(lambda: lengths.read(4 * _DOCUMENTS_AT_ONCE), b"")

    yield _HEADER.pack(_MAGIC, 1, _CODES[dtype], count, count + 1)
    yield from stretches()
    tokens = 0
    for stretch in stretches():
        ends = tokens + ends_of(np.frombuffer(stretch, "<i4"))
        yield (ends[:-1] * np.dtype(dtype).itemsize).astype("<i8").tobytes()
        tokens = ends[-1]
    for start in range(0, count + 1, _DOCUMENTS_AT_ONCE):
        yield np.arange(start, min(start + _DOCUMENTS_AT_ONCE, count + 1), dtype="<i8").tobytes()


class Shard:
    """A shard, mapped into memory."""

    def __init__(self, prefix: Path, has_mask: bool) -> None:
        self.prefix, index = prefix, map_file(prefix.with_suffix(".idx"))
        magic, _, code, count, _ = _HEADER.unpack_from(index.data)
        dtypes = {code: name for name, code in _CODES.items()}
        if magic != _MAGIC or code not in dtypes or len(index) != _HEADER.size + 20 * count + 8:
            raise self.corrupt()
        self.ids = map_file(prefix.with_suffix(".bin")).view(dtypes[code])
        self.mask = map_file(prefix.with_suffix(".mask")) if has_mask else None
        if self.mask is not None and len(self.mask) != len(self.ids):
            raise self.corrupt()
        self.lengths = np.frombuffer(index, "<i4", count, _HEADER.size)
        self.pointers = np.frombuffer(index, "<i8", count, _HEADER.size + 4 * count)

    def span(self, document: int) -> slice:
        start = int(self.pointers[document]) // self.ids.itemsize
        return slice(start, start + int(self.lengths[document]))

    def count_labels(self, documents: np.ndarray) -> int:
        if (mask := self.mask) is None:
            return int(self.lengths[documents].sum(dtype=np.int64))
        return sum(int(np.count_nonzero(mask[self.span(document)])) for document in documents.tolist())

    def corrupt(self) -> FormatError:
        return FormatError(
            f"{self.prefix}.idx is corrupt. Delete it, and run the same `gputok corpus` command again."
        )
