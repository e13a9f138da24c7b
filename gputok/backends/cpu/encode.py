"""The model stage on the CPU: one thread takes a whole stream from pieces to ids.

It goes a few hundred pieces at a time, in three tight loops: find their edges; hash them and
prefetch their lines; then probe. Misses are put off, and encoded together.
"""

from typing import Any, NamedTuple

import torch

from gputok.backends.cpu.lockstep import miss_encoder
from gputok.backends.cpu.long_pieces import LongPieces, same_text
from gputok.backends.cpu.misses import BASE, COUNT, ENTRY, FROM, GAP, MISS, MOST_MISSES, TO, TWIN
from gputok.backends.cpu.program import Program
from gputok.models.model import Scratch, new_scratch
from gputok.models.piece_table import MAX_BYTES, MAX_IDS, NO_KEY, PieceTable
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    I32,
    I64,
    LOCAL_INTS,
    U8,
    block_has,
    count_bits,
    device,
    load_word,
    local_ints,
    low_bits,
    lowest_bit,
    outlined,
    prefetch,
    store_word,
    without_lowest_bit,
)
from gputok.stages.added import AddedTokens
from gputok.stages.stream import ADDED, EVENT, SKIP, START, Stream
from gputok.structures.key_index import MISSING

_BATCH = 256
_BITS_AT_ONCE = 10
_SPARE = 8  # Ids, after each gap and each buffer.
_KNOWN = -1
_LOW, _HIGH, _LINE, _PROBE = range(4)  # A piece's key, and its line.
_ROOM = _BATCH + 2 * BLOCK


class Output(NamedTuple):
    ids: I32
    offsets: I64  # Where each row's ids start, and the last one's end.


class Caches(NamedTuple):
    """What one thread has learnt."""

    short: PieceTable
    long: LongPieces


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
    def take_hits(self, pieces: PieceTable, at: int, stop: int, ids: I32, out: int) -> tuple[int, int]:
        while at < stop:
            probe = _PROBE * at
            count, first, second = pieces.probe(
                self.probes[probe + _LINE], self.probes[probe + _LOW], self.probes[probe + _HIGH]
            )
            if count == 0:
                break
            store_word(ids, out, first)
            store_word(ids, out + 2, second)
            at, out = at + 1, out + count
        return at, out


class Deferred(NamedTuple):
    """Misses, each of which has left a gap in the output a little longer than its piece."""

    misses: I64  # [miss, MISS]

    @device
    def put_off(self, number: int, caches: Caches, text: U8, start: int, stop: int, gap: int) -> None:
        miss, entry = MISS * number, caches.long.entry_for(text, start, stop)
        self.misses[miss + FROM], self.misses[miss + TO] = start, stop
        self.misses[miss + GAP], self.misses[miss + ENTRY] = gap, entry
        caches.long.fetch(entry)

    @device
    def recall(self, count: int, long: LongPieces, text: U8, scratch: Scratch) -> None:
        """Gives each miss its cells, and finds those that are in the long cache or have a twin.

        A new name in source code, or in a news story, is likely to come again within a few lines.
        """
        misses, base, latest = self.misses, 0, local_ints()  # `latest` has a miss for each hash.
        for k in range(LOCAL_INTS):
            latest[k] = MISSING
        for miss in range(0, MISS * count, MISS):
            start, stop, entry = misses[miss + FROM], misses[miss + TO], misses[miss + ENTRY]
            tokens, twin = long.recall(entry, text, start, stop, scratch.ids, base), MISSING
            if not tokens:
                hashed = long.number_of(entry) & LOCAL_INTS - 1
                other, latest[hashed] = latest[hashed], miss
                is_likely = (other != MISSING) & (misses[max(other, 0) + ENTRY] == entry)
                if is_likely and same_text(text, start, stop, misses[other + FROM], misses[other + TO]):
                    twin = latest[hashed] = other
            misses[miss + BASE], misses[miss + COUNT], misses[miss + TWIN] = base, tokens, twin
            misses[miss + ENTRY] = _KNOWN if tokens or twin != MISSING else entry
            base += stop - start

    @outlined
    def resolve(self, count: int, model: Any, caches: Caches, stream: Stream, scratch: Scratch) -> None:
        misses, text = self.misses, stream.text
        self.recall(count, caches.long, text, scratch)
        model.encode_all(stream, misses, count, scratch)
        for miss in range(0, MISS * count, MISS):
            start, stop, base, tokens = (
                misses[miss + FROM],
                misses[miss + TO],
                misses[miss + BASE],
                misses[miss + COUNT],
            )
            if tokens <= 0 or misses[miss + ENTRY] == _KNOWN:
                continue
            if stop - start <= MAX_BYTES and tokens <= MAX_IDS:
                low, high = caches.short.key(text, start, stop - start)
                caches.short.learn(low, high, scratch.ids, base, tokens)
            else:
                caches.long.remember(misses[miss + ENTRY], text, start, stop, scratch.ids, base, tokens)

    @outlined
    def close_gaps(self, count: int, scratch: Scratch, output: Output, end: int, rows: int) -> int:
        """Puts the misses' ids in, moves what follows each up, and returns the new end."""
        misses, ids = self.misses, output.ids
        out, row = misses[GAP], rows
        while row and output.offsets[row - 1] > out:
            row -= 1
        for miss in range(0, MISS * count, MISS):
            out = _copy_ids(scratch.ids, misses[miss + BASE], abs(misses[miss + COUNT]), ids, out)
            at = misses[miss + GAP] + misses[miss + TO] - misses[miss + FROM] + _SPARE
            stop = misses[miss + MISS + GAP] if miss + MISS < MISS * count else end
            while row < rows and output.offsets[row] <= stop:
                output.offsets[row], row = output.offsets[row] - at + out, row + 1
            out = _copy_ids(ids, at, stop - at, ids, out)
        return out


