"""The CPU schedule's model stage: one thread takes a whole stream from pieces to ids.

It goes a few hundred pieces at a time, in three tight loops: find their edges; hash them and
prefetch their lines; then probe, calling the model on a miss.
"""

from typing import Any, NamedTuple

import torch

from gputok.models.piece_table import MAX_BYTES, MAX_IDS, PieceTable, piece_key
from gputok.models.work import Work, new_work
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    I32,
    I64,
    count_bits,
    device,
    low_bits,
    lowest_bit,
    prefetch,
    store_word,
    without_lowest_bit,
)
from gputok.runtime.schedule import Program
from gputok.stages.added import AddedTokens
from gputok.stages.stream import ADDED, EVENT, SKIP, Stream

_BATCH = 256
_ROOM = _BATCH + 2 * BLOCK


class Output(NamedTuple):
    ids: I32
    offsets: I64  # Where each row's ids start, and the last one's end.


class Pending(NamedTuple):
    edges: I64
    probes: I64  # [piece, 4]: the two words of its key, its line, and its index in `edges`.

    @device
    def find_edges(self, stream: Stream, block: int, count: int) -> tuple[int, int]:
        length = stream.length()
        while block < length and count < _BATCH:
            edges = stream.edges_in(block) & low_bits(length - block)
            at, count = count, count + count_bits(edges)
            while (
                at < count
            ):  # Sixteen at a time, wanted or not, so that the branch is predictable.
                for k in range(16):
                    self.edges[at + k], edges = block + lowest_bit(edges), without_lowest_bit(edges)
                at += 16
            block += BLOCK
        return block, count

    @device
    def hash_pieces(self, stream: Stream, pieces: PieceTable, edges: int) -> int:
        """Removed text is left out, and an event gets a key that misses."""
        at = 0
        for k in range(edges - 1):
            start = self.edges[k]
            mark = stream.marks[start]
            size = MAX_BYTES + 1 if mark & SKIP else self.edges[k + 1] - start
            low, high = piece_key(stream.text, start, size)
            line = pieces.line(low, high)
            prefetch(pieces.entries, line)
            self.probes[at], self.probes[at + 1] = low, high
            self.probes[at + 2], self.probes[at + 3] = line, k
            at += 4 * (mark & (SKIP | EVENT) != SKIP)
        return at


@Kernel
def encode_serial(
    item: int,
    model: Any,
    added: AddedTokens,
    pieces: PieceTable,
    stream: Stream,
    pending: Pending,
    work: Work,
    output: Output,
) -> None:
    block = edges = out = row = 0
    while block < stream.length():
        block, edges = pending.find_edges(stream, block, edges)
        for at in range(0, pending.hash_pieces(stream, pieces, edges), 4):
            low, high, line = pending.probes[at], pending.probes[at + 1], pending.probes[at + 2]
            count, first, second = pieces.probe(line, low, high)
            store_word(output.ids, out, first)
            store_word(output.ids, out + 2, second)
            out += count
            if count:
                continue
            start, stop = (
                pending.edges[pending.probes[at + 3]],
                pending.edges[pending.probes[at + 3] + 1],
            )
            if stream.marks[start] & ADDED:
                output.ids[out], out = added.ids[added.token_at(stream, start)[0]], out + 1
            elif stream.marks[start] & SKIP:
                output.offsets[row], row = out, row + 1
            else:
                count = model.encode(stream, start, stop, work, 0)
                pieces.learn(line, low, high, work.ids, count)
                for k in range(abs(count)):
                    output.ids[out], out = work.ids[k], out + 1
        pending.edges[0], edges = pending.edges[edges - 1], 1
    output.offsets[row] = out


def new_output(program: Program, capacity: int, rows: int) -> Output:
    return Output(
        program.buffer(capacity + MAX_IDS, torch.int32), program.buffer(rows + 1, torch.int64)
    )


def add_serial(
    program: Program,
    model: Any,
    added: AddedTokens,
    pieces: PieceTable,
    stream: Stream,
    output: Output,
) -> None:
    pending = Pending(program.buffer(_ROOM, torch.int64), program.buffer(4 * _ROOM, torch.int64))
    work = new_work(program, stream.capacity + MAX_IDS)
    program.add(encode_serial, 1, model, added, pieces, stream, pending, work, output)
