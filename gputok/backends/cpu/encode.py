"""The model stage on the CPU: one thread takes a whole stream from pieces to ids."""

import torch

from gputok.backends.cpu.deferred import SPARE, Caches, Deferred, Output
from gputok.backends.cpu.load import FIRST_ROW, ROWS_BEFORE, ROWS_DONE, STOP_ROW, TOKENS_DONE
from gputok.backends.cpu.lockstep import miss_encoder
from gputok.backends.cpu.misses import MISS, MOST_MISSES, MissEncoder
from gputok.backends.cpu.pending import Pending, new_pending
from gputok.backends.cpu.program import Program
from gputok.models.model import BuiltModel, Scratch, new_scratch
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64
from gputok.stages.added import AddedTokens
from gputok.stages.stream import ADDED, OVERFLOW, SKIP, STATUS, Stream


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
        pending.hash_pieces(stream.text, caches.short, stop, events)
        at = 0
        while True:
            at, out = pending.take_hits(caches.short, at, stop, output, out)
            if misses == MOST_MISSES or (misses and at == stop and block >= stream.length()):
                deferred.resolve(misses, model, caches, stream, scratch, output.has_ends)
                out, misses = deferred.close_gaps(misses, scratch, output, out, row), 0
            if at == stop:
                break
            start, end, at = pending.starts[at], pending.ends[at], at + 1
            if stream.marks[start] & ADDED:
                output.ids[out], output.ends[out * output.has_ends] = added.id_at(stream, start), end
                out += 1
            elif stream.marks[start] & SKIP:
                output.offsets[row], output.markers[row * output.has_ends], row = out, start, row + 1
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
