"""The model stage on the CPU: one thread takes a whole stream from pieces to ids.

It looks pieces up a few hundred at a time, in three tight loops: find their edges; hash them and prefetch
their lines; then probe. What the piece table lacks goes to `misses.py`.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.cpu.load import FIRST_ROW, LONGEST, ROWS_BEFORE, ROWS_DONE, STOP_ROW, TOKENS_DONE
from gputok.backends.cpu.lockstep import miss_encoder
from gputok.backends.cpu.misses import MISS, MOST_MISSES, SPARE, Caches, Deferred, MissEncoder, Output
from gputok.backends.program import Program
from gputok.models.model import BuiltModel, Scratch, new_scratch
from gputok.models.piece_table import NO_KEY, PieceTable, unpack_ends, unpack_ids
from gputok.runtime.kernel import Kernel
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
    store_widened,
    store_word,
    without_lowest_bit,
)
from gputok.stages.added import AddedTokens
from gputok.stages.stream import ADDED, EVENT, OVERFLOW, SKIP, START, STATUS, Stream
from gputok.structures.tensors import table

_BATCH = 256
_LOW, _HIGH, _LINE, _PROBE = range(4)  # A piece's key, and its line.
_ROW_KEY = NO_KEY - 1  # As a second word, which no entry has either.
_CAPACITY = _BATCH + 2 * BLOCK


class Pending(NamedTuple):
    """A batch of pieces. An event counts as a piece of one byte, and removed text as none."""

    starts: I32
    ends: I32
    events: I32  # Their places in `starts`.
    probes: I64  # [piece, _PROBE]
    bit_places: I64  # By a byte's value: the places of its set bits, a byte each.

    @device
    def list_bits(self, places: I32, at: int, block: int, bits: int) -> int:
        """Eight cells for every eight bits, wanted or not, so that there is no branch."""
        for shift in range(0, BLOCK, 8):
            byte = (bits >> shift) & 0xFF
            store_widened(places, at, self.bit_places[byte], block + shift)
            at += count_bits(byte)
        return at

    @device
    def list_bits_twice(self, at: int, block: int, bits: int) -> int:
        """Each goes into `starts`, and one cell earlier into `ends`."""
        for shift in range(0, BLOCK, 8):
            byte = (bits >> shift) & 0xFF
            places = self.bit_places[byte]
            store_widened(self.starts, at, places, block + shift)
            store_widened(self.ends, at - 1, places, block + shift)
            at += count_bits(byte)
        return at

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
                begun = self.list_bits_twice(begun, block, starts)
                ended = begun - 1
            else:
                begun = self.list_bits(self.starts, begun, block, starts)
                ended = self.list_bits(self.ends, ended, block, ends)
            block += BLOCK
        return block, begun, ended, events

    @outlined
    def hash_pieces(self, stream: Stream, pieces: PieceTable, count: int, events: int) -> None:
        text = stream.text
        for k in range(count):
            low, high = pieces.key(text, self.starts[k], self.ends[k] - self.starts[k])
            line = pieces.line(low, high)
            prefetch(pieces.entries, line)
            self.probes[_PROBE * k + _LOW], self.probes[_PROBE * k + _HIGH] = low, high
            self.probes[_PROBE * k + _LINE] = line
        for k in range(events):
            is_row = stream.marks[self.starts[self.events[k]]] & ADDED == 0
            self.probes[_PROBE * self.events[k] + _HIGH] = _ROW_KEY if is_row else NO_KEY

    @outlined
    def take_hits(
        self, pieces: PieceTable, at: int, stop: int, output: Output, out: int, row: int
    ) -> tuple[int, int, int]:
        """Writes the pieces that the table knows, and the offsets of rows, as far as any other piece."""
        while at < stop:
            probe = _PROBE * at
            third, fourth = pieces.probe(
                self.probes[probe + _LINE], self.probes[probe + _LOW], self.probes[probe + _HIGH]
            )
            count, first, second = unpack_ids(third, fourth)
            if count == 0:
                if self.probes[probe + _HIGH] != _ROW_KEY:
                    break
                output.offsets[row], output.markers[row * output.has_ends] = out, self.starts[at]
                at, row = at + 1, row + 1
                continue
            store_word(output.ids, out, first)
            store_word(output.ids, out + 2, second)
            if output.has_ends:
                first, second = unpack_ends(third, self.starts[at])
                store_word(output.ends, out, first)
                store_word(output.ends, out + 2, second)
            at, out = at + 1, out + count
        return at, out, row


@functools.cache
def _bit_places() -> torch.Tensor:
    places = (bytes(bit for bit in range(8) if (byte >> bit) & 1) for byte in range(0x100))
    return table([int.from_bytes(each, "little") for each in places], np.int64)


def new_pending(program: Program) -> Pending:
    starts, ends, events = (program.buffer(_CAPACITY, torch.int32) for _ in range(3))
    return Pending(starts, ends, events, program.buffer(_PROBE * _CAPACITY, torch.int64), _bit_places())


@Kernel
def encode_pieces(
    item: int,
    model: MissEncoder,
    added: AddedTokens,
    caches: Caches,
    stream: Stream,
    pending: Pending,
    deferred: Deferred,
    scratch: Scratch,
    output: Output,
    call: I64,
    again: I64,
) -> None:
    """Appends to what earlier rounds have written, and asks for another if the call has more rows."""
    out, row, again[0] = call[TOKENS_DONE], call[ROWS_DONE], 0
    if out + stream.length() > output.capacity:
        stream.state[STATUS], stream.size[0] = OVERFLOW, 0
    if stream.state[STATUS]:
        return
    block = begun = misses = 0
    while block < stream.length():
        block, begun, stop, events = pending.find_pieces(stream.marks, block, stream.length(), begun)
        pending.hash_pieces(stream, caches.short, stop, events)
        at = 0
        while True:
            at, out, row = pending.take_hits(caches.short, at, stop, output, out, row)
            if misses == MOST_MISSES or (misses and at == stop and block >= stream.length()):
                deferred.resolve(misses, model, caches, stream, scratch, output.has_ends)
                out, misses = deferred.close_gaps(misses, scratch, output, out, row), 0
            if at == stop:
                break
            start, end, at = pending.starts[at], pending.ends[at], at + 1
            if stream.marks[start] & ADDED:
                output.ids[out], output.ends[out * output.has_ends] = added.id_at(stream, start), end
                out += 1
            else:
                known = 0
                if stream.text[end - 1] == 0x20:  # Indents recur so often that they need no fetching ahead.
                    entry = caches.long.entry_for(stream.text, start, end)
                    known = caches.long.recall(
                        entry, stream.text, start, end, output.ids, output.ends, out, output.has_ends
                    )
                if known:
                    out += known
                else:
                    deferred.put_off(misses, caches, stream.text, start, end, out)
                    out, misses = out + end - start + SPARE, misses + 1
        pending.starts[0], begun = pending.starts[stop], begun - stop
    output.offsets[row], output.markers[row * output.has_ends] = out, stream.length() - 1
    longest = call[LONGEST]
    for done in range(call[ROWS_DONE], row):
        longest = max(longest, output.offsets[done + 1] - output.offsets[done])
    call[LONGEST] = longest
    call[ROWS_BEFORE], call[TOKENS_DONE], call[ROWS_DONE] = call[ROWS_DONE], out, row
    again[0] = call[FIRST_ROW] < call[STOP_ROW]


def new_output(program: Program, capacity: int, rows: int, has_ends: bool = False) -> Output:
    size = capacity + SPARE * (MOST_MISSES + 2)
    return Output(
        ids=program.buffer(size, torch.int32),
        offsets=program.buffer(rows + 1, torch.int64),
        ends=program.buffer(size if has_ends else 1, torch.int32),
        markers=program.buffer(rows + 1 if has_ends else 1, torch.int32),
        has_ends=has_ends,
        capacity=capacity,
    )


def add_model(
    program: Program,
    model: BuiltModel,
    added: AddedTokens,
    caches: Caches,
    stream: Stream,
    output: Output,
    call: torch.Tensor,
) -> None:
    scratch = new_scratch(program.buffer, stream.capacity + SPARE)
    deferred = Deferred(program.buffer(MISS * MOST_MISSES, torch.int64))
    tables = miss_encoder(program, model), added, caches
    program.add(
        encode_pieces, *tables, stream, new_pending(program), deferred, scratch, output, call, program.again
    )
