"""Packs host rows into the data and offsets of a `Text`, on all threads.

Threads take parts of equal weight, which may begin and end within a row. They measure every part
first, and then write each where the sizes of those before it lead.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gputok.inputs import strings
from gputok.inputs.rows import ADDRESS, ASCII, COUNT, ENTRY, UTF8, WEIGHT, WIDTH, HostRows
from gputok.inputs.transcode import write_row
from gputok.runtime import threads
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, U8, Ints, atomic_add, device, host_memory
from gputok.structures.tensors import CPU, Allocator

_PART_WEIGHT = 1 << 17
_BLOCK_ROWS = 1 << 13  # So many short strings fit in a core's own cache.
_describe = strings.describe_strings.function
_MEASURED, _WRITTEN, _IS_INVALID, _SIZES = range(4)  # The words of `Portions.progress`.
_SPARE = 4 * ENTRY  # Words from one part's spare entry to the next, so that they share no cache line.


class Portions(NamedTuple):
    table: I64
    first: int  # Row.
    stop: int
    start: int  # The weight of the rows before `first`.
    total: int  # Of parts.
    # How many parts have been taken in each pass; whether some row is not Unicode; and from _SIZES
    # on, each part's size in bytes, and later where it ends.
    progress: I64
    spare: I64  # An entry for each part, to describe the share of a row that lies in it.

    @device
    def first_row(self, part: int) -> int:
        low, high = self.first, self.stop
        while low < high:
            middle = (low + high) >> 1
            is_before = self.table[ENTRY * middle + WEIGHT] <= self.start + part * _PART_WEIGHT
            low, high = (middle + 1, high) if is_before else (low, middle)
        return low

    @device
    def share(self, part: int, row: int) -> bool:
        """Describes what a part has of a row in the part's spare entry. Returns whether the row ends here."""
        entry, own = ENTRY * row, _SPARE * part
        count, width = self.table[entry + COUNT], self.table[entry + WIDTH]
        low = self.start + part * _PART_WEIGHT - (self.table[entry + WEIGHT] - count - 1)
        first, stop = max(low, 0), min(low + _PART_WEIGHT, count)
        if width == UTF8:  # It is checked as it is written, so the part where it starts takes it all.
            first, stop = 0, count if -_PART_WEIGHT < low <= 0 else 0
        self.spare[own + ADDRESS] = self.table[entry + ADDRESS] + first * max(width, 1)
        self.spare[own + COUNT], self.spare[own + WIDTH] = stop - first, width
        return low + _PART_WEIGHT > count


@device
def _size_of_units(units: Ints, count: int) -> int:
    size = count
    for k in range(count):
        size += (units[k] >= 0x80) + (units[k] >= 0x800) + (units[k] >= 0x10000)
    return size


@device
def _size_of_entry(table: I64, entry: int) -> int:
    address, count, width = table[entry + ADDRESS], table[entry + COUNT], table[entry + WIDTH]
    if width == 4:
        return _size_of_units(host_memory(address, 4), count)
    if width == 2:
        return _size_of_units(host_memory(address, 2), count)
    return _size_of_units(host_memory(address, 1), count) if width > ASCII else count


@Kernel
def measure_parts(item: int, parts: Portions) -> None:
    part = atomic_add(parts.progress, _MEASURED, 1)
    while part < parts.total:
        row, size, has_ended = parts.first_row(part), 0, True
        while row < parts.stop and has_ended:
            has_ended = parts.share(part, row)
            row, size = row + 1, size + _size_of_entry(parts.spare, _SPARE * part)
        parts.progress[_SIZES + part] = size
        part = atomic_add(parts.progress, _MEASURED, 1)


