"""The pieces that the piece table lacks, by size, so that the lanes of a warp get work of one length.

Class c holds the starts of pieces of up to `8 << c` bytes, and the last class all longer ones.
"""

from typing import NamedTuple

from gputok.backends.cuda.state import MISSES, SIZE_CLASSES
from gputok.runtime.language import I32, I64, device, highest_bit

SMALLEST_CLASS = 8
LARGEST_CLASS = SMALLEST_CLASS << (SIZE_CLASSES - 2)  # The most bytes in any class but the last.


@device
def size_class(size: int) -> int:
    return min(highest_bit((size - 1) | (SMALLEST_CLASS - 1)) - 2, SIZE_CLASSES - 1)


@device
def queue_start(capacity: int, size_class: int) -> int:
    """Each queue has room for a stream full of its shortest pieces.

    That is a cell for each byte in class 0. Class 1 has pieces of nine bytes or more, so an eighth
    as many cells will do, class 2 a sixteenth, and so on. The formula is the sum of those before.
    """
    return capacity + (capacity >> 2) - (capacity >> (size_class + 1)) if size_class else 0


def queue_cells(capacity: int) -> int:
    return queue_start(capacity, SIZE_CLASSES)


class Queues(NamedTuple):
    starts: I32
    capacity: int  # Of the stream: a multiple of 2,048.
    short_classes: int  # How many classes are encoded in shared memory.

    @device
    def piece(self, size_class: int, index: int) -> int:
        return self.starts[queue_start(self.capacity, size_class) + index]

    @device
    def length(self, state: I64, size_class: int) -> int:
        return state[MISSES + size_class]
