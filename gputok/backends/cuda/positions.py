"""Builds the indexes of characters and of words on CUDA, and then locates each token with a thread."""

from gputok.backends.cuda.slots import SliceOutput
from gputok.backends.cuda.sums import Sums
from gputok.backends.cuda.tiles import (
    STRETCH,
    THREADS,
    TILE,
    advanced_row,
    bytes_with,
    char_starts,
    share_of_tokens,
)
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import BLOCK, I32, count_bits, device
from gputok.runtime.warp import WARP, load_vector, store_vector, warp_prefix
from gputok.stages.borrowed_origins import BorrowOrigins
from gputok.stages.positions import BitIndex, Locator, Positions, word_starts
from gputok.stages.stream import EVENT, SKIP, START, Stream


@Kernel
def borrow_origins(item: int, rule: BorrowOrigins, stream: Stream) -> None:
    """Neighbouring lanes take neighbouring bytes of their stretch."""
    first = (item & -WARP) * TILE
    for at in range(first + (item & (WARP - 1)), min(first + STRETCH, stream.length()), WARP):
        rule.apply(stream, at)


@Kernel
def index_bits(item: int, stream: Stream, of_words: int, index: BitIndex, sums: Sums) -> None:
    """A thread takes BLOCK bytes. It counts the bits before them only as far back as its own block's."""
    first, length, bits = item * BLOCK, stream.length(), 0
    if (item & -THREADS) * BLOCK >= length:
        return
    if first < length:
        bits = _word_bits(stream, first) if of_words else _char_bits(stream, first)
    through = warp_prefix(count_bits(bits), item & (WARP - 1))
    before = sums.add(item, through) + through - count_bits(bits)
    if first < length:
        store_vector(index.cells, 2 * item, bits, before)


@Kernel
def finish_index(item: int, stream: Stream, index: BitIndex, sums: Sums) -> None:
    if (item & -THREADS) * BLOCK >= stream.length():
        return
    before = sums.before_block(item)
    if item * BLOCK < stream.length():
        index.cells[2 * item + 1] += before


@device
def _char_bits(stream: Stream, first: int) -> int:
    bits = 0
    for tile in range(0, BLOCK, TILE):
        bits |= char_starts(*load_vector(stream.text, first + tile)) << tile
    return bits


@device
def _word_bits(stream: Stream, first: int) -> int:
    starts = skipped = events = 0
    for tile in range(0, BLOCK, TILE):
        low, high = load_vector(stream.marks, first + tile)
        starts |= bytes_with(low, high, START) << tile
        skipped |= bytes_with(low, high, SKIP) << tile
        events |= bytes_with(low, high, EVENT) << tile
    return word_starts(starts, skipped, events, int(first > 0 and (stream.marks[first - 1] & SKIP) != 0))


@Kernel
def locate_tokens(item: int, found: Positions, locator: Locator, output: SliceOutput, rows: int) -> None:
    offsets = output.offsets
    first, stop, row = share_of_tokens(item, offsets, rows)
    for index in range(first, stop, WARP):
        row = advanced_row(offsets, rows, row, index)
        marker, end = output.markers[row], output.ends[index]
        low = _end_before(output.ends, offsets[row], index, marker)
        locator.locate(found, index, output.ids[index], low, end, locator.counts_before(marker))


@device
def _end_before(ends: I32, first: int, index: int, marker: int) -> int:
    """The last end in the row that is not this token's. A long run of tokens may end together."""
    if index > first and ends[index - 1] == ends[index]:
        low, end = first, ends[index]
        while low < index:
            middle = (low + index) >> 1
            low, index = (middle + 1, index) if ends[middle] < end else (low, middle)
    return ends[index - 1] if index > first else marker
