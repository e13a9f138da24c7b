"""Marks the starts of fragments on CUDA. A thread takes the characters that start in its tile."""

from gputok.backends.cuda.tiles import TILE, bytes_with, char_starts, marks_of
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import choose, lowest_bit, without_lowest_bit
from gputok.runtime.warp import load_vector, store_vector
from gputok.stages import utf8
from gputok.stages.fragments import Fragmenter
from gputok.stages.stream import SKIP, Stream


@Kernel
def cut_fragments(item: int, fragmenter: Fragmenter, stream: Stream) -> None:
    at = item * TILE
    if at >= stream.length():
        return
    (low, high), (low_marks, high_marks) = load_vector(stream.text, at), marks_of(stream, at)
    chars = char_starts(low, high) & ~bytes_with(low_marks, high_marks, SKIP)
    before = utf8.char_word(stream.text, utf8.char_start(stream.text, max(at - 1, 0)))[0]
    while chars:
        k, chars = lowest_bit(chars), without_lowest_bit(chars)
        word = utf8.char_word(stream.text, at + k)[0]
        start, before = fragmenter.start_between(before, word) << (8 * (k & 7)), word
        low_marks, high_marks = low_marks | choose(k < 8, start, 0), high_marks | choose(k < 8, 0, start)
    store_vector(stream.marks, at, low_marks, high_marks)