@Kernel
def write_parts(item: int, parts: Portions, data: U8, offsets: I64) -> None:
    part = atomic_add(parts.progress, _WRITTEN, 1)
    if part == 0:
        offsets[0] = 0
    while part < parts.total:
        row, has_ended = parts.first_row(part), True
        out = parts.progress[_SIZES + part - 1] if part else 0
        while row < parts.stop and has_ended:
            has_ended = parts.share(part, row)
            row, out = row + 1, write_row(parts.spare, _SPARE // ENTRY * part, data, out)
            if out < 0:
                parts.progress[_IS_INVALID] = 1
                return
            if has_ended:
                offsets[row - parts.first] = out
        part = atomic_add(parts.progress, _WRITTEN, 1)


def _in_host_memory(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device=CPU)


Packed = tuple[torch.Tensor, torch.Tensor]  # The data and the offsets.


def pack_rows(
    rows: HostRows, buffer: Allocator = _in_host_memory, first: int = 0, stop: int | None = None
) -> Packed | None:
    """The rows from `first` to `stop`, or None if one is not valid Unicode."""
    stop, weights = rows.size if stop is None else stop, rows.entries()[:, WEIGHT]
    workers = threads.count()
    start, end = (int(weights[row - 1]) if row else 0 for row in (first, stop))
    count = -((start - end) // _PART_WEIGHT)
    progress, spare = np.zeros(_SIZES + count, np.int64), _in_host_memory(_SPARE * count, torch.int64)
    parts = Portions(rows.table, first, stop, start, count, torch.from_numpy(progress), spare)
    threads.for_each(min(count, workers), lambda _: measure_parts(parts))
    size = int(progress[_SIZES:].cumsum(out=progress[_SIZES:])[-1]) if count else 0
    data, offsets = buffer(size, torch.uint8), buffer(stop - first + 1, torch.int64)
    threads.for_each(min(count, workers) or 1, lambda _: write_parts(parts, data, offsets))
    return None if progress[_IS_INVALID] else (data, offsets)


class Draft(NamedTuple):
    """Blocks of rows, in the order in which they were packed."""

    data: U8
    offsets: I64  # Each within its block.
    starts: I64  # By block, as `sizes` is.
    sizes: I64
    used: I64
    capacity: int
    block_rows: int


@Kernel
def pack_block(
    item: int, texts: int, count: int, str_type: int, table: I64, draft: Draft, block: int
) -> None:
    """`texts` is the address of a tuple. It leaves the block's size at -1 if it fails."""
    _describe(0, texts, count, str_type, table)
    if table[ENTRY * count] < 0:
        return
    size = 0
    for row in range(count):
        size += _size_of_entry(table, ENTRY * row)
    start = out = atomic_add(draft.used, 0, size)
    if start + size > draft.capacity:
        return
    for row in range(count):
        out = write_row(table, row, draft.data, out)
        if out < 0:
            return
        draft.offsets[block * draft.block_rows + row + 1] = out - start
    draft.starts[block], draft.sizes[block] = start, size


@Kernel
def order_blocks(item: int, draft: Draft, first: int, step: int, rows: int, ends: I64, data: U8) -> None:
    for block in range(first, (rows - 1) // draft.block_rows + 1, step):
        source, size = draft.starts[block], draft.sizes[block]
        target = ends[block] - size
        for at in range(size):
            data[target + at] = draft.data[source + at]
        for row in range(block * draft.block_rows, min((block + 1) * draft.block_rows, rows)):
            draft.offsets[row + 1] += target


def pack_short_strings(texts: Sequence[object], capacity: int, buffer: Allocator) -> Packed | None:
    """For very many short strings, where much of the time goes in Python's counts of references.

    Each thread takes a block of strings, packs it and lets go of it while it is in the cache, so
    that one thread counts while the others pack. None unless all are plain, valid strings that
    have at most `capacity` bytes together.
    """
    if not (rows := len(texts)) or not strings.layout_is_known():
        return None
    blocks, offsets = -(-rows // _BLOCK_ROWS), buffer(rows + 1, torch.int64)
    starts, sizes, used = torch.from_numpy(np.full((3, blocks), [[0], [-1], [0]], np.int64))
    draft = Draft(buffer(capacity, torch.uint8), offsets, starts, sizes, used, capacity, _BLOCK_ROWS)

    def pack(block: int) -> None:
        first, stop = block * _BLOCK_ROWS, min((block + 1) * _BLOCK_ROWS, rows)
        own, table = tuple(texts[first:stop]), _in_host_memory(ENTRY * _BLOCK_ROWS + 1, torch.int64)
        if len(own) == stop - first:  # Another thread may have shortened the list.
            pack_block(id(own), len(own), id(str), table, draft, block)

    threads.for_each(blocks, pack)
    if sizes.min() < 0:
        return None
    ends, workers = sizes.cumsum(0), min(blocks, threads.count())
    data, offsets[0] = buffer(int(ends[-1]), torch.uint8), 0
    threads.for_each(workers, lambda k: order_blocks(draft, k, workers, rows, ends, data))
    return data, offsets
