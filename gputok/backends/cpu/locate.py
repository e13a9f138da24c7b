"""Locates a run's tokens on the CPU, once the model has written their ids and ends."""

from gputok.backends.cpu.load import ROWS_BEFORE, ROWS_DONE
from gputok.backends.cpu.misses import Output
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import BLOCK, I64, block_between, block_has, count_bits, low_bits
from gputok.stages.positions import BitIndex, Locator, Positions, word_starts
from gputok.stages.stream import EVENT, SKIP, START, Stream


@Kernel
def index_chars(item: int, stream: Stream, index: BitIndex) -> None:
    total = 0
    for block in range(0, stream.length(), BLOCK):
        bits = ~block_between(stream.text, block, 0x80, 0xBF) & low_bits(stream.length() - block)
        index.fill(block, bits, total)
        total += count_bits(bits)


@Kernel
def index_words(item: int, stream: Stream, index: BitIndex) -> None:
    marks, total, follows_skip = stream.marks, 0, 0
    for block in range(0, stream.length(), BLOCK):
        skipped = block_has(marks, block, SKIP)
        bits = word_starts(
            block_has(marks, block, START), skipped, block_has(marks, block, EVENT), follows_skip
        )
        index.fill(block, bits, total)
        total, follows_skip = total + count_bits(bits), int(skipped < 0)


@Kernel
def locate_tokens(item: int, locator: Locator, output: Output, found: Positions, call: I64) -> None:
    for row in range(call[ROWS_BEFORE], call[ROWS_DONE] if locator.stream.length() else 0):
        low = last_end = output.markers[row]
        before = locator.counts_before(low)
        for index in range(output.offsets[row], output.offsets[row + 1]):
            end = output.ends[index]
            low, last_end = low if end == last_end else last_end, end
            locator.locate(found, index, output.ids[index], low, end, before)
