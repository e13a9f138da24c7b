"""Looks pieces up on the CPU, a few hundred at a time.

That takes three tight loops: find their edges; hash them and prefetch their lines; then probe.
"""

from typing import NamedTuple

import torch

from gputok.backends.cpu.deferred import Output
from gputok.backends.cpu.program import Program
from gputok.models.piece_table import NO_KEY, PieceTable, unpack_ends, unpack_ids
from gputok.runtime.language import (
    BLOCK,
    I32,
    I64,
    U8,
    block_has,
    count_bits,
    device,
    low_bits,
    lowest_bit,
    outlined,
    prefetch,
    store_word,
    without_lowest_bit,
)
from gputok.stages.stream import EVENT, SKIP, START

_BATCH = 256
_BITS_AT_ONCE = 10
_LOW, _HIGH, _LINE, _PROBE = range(4)  # A piece's key, and its line.
_CAPACITY = _BATCH + 2 * BLOCK


@device
def _list_bits(places: I32, at: int, block: int, bits: int) -> int:
    """Several at a time, wanted or not, so that the branch is predictable."""
    stop = at + count_bits(bits)
    while at < stop:
        for k in range(_BITS_AT_ONCE):
            places[at + k], bits = block + lowest_bit(bits), without_lowest_bit(bits)
        at += _BITS_AT_ONCE
    return stop


@device
def _list_bits_twice(places: I32, others: I32, at: int, block: int, bits: int) -> int:
    """Like `_list_bits`, and each also goes one cell earlier in `others`."""
    stop = at + count_bits(bits)
    while at < stop:
        for k in range(_BITS_AT_ONCE):
            places[at + k] = others[at + k - 1] = block + lowest_bit(bits)
            bits = without_lowest_bit(bits)
        at += _BITS_AT_ONCE
    return stop


class Pending(NamedTuple):
    """A batch of pieces. An event counts as a piece of one byte, and removed text as none."""

    starts: I32
    ends: I32
    events: I32  # Their places in `starts`.
    probes: I64  # [piece, _PROBE]

    @outlined
    def find_pieces(self, marks: U8, block: int, length: int, begun: int) -> tuple[int, int, int, int]:
        """The next block, and the counts of starts, ends and events. The last piece may have no end yet."""
        ended, self.events[0] = 0, 0
        events = begun if marks[self.starts[0] * begun] & EVENT else 0
        while block < length and begun < _BATCH:
            before, inside = marks[block - 1] if block else SKIP, low_bits(length - block)
            skipped, happen = block_has(marks, block, SKIP), block_has(marks, block, EVENT) & inside
            after_skip, opened = skipped << 1 | (before & SKIP != 0), block_has(marks, block, START)
            starts = ((opened | after_skip) & ~skipped | happen) & inside
            ends = ((opened | skipped) & ~after_skip | happen << 1 | (before & EVENT != 0)) & inside
            while happen:
                self.events[events] = begun + count_bits(starts & low_bits(lowest_bit(happen)))
                events, happen = events + 1, without_lowest_bit(happen)
            if starts == ends and begun == ended + 1:  # Each piece ends where the next starts.
                begun = _list_bits_twice(self.starts, self.ends, begun, block, starts)
                ended = begun - 1
            else:
                begun = _list_bits(self.starts, begun, block, starts)
                ended = _list_bits(self.ends, ended, block, ends)
            block += BLOCK
        return block, begun, ended, events

    @outlined
    def hash_pieces(self, text: U8, pieces: PieceTable, count: int, events: int) -> None:
        for k in range(count):
            low, high = pieces.key(text, self.starts[k], self.ends[k] - self.starts[k])
            line = pieces.line(low, high)
            prefetch(pieces.entries, line)
            self.probes[_PROBE * k + _LOW], self.probes[_PROBE * k + _HIGH] = low, high
            self.probes[_PROBE * k + _LINE] = line
        for k in range(events):
            self.probes[_PROBE * self.events[k] + _HIGH] = NO_KEY

    @outlined
    def take_hits(self, pieces: PieceTable, at: int, stop: int, output: Output, out: int) -> tuple[int, int]:
        while at < stop:
            probe = _PROBE * at
            third, fourth = pieces.probe(
                self.probes[probe + _LINE], self.probes[probe + _LOW], self.probes[probe + _HIGH]
            )
            count, first, second = unpack_ids(third, fourth)
            if count == 0:
                break
            store_word(output.ids, out, first)
            store_word(output.ids, out + 2, second)
            if output.has_ends:
                first, second = unpack_ends(third, self.starts[at])
                store_word(output.ends, out, first)
                store_word(output.ends, out + 2, second)
            at, out = at + 1, out + count
        return at, out


def new_pending(program: Program) -> Pending:
    starts, ends, events = (program.buffer(_CAPACITY, torch.int32) for _ in range(3))
    return Pending(starts, ends, events, program.buffer(_PROBE * _CAPACITY, torch.int64))
