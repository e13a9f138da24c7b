"""What a kernel is written with: pointer types, the `device` decorator and the intrinsics.

A kernel is plain Python over ints, floats, pointers and NamedTuples of them. Outside a kernel a
pointer is a contiguous tensor. Inside, `pointer[i]` is always an int64 or a float64, whatever is
stored, so no value is ever unsigned. Kernels cannot allocate or raise.

`frontend` has the statements and expressions that a kernel may hold, and `values` the builtins.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

U8: TypeAlias = Any
I16: TypeAlias = Any
I32: TypeAlias = Any
I64: TypeAlias = Any
F64: TypeAlias = Any
Ints: TypeAlias = Any  # Any integer type: the kernel is compiled once for each.
Lanes: TypeAlias = Any  # LANES bytes, with `&` and `|`. An int stands for itself in every lane. CPU only.

BLOCK = 64  # Bytes that one `block_...` intrinsic tests.
LANES = 32
LOCAL_INTS = 64
EACH_BYTE = 0x0101010101010101  # Times a byte, it gives a word with that byte in all eight places.

Function = TypeVar("Function", bound=Callable[..., Any])
DEVICE_FUNCTIONS: list[Callable[..., Any]] = []


def device(function: Function) -> Function:
    """Makes a function, or a NamedTuple's method, callable from kernels. It is always inlined."""
    DEVICE_FUNCTIONS.append(function)
    return function


def outlined(function: Function) -> Function:
    """Like `device`, but it stays a call on the CPU, so that it takes no registers from a hot loop."""
    function.is_outlined = True  # type: ignore[attr-defined]
    return device(function)


def load_word(pointer: Ints, index: int) -> int:
    """The eight bytes that start at `pointer[index]`, little-endian.

    CUDA reads the two aligned words that hold them, so 16 bytes from there on must be in the buffer.
    """


def store_word(pointer: Ints, index: int, word: int) -> None:
    """Writes eight bytes, starting at `pointer[index]`."""


def block_has(pointer: U8, index: int, bits: int) -> int:
    """Bit k says whether `pointer[index + k] & bits`. `index` is a multiple of BLOCK."""


def block_between(pointer: U8, index: int, low: int, high: int) -> int:
    """Bit k says whether `low <= pointer[index + k] <= high`. `index` is a multiple of BLOCK."""


def load_lanes(pointer: U8, index: int) -> Lanes:
    """The bytes that start at `pointer[index]`."""


def store_lanes(pointer: U8, index: int, lanes: Lanes) -> None:
    """Writes them, starting at `pointer[index]`."""


def pick(condition: Lanes, if_set: Lanes, if_zero: Lanes) -> Lanes:
    """A conditional in each lane."""


def set_lanes(lanes: Lanes) -> int:
    """Bit k says whether lane k is not zero."""


def lanes_of(bits: int) -> Lanes:
    """The other way: lane k is 0xFF if bit k is set, and otherwise 0."""


def even_lanes(first: Lanes, second: Lanes) -> Lanes:
    """Every other byte of the two in a row, from the first: the low bytes of 16-bit units."""


def odd_lanes(first: Lanes, second: Lanes) -> Lanes:
    """The others."""


def store_widened(pointer: I32, index: int, word: int, base: int) -> None:
    """Writes `base` plus each of a word's eight bytes, from `pointer[index]` on."""


def translate(table: U8, lanes: Lanes) -> Lanes:
    """`table[byte]` for each byte that is ASCII, and 0 for the others."""


def least_of_16(pointer: I32, index: int) -> int:
    """The least of `pointer[index : index + 16]`."""


def least_of_64(pointer: I32, index: int) -> int:
    """The least of `pointer[index : index + 64]`."""


def choose(condition: bool, if_true: int, if_false: int) -> int:
    """A conditional that stays a select, for conditions that a branch predictor cannot learn."""


def lowest_bit(mask: int) -> int:
    """The position of the lowest set bit, or 64."""


def highest_bit(mask: int) -> int:
    """The position of the highest set bit, or -1."""


def count_bits(mask: int) -> int:
    """The number of set bits."""


def without_lowest_bit(mask: int) -> int:
    """`mask & (mask - 1)`, defined for the top bit too."""


def shift_right(word: int, bits: int) -> int:
    """`word >> bits`, filling with zeros."""


def int32(value: int) -> int:
    """A value that fits in 32 signed bits. Saying so lets a GPU use one instruction and not two."""


def wrapping_add(left: int, right: int) -> int:
    """The low 64 bits of the sum."""


def wrapping_mul(left: int, right: int) -> int:
    """The low 64 bits of the product."""


def round_to_float32(value: float) -> float:
    """The nearest value that a float32 can hold."""


def prefetch(pointer: Ints, index: int) -> None:
    """Starts fetching `pointer[index]` into the cache. Does nothing on CUDA."""


def atomic_add(pointer: Ints, index: int, amount: int) -> int:
    """Adds to `pointer[index]` and returns what it held before."""


def load_shared(pointer: I64, index: int) -> int:
    """`pointer[index]`, which another thread may be writing. A plain load could be moved past a fence."""


def store_shared(pointer: I64, index: int, value: int) -> None:
    """Writes a word that another thread may be reading."""


def compare_exchange(pointer: I64, index: int, expected: int, value: int) -> bool:
    """Stores `value` if `pointer[index]` still holds `expected`, and says whether it did. CPU only."""


def load_fence() -> None:
    """The loads before it are done before any after it. CPU only."""


def store_fence() -> None:
    """Other threads see the stores before it no later than any after it. CPU only."""


def call_kernel(function: int, block: int) -> None:
    """Runs the kernel at an address on a block of arguments, as `signature.py` describes one. CPU only."""


def local_ints() -> I32:
    """Room for LOCAL_INTS values, until the calling function returns. Never checked."""


def host_memory(address: int, width: int) -> Ints:
    """A pointer to integers of `width` bytes (a constant) that no tensor owns. Never checked."""


@device
def low_bits(count: int) -> int:
    """A mask of the lowest `count` bits: none below 1, all above 63."""
    return -1 if count > 63 else ~(-1 << max(count, 0))


@device
def bytes_equal(word: int, byte: int) -> int:
    """The top bit of each byte of a word that equals `byte`."""
    differences, sevens = word ^ wrapping_mul(byte, EACH_BYTE), 0x7F * EACH_BYTE
    return ~(wrapping_add(differences & sevens, sevens) | differences | sevens)
