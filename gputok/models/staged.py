"""The CUDA schedule's model stage: look pieces up, then give only the misses to the model.

A miss inside the lookup would stall its whole warp. The CPU uses this stage too when a call wants
more than ids, since it keeps each token's place in the text.
"""

from typing import Any, NamedTuple

import torch

from gputok.models.piece_table import PieceTable, nth_id
from gputok.models.slots import EMPTY, ONE_ROW, SPAN_END, SPAN_START, SPAN_WORDS, Slots, new_slots
from gputok.models.windows import Windows, mend_seams, next_edge
from gputok.models.work import Work, new_work
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    I32,
    U8,
    atomic_add,
    device,
    low_bits,
    lowest_bit,
    without_lowest_bit,
)
from gputok.runtime.schedule import Program
from gputok.stages.added import AddedTokens
from gputok.stages.stream import ADDED, EVENT, MISSES, SKIP, SLACK, Stream

_BYTES_PER_THREAD = 16  # Of text, for each thread that takes misses: about one miss in English.


class Misses(NamedTuple):
    starts: I32  # As many as `state[MISSES]` says, in no order.
    doubtful: U8  # If `has_doubts`: 1 at the start of each piece whose result is provisional.
    has_doubts: int
    threads: int


@Kernel
def look_up(
    item: int, added: AddedTokens, pieces: PieceTable, stream: Stream, slots: Slots, misses: Misses
) -> None:
    start, stop = stream.bounds(item)
    for at in range(start, stop):
        slots.ids[at] = EMPTY
    for at in range(start, stop if misses.has_doubts else start):
        misses.doubtful[at] = 0
    total = 0
    for block in range(start, stop, BLOCK):
        edges = stream.edges_in(block) & low_bits(stop - block)
        while edges:
            at, edges = block + lowest_bit(edges), without_lowest_bit(edges)
            mark = stream.marks[at]
            if mark & SKIP:
                total += _place_event(added, stream, slots, at) if mark & EVENT else 0
                continue
            end = block + lowest_bit(edges) if edges else next_edge(stream, at + 1, at + 16)
            low, high = pieces.key(stream.text, at, end - at)
            count, first, second = pieces.probe(pieces.line(low, high), low, high)
            if count == 0 or at + count > stop or stream.aligned:
                misses.starts[atomic_add(stream.state, MISSES, 1)] = at
                continue
            slots.ids[at], total = first, total + count
            for k in range(1, count):
                slots.ids[at + k] = nth_id(first, second, k)
    slots.counts[item] = total


@device
def _place_event(added: AddedTokens, stream: Stream, slots: Slots, at: int) -> int:
    if not stream.marks[at] & ADDED:
        return ONE_ROW
    slots.ids[at] = added.id_at(stream, at)
    if stream.aligned:
        slots.describe(at, at, at + 1, 0, 0)  # This byte's origin leads to the token's extent.
    return 1


@Kernel
def describe_unknowns(item: int, added: AddedTokens, stream: Stream, slots: Slots, unk_id: int) -> None:
    """The string of Unigram's unknown token is the text that it matched, blanks and all."""
    start, stop = stream.bounds(item)
    for at in range(start, stop):
        if slots.ids[at] == unk_id:
            first, end = slots.spans[SPAN_WORDS * at + SPAN_START], slots.spans[SPAN_WORDS * at + SPAN_END]
            leading, trailing = added.trims(stream.text, first, end)
            slots.describe(at, first, end, leading, trailing)


@Kernel
def encode_misses(
    item: int, model: Any, stream: Stream, misses: Misses, windows: Windows, work: Work, slots: Slots
) -> None:
    """The threads share out the misses, and after them the seams."""
    if not stream.length():
        return
    pieces = stream.state[MISSES]
    seams = stream.length() // (2 * windows.margin) if windows.margin else 0
    for task in range(item, pieces + seams, misses.threads):
        seam = max(task - pieces + 1, 0)
        if seam and not windows.is_seam(stream, seam):
            continue
        start = (2 * seam - 1) * windows.margin if seam else misses.starts[task]
        if windows.encode_from(model, stream, start, seam, work, slots) < 0:
            misses.doubtful[start] = 1


def add_staged(
    program: Program,
    model: Any,
    added: AddedTokens,
    pieces: PieceTable,
    stream: Stream,
    margin: int,
    has_doubts: bool,
) -> tuple[Slots, Misses, Work]:
    capacity, slots = stream.capacity, new_slots(program, stream)
    margin = margin if stream.tiles > 1 and not stream.aligned else 0
    seams = capacity // (2 * margin) + 1 if margin else 1
    windows = Windows(program.buffer(2 * seams, torch.int64), margin)
    work = new_work(program, capacity * (2 if margin else 1))
    misses = Misses(
        starts=program.buffer(capacity, torch.int32),
        doubtful=program.buffer(capacity + SLACK if has_doubts else 1, torch.uint8),
        has_doubts=has_doubts,
        threads=capacity // _BYTES_PER_THREAD if stream.tiles > 1 else 1,
    )
    program.add(look_up, stream.tiles, added, pieces, stream, slots, misses)
    program.add(encode_misses, misses.threads, model, stream, misses, windows, work, slots)
    if margin:
        program.add(mend_seams, seams, model, stream, windows, work, slots)
    return slots, misses, work
