"""The part of the kernel language that only CUDA has: warps, blocks and shared memory.

A warp is 32 threads, its lanes. Every lane must reach a `ballot`, a shuffle or a `warp_barrier`,
and every thread of a block a `barrier`. Only the barriers order memory between threads.
"""

from gputok.runtime.language import F64, I16, I32, I64, Ints, device, int32

WARP = 32


def shared_i16(count: int) -> I16:
    """Memory that a block's threads share, with nothing in it yet. `count` is a constant.

    Each call in the source has memory of its own, however often it is run.
    """


def shared_i32(count: int) -> I32:
    """As `shared_i16`."""


def shared_i64(count: int) -> I64:
    """As `shared_i16`."""


def shared_f64(count: int) -> F64:
    """As `shared_i16`."""


def barrier() -> None:
    """Waits for every thread of the block."""


def warp_barrier() -> None:
    """Waits for every lane of the warp."""


def ballot(condition: bool) -> int:
    """Bit k is lane k's condition."""


def shuffle(value: int, lane: int) -> int:
    """The value that a lane holds, modulo 32. It must fit in 32 signed bits."""


def load_vector(pointer: Ints, index: int) -> tuple[int, int]:
    """Sixteen aligned bytes in one access, as two words."""


def store_vector(pointer: Ints, index: int, low: int, high: int) -> None:
    """Writes sixteen aligned bytes in one access."""


def least_of_4(pointer: I32, index: int) -> int:
    """The least of the four values in sixteen aligned bytes."""


def relaxed(pointer: Ints) -> Ints:
    """The same memory, for values that other threads may write meanwhile. Each access is atomic."""


def atomic_max(pointer: I64, index: int, value: int) -> int:
    """Raises `pointer[index]` to at least `value`, and returns what it held before."""


@device
def warp_prefix(value: int, lane: int) -> int:
    """The sum of the values of this lane and those below it."""
    for step in range(5):
        below = shuffle(value, lane - (1 << step))
        value = int32(value + (below if lane >= (1 << step) else 0))
    return value


@device
def wide_shuffle(value: int, lane: int) -> int:
    """`shuffle` for a value of any size."""
    return (shuffle(value >> 32, lane) << 32) | (shuffle(value, lane) & 0xFFFFFFFF)


@device
def warp_sum(value: int, lane: int) -> int:
    """The sum over all lanes of values of any size."""
    for step in range(5):
        value += wide_shuffle(value, lane ^ (1 << step))
    return value
