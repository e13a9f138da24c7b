"""Cuts fragments on the CPU: by each two bytes, and then again wherever bytes cannot tell.

The first pass is right between any two ASCII characters. The second asks the fragmenter itself, on
both sides of each other character.
"""

import functools
from typing import NamedTuple

import numpy as np

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    LANES,
    U8,
    block_between,
    choose,
    device,
    highest_bit,
    load_lanes,
    load_word,
    low_bits,
    lowest_bit,
    pick,
    store_lanes,
    without_lowest_bit,
    wrapping_add,
)
from gputok.stages import utf8
from gputok.stages.fragments import ALWAYS, Fragmenter
from gputok.stages.stream import SKIP, Stream
from gputok.structures.tensors import table


class ByteFragmenter(NamedTuple):
    fragmenter: Fragmenter
    starts: U8  # [byte, the byte before]: START or 0.

    @device
    def correct(self, text: U8, block: int, length: int, last_char: int, starts: U8) -> int:
        """Takes, and returns for the next block, where the last character before a block starts."""
        inner = block_between(text, block, 0x80, 0xBF)
        chars = ~inner & low_bits(length - block)
        others = block_between(text, block, 0xC0, 0xFF)
        # A carry runs through a character's inner bytes to the next. The block's first always gets one.
        unsure = (others | wrapping_add(others << 1 | 1, inner)) & chars
        while unsure:
            lane, unsure = lowest_bit(unsure), without_lowest_bit(unsure)
            earlier = chars & ~(-1 << lane)
            before = utf8.char_word(text, choose(earlier != 0, block + highest_bit(earlier), last_char))[0]
            starts[block + lane] = self.fragmenter.start_between(
                before, utf8.char_word(text, block + lane)[0]
            )
        return block + highest_bit(chars)


@Kernel
def cut_fragments(item: int, tables: ByteFragmenter, stream: Stream, starts: U8) -> None:
    length, last_char = stream.length(), 0
    for at in range(0, length, 8):
        for k in range(at, at + 8):
            starts[k + 1] = tables.starts[load_word(stream.text, k) & 0xFFFF]
    for block in range(0, length, BLOCK):
        last_char = tables.correct(stream.text, block, length, last_char, starts)
    for at in range(0, length, LANES):
        marks = load_lanes(stream.marks, at)
        store_lanes(stream.marks, at, pick(marks & SKIP, marks, marks | load_lanes(starts, at)))


@functools.lru_cache(maxsize=8)
def build_byte_fragmenter(fragmenter: Fragmenter) -> ByteFragmenter:
    starts = np.zeros((0x100, 0x100), np.uint8)
    starts[:0x80, :0x80] = fragmenter.cuts.numpy().reshape(-1, 0x100)[:0x80, :0x80].T & ALWAYS
    return ByteFragmenter(fragmenter, table(starts, np.uint8))
