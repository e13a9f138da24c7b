"""Looks each piece up in the piece table, a lane to a piece, and queues those that it lacks.

A warp lists the edges in its stretch, and then takes them 32 at a time. A miss is only queued:
running the model here would stall the other lanes.
"""

from gputok.backends.cuda.queues import LARGEST_CLASS, Queues, queue_start, size_class
from gputok.backends.cuda.slots import EMPTY, ROW_SLOT, Slots
from gputok.backends.cuda.state import MISSES, SIZE_CLASSES
from gputok.backends.cuda.tiles import STRETCH, THREADS, TILE, WARPS, edges_of
from gputok.models.piece_table import ENTRY, MAX_IDS, PieceTable, nth_id, unpack_ends, unpack_ids
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    I32,
    U8,
    atomic_add,
    count_bits,
    device,
    int32,
    lowest_bit,
    without_lowest_bit,
)
from gputok.runtime.warp import (
    WARP,
    ballot,
    barrier,
    load_vector,
    shared_i32,
    shuffle,
    store_vector,
    warp_barrier,
    warp_prefix,
)
from gputok.stages.added import AddedTokens
from gputok.stages.stream import ADDED, EVENT, SKIP, START, Stream

_LIST = STRETCH + 1  # A warp's edges, and the first one after its stretch.
_LISTS = _LIST * WARPS
# Once a piece is looked up, its cell in the list is _DONE, or these fields of a miss.
_DONE, _PLACE_BITS, _CLASS_BITS = -1, 9, 4


@Kernel
def look_up(
    item: int,
    pieces: PieceTable,
    added: AddedTokens,
    stream: Stream,
    slots: Slots,
    queues: Queues,
    has_edge: U8,
) -> None:
    if (item & -THREADS) * TILE >= stream.length():
        return
    thread, lane, first = item & (THREADS - 1), item & (WARP - 1), item // WARP * STRETCH
    edges, misses = shared_i32(_LISTS), shared_i32(SIZE_CLASSES)
    own = int32(thread // WARP * _LIST)
    if thread < SIZE_CLASSES:
        misses[thread] = 0
    count = _list_edges(stream, item, edges, own)
    _clear_slots(slots, first, lane)
    if lane == 0:
        has_edge[item // WARP] = count > 0
    barrier()

    for turn in range(0, count, WARP):
        cell = own + min(turn + lane, count - 1)
        start, end = edges[cell], edges[cell + 1]
        warp_barrier()
        if turn + lane < count:
            edges[cell] = _DONE
            if not _place_known(pieces, added, stream, slots, first + start, end - start, STRETCH - start):
                slots.ids[first + start], kind = end - start, size_class(end - start)  # Until it is encoded.
                edges[cell] = (((atomic_add(misses, kind, 1) << _CLASS_BITS) | kind) << _PLACE_BITS) | start

    # The block reserves cells in each queue at once, so that few atomics meet at the queue's length.
    barrier()
    if thread < SIZE_CLASSES and misses[thread]:
        before = atomic_add(stream.state, MISSES + thread, misses[thread])
        misses[thread] = before
    barrier()
    for cell in range(own + lane, own + count, WARP):
        if edges[cell] != _DONE:
            kind, index = (
                (edges[cell] >> _PLACE_BITS) & ~(-1 << _CLASS_BITS),
                edges[cell] >> (_PLACE_BITS + _CLASS_BITS),
            )
            place = queue_start(queues.capacity, kind) + misses[kind] + index
            queues.starts[place] = first + (edges[cell] & (STRETCH - 1))


@device
def _list_edges(stream: Stream, item: int, edges: I32, own: int) -> int:
    """Lists a stretch's edges from `edges[own]` on, by their place in it, and returns how many it has."""
    lane, bits = item & (WARP - 1), edges_of(stream, item * TILE)
    through = warp_prefix(count_bits(bits), lane)
    cell, count = own + through - count_bits(bits), shuffle(through, WARP - 1)
    while bits:
        edges[cell], cell, bits = lane * TILE + lowest_bit(bits), cell + 1, without_lowest_bit(bits)
    # The last piece ends beyond the stretch. Past the largest class, its size does not matter.
    first, end, ends = item // WARP * STRETCH, STRETCH, 0
    while count and not ends and end <= STRETCH + LARGEST_CLASS:
        at = first + end + lane
        ends = ballot(at >= stream.length() or (stream.marks[at] & (START | SKIP)) != 0)
        end += min(lowest_bit(ends), WARP)
    if lane == 0:
        edges[own + count] = end
    return count


@device
def _clear_slots(slots: Slots, first: int, lane: int) -> None:
    for part in range(0, STRETCH, 4 * WARP):
        store_vector(slots.ids, first + part + 4 * lane, EMPTY, EMPTY)
    if slots.has_provisional:
        store_vector(slots.provisional, first + TILE * lane, 0, 0)


@device
def _place_known(
    pieces: PieceTable, added: AddedTokens, stream: Stream, slots: Slots, at: int, size: int, most_slots: int
) -> bool:
    """Fills the slots of whatever starts at an edge, unless it needs the model, or over `most_slots`."""
    mark = stream.marks[at]
    low, high = pieces.key(stream.text, at, size)
    if mark & SKIP:
        if mark & EVENT:
            slots.put(at, added.id_at(stream, at) if mark & ADDED else ROW_SLOT, at + 1)
        return True
    third, fourth = _probe(pieces, low, high)
    count, first, second = unpack_ids(third, fourth)
    if count == 0 or count > most_slots:
        return False
    for k in range(MAX_IDS):
        if k >= count:
            break
        slots.ids[at + k] = nth_id(first, second, k)
    if slots.has_ends:
        first, second = unpack_ends(third, at)
        for k in range(count):
            slots.ends[at + k] = nth_id(first, second, k)
    return True


@device
def _probe(pieces: PieceTable, low: int, high: int) -> tuple[int, int]:
    """`PieceTable.probe` in few loads: each lane's goes to another line, so a warp's takes 32 turns."""
    entry = pieces.line(low, high)
    key = load_vector(pieces.entries, entry)
    if key[0] != low or key[1] != high:
        entry += ENTRY
        key = load_vector(pieces.entries, entry)
        if key[0] != low or key[1] != high:
            return 0, 0
    return load_vector(pieces.entries, entry + 2)
