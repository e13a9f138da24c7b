"""How large a stream's buffers are."""

from gputok.errors import UnsupportedError
from gputok.limits import MAX_GROWTH, MAX_STREAM_BYTES

_SMALLEST_STEP = 1 << 11


def capacity_for(size: int) -> int:
    """A size rounded up to one of a few, so that workspaces can be reused."""
    if size > MAX_STREAM_BYTES:
        raise UnsupportedError(
            f"A stretch of over {MAX_STREAM_BYTES:,} bytes has to be tokenized at once. Split the row."
        )
    step = max(1 << max(size.bit_length() - 5, 0), _SMALLEST_STEP)
    return min(-(-size // step) * step, MAX_STREAM_BYTES)


def grown(capacity: int, size: int, wanted: int = 0) -> int:
    """The capacity to try after `size` bytes have outgrown this one. `wanted` is their need, if known."""
    most = MAX_GROWTH * size + (1 << 16)
    if capacity >= most:
        raise UnsupportedError(f"The normalisers make this text over {MAX_GROWTH} times longer.")
    return capacity_for(max(min(wanted or 3 * capacity, most, MAX_STREAM_BYTES), capacity + 1))
