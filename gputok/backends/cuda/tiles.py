"""How threads share a stream out. A thread holds a tile: 16 bytes, as two words from one load.

| tile | tile | ... 32 to a warp: a stretch | ... 4 stretches to a block |
"""

from gputok.backends.layout import row_holding
from gputok.runtime.language import (
    EACH_BYTE,
    I64,
    U8,
    choose,
    device,
    int32,
    low_bits,
    lowest_bit,
    shift_right,
    wrapping_mul,
)
from gputok.runtime.warp import WARP, load_vector
from gputok.stages.stream import EVENT, SKIP, START, Stream

TILE, THREADS = 16, 128
STRETCH, BLOCK_BYTES, WARPS = TILE * WARP, TILE * THREADS, THREADS // WARP
_TOKENS_PER_THREAD = 8  # In a kernel over tokens. A warp searches for its first row once for all of these.
_SKIPS = SKIP * EACH_BYTE


@device
def byte_of(low: int, high: int, index: int) -> int:
    return int32((choose(index < 8, low, high) >> (8 * (index & 7))) & 0xFF)


@device
def _word_bits(word: int, bit: int) -> int:
    return shift_right(wrapping_mul((word >> lowest_bit(bit)) & EACH_BYTE, 0x0102040810204080), 56)


@device
def bytes_with(low: int, high: int, bit: int) -> int:
    """Bit k says whether byte k of a tile has `bit` set."""
    return _word_bits(low, bit) | (_word_bits(high, bit) << 8)


@device
def char_starts(low: int, high: int) -> int:
    """Bit k says whether byte k of a tile is not a continuation byte."""
    return bytes_with(~low | (low << 1), ~high | (high << 1), 0x80)


@device
def marks_of(stream: Stream, at: int) -> tuple[int, int]:
    """A tile's marks. Bytes beyond the end of the text, where the buffer holds junk, are just SKIP."""
    left = stream.length() - at
    low, high = load_vector(stream.marks, at)
    if left < TILE:
        low = (low & low_bits(8 * left)) | (_SKIPS & ~low_bits(8 * left))
        high = (high & low_bits(8 * left - 64)) | (_SKIPS & ~low_bits(8 * left - 64))
    return low, high


@device
def edges_of(stream: Stream, at: int) -> int:
    """A bit for each byte of a tile at which a piece, an event or a skipped run begins."""
    low, high = marks_of(stream, at)
    skipped, after_skip = bytes_with(low, high, SKIP), at > 0 and (stream.marks[at - 1] & SKIP) != 0
    opens = bytes_with(low | (low >> 2), high | (high >> 2), START)  # EVENT is START shifted by two.
    return (opens | (skipped ^ ((skipped << 1) | after_skip))) & low_bits(min(stream.length() - at, TILE))


assert EVENT == (START << 2)


@device
def next_edge(stream: Stream, has_edge: U8, at: int, stop: int) -> int:
    """The first edge in [at, stop), or `stop`. The stream's last byte is always an edge.

    `has_edge` has a flag for each stretch, so that a long piece is crossed a stretch at a time.
    """
    tile = at & -TILE
    edges = edges_of(stream, tile) & (-1 << (at - tile))
    while not edges and tile + TILE < stop:
        tile += TILE
        if tile & (STRETCH - 1) or has_edge[tile // STRETCH]:
            edges = edges_of(stream, tile)
        else:
            tile += STRETCH - TILE
    return min(tile + lowest_bit(edges), stop) if edges else stop


def threads_for_tokens(count: int) -> int:
    return -(-count // (WARP * _TOKENS_PER_THREAD)) * WARP


@device
def share_of_tokens(item: int, offsets: I64, rows: int) -> tuple[int, int, int]:
    """A lane takes every 32nd token of its warp's: its first, where they stop, and the warp's first row."""
    first = (item & -WARP) * _TOKENS_PER_THREAD
    stop = min(first + WARP * _TOKENS_PER_THREAD, offsets[rows])
    return first + (item & (WARP - 1)), stop, row_holding(offsets, 0, rows - 1, first)


@device
def advanced_row(offsets: I64, rows: int, row: int, index: int) -> int:
    """The row that holds a token, which is `row` or, most likely, one soon after it."""
    if index >= offsets[row + 1]:
        step = 1
        while row + step < rows and offsets[row + step] <= index:
            row, step = row + step, 2 * step
        row = row_holding(offsets, row, min(row + step, rows) - 1, index)
    return row