@device
def _copy_ids(source: I32, at: int, count: int, target: I32, out: int) -> int:
    """Copies _SPARE at a time, so it reads and writes up to that many too many."""
    for k in range(0, count, _SPARE):
        a, b = load_word(source, at + k), load_word(source, at + k + 2)
        c, d = load_word(source, at + k + 4), load_word(source, at + k + 6)
        store_word(target, out + k, a)
        store_word(target, out + k + 2, b)
        store_word(target, out + k + 4, c)
        store_word(target, out + k + 6, d)
    return out + count


@Kernel
def encode_pieces(
    item: int,
    model: Any,
    added: AddedTokens,
    caches: Caches,
    stream: Stream,
    pending: Pending,
    deferred: Deferred,
    scratch: Scratch,
    output: Output,
) -> None:
    block = begun = out = row = misses = 0
    while block < stream.length():
        block, begun, stop, events = pending.find_pieces(stream.marks, block, stream.length(), begun)
        pending.hash_pieces(stream.text, caches.short, stop, events)
        at = 0
        while True:
            at, out = pending.take_hits(caches.short, at, stop, output.ids, out)
            if misses == MOST_MISSES or (misses and at == stop and block >= stream.length()):
                deferred.resolve(misses, model, caches, stream, scratch)
                out, misses = deferred.close_gaps(misses, scratch, output, out, row), 0
            if at == stop:
                break
            start, end, at = pending.starts[at], pending.ends[at], at + 1
            if stream.marks[start] & ADDED:
                output.ids[out], out = added.id_at(stream, start), out + 1
            elif stream.marks[start] & SKIP:
                output.offsets[row], row = out, row + 1
            else:
                known = caches.long.recall_indent(stream.text, start, end, output.ids, out)
                if known:
                    out += known
                else:
                    deferred.put_off(misses, caches, stream.text, start, end, out)
                    out, misses = out + end - start + _SPARE, misses + 1
        pending.starts[0], begun = pending.starts[stop], begun - stop
    output.offsets[row] = out


def new_output(program: Program, capacity: int, rows: int) -> Output:
    return Output(
        program.buffer(capacity + _SPARE * (MOST_MISSES + 2), torch.int32),
        program.buffer(rows + 1, torch.int64),
    )


def add_model(
    program: Program, model: Any, added: AddedTokens, caches: Caches, stream: Stream, output: Output
) -> None:
    starts, ends, events = (program.buffer(_ROOM, torch.int32) for _ in range(3))
    pending = Pending(starts, ends, events, program.buffer(_PROBE * _ROOM, torch.int64))
    scratch = new_scratch(program.buffer, stream.capacity + _SPARE)
    deferred = Deferred(program.buffer(MISS * MOST_MISSES, torch.int64))
    program.add(
        encode_pieces, miss_encoder(program, model), added, caches, stream, pending, deferred, scratch, output
    )
