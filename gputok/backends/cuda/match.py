"""Runs a matcher's two automata on CUDA. A warp takes a stretch, and each lane a tile of it.

A scan needs its state where the tile begins. Within a warp, each lane guesses, and scans again
from its neighbour's last state until none changes. Most characters reset an automaton, so twice
is usually enough.

Between warps the state is carried through memory. The launch before the scan runs every state, a lane to
each, over the end of each stretch. If they all come to one state, that is the stretch's exit.
Otherwise it notes what the whole stretch does to each state, and those effects are chained.
"""

from typing import NamedTuple

from gputok.backends.cuda.tiles import (
    STRETCH,
    THREADS,
    TILE,
    byte_of,
    bytes_with,
    marks_of,
)
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    EACH_BYTE,
    I16,
    I32,
    choose,
    device,
    int32,
    lowest_bit,
    without_lowest_bit,
    wrapping_mul,
)
from gputok.runtime.warp import (
    WARP,
    ballot,
    load_vector,
    relaxed,
    shared_i16,
    shuffle,
    store_vector,
    warp_barrier,
)
from gputok.stages.match import CONTINUATION_SYMBOL, OUTPUT, SKIPPED_SYMBOL, Matcher, Scanner
from gputok.stages.stream import NOTE_A, NOTE_B, SKIP, START, Stream

_UNKNOWN = -1
_FIRST_REACH = 12  # Bytes at the end of a stretch that usually bring all states together.
_ROW = 2 * TILE + 2  # A thread's symbols, then its outputs. The odd count of words spreads the banks.
_CELLS = _ROW * THREADS


class TextSymbols(NamedTuple):
    """What the backward automaton reads."""

    matcher: Matcher
    stream: Stream

    @device
    def at(self, position: int) -> int:
        return self.matcher.symbol_at(self.stream, position)


class Answers(NamedTuple):
    """What the forward automaton reads."""

    codes: I16

    @device
    def at(self, position: int) -> int:
        return self.codes[position]


class Carries(NamedTuple):
    exits: I32  # The state after each stretch, or _UNKNOWN.
    effects: I16  # [stretch, state]: the state after a stretch whose exit is unknown.

    @device
    def record(
        self, scanner: Scanner, symbols: TextSymbols | Answers, stretch: int, size: int, step: int, lane: int
    ) -> None:
        """The whole warp calls this. The stretch has `size` bytes, which are read by `step`."""
        last, reach = stretch * STRETCH + (size - 1 if step > 0 else 0), _FIRST_REACH
        while True:
            reach, exit_state, differ = min(reach, size), 0, 0
            for first in range(0, scanner.states, WARP):
                state = min(first + lane, scanner.states - 1)
                after = _run(scanner, symbols, state, last - (reach - 1) * step, reach, step, lane)
                exit_state = exit_state if first else shuffle(after, 0)
                differ |= ballot(after != exit_state)
                if reach == size and first + lane < scanner.states:
                    self.effects[stretch * scanner.states + state] = after
            if not differ or reach == size:
                break
            reach *= 8
        if lane == 0:
            self.exits[stretch] = _UNKNOWN if differ else exit_state

    @device
    def entry(self, scanner: Scanner, stretch: int, step: int) -> int:
        """The state before a stretch. Other warps may fill in exits meanwhile, with the same values."""
        exits, other = relaxed(self.exits), stretch - step
        state = exits[other]
        while state == _UNKNOWN:
            other -= step
            state = exits[other]
        while other + step != stretch:
            other += step
            state = exits[other] = self.effects[other * scanner.states + state]
        return state


@device
def _run(
    scanner: Scanner, symbols: TextSymbols | Answers, state: int, at: int, count: int, step: int, lane: int
) -> int:
    """Each lane takes its own state over the same symbols, which the lanes fetch 32 at a time."""
    while count > 0:
        mine = symbols.at(at + lane * step) if lane < count else 0
        for k in range(min(count, WARP)):
            state = scanner.step(state, shuffle(mine, k))[0]
        at, count = at + WARP * step, count - WARP
    return state


@device
def _scan(scanner: Scanner, cells: I16, row: int, entry: int, step: int, lane: int) -> None:
    """Fills each lane's outputs from its symbols. `entry` is the state before the first lane."""
    is_first = lane == (0 if step > 0 else WARP - 1)
    start, wanted = _UNKNOWN, choose(is_first, entry, 0)
    while ballot(start != wanted):
        start = state = wanted
        for k in range(TILE):
            cell = row + (k if step > 0 else TILE - 1 - k)
            state, cells[cell + TILE] = scanner.step(state, cells[cell])
        wanted = choose(is_first, start, shuffle(state, lane - step))


@device
def _classify(matcher: Matcher, stream: Stream, at: int, cells: I16, row: int) -> None:
    (low, high), (low_marks, high_marks) = load_vector(stream.text, at), marks_of(stream, at)
    for k in range(TILE):
        byte, mark = byte_of(low, high, k), byte_of(low_marks, high_marks, k)
        symbol = choose(
            byte < 0x80, matcher.symbols.values[byte & 0x7F] | (mark & START), CONTINUATION_SYMBOL
        )
        cells[row + k] = choose((mark & SKIP) != 0, SKIPPED_SYMBOL, symbol)
    leads = bytes_with(low & (low << 1) & ~(low_marks << 6), high & (high << 1) & ~(high_marks << 6), 0x80)
    while leads:
        k, leads = lowest_bit(leads), without_lowest_bit(leads)
        cells[row + k] = matcher.symbol_at(stream, at + k)


assert (SKIP << 6) == 0x80


@device
def _packed(cells: I16, first: int, count: int, bits: int) -> int:
    word = 0
    for k in range(count):
        word |= cells[first + k] << (bits * k)
    return word


@Kernel
def carry_backward(item: int, matcher: Matcher, stream: Stream, carries: Carries) -> None:
    stretch = item // WARP
    size = min(stream.length() - stretch * STRETCH, STRETCH)
    if size > 0:
        carries.record(matcher.backward, TextSymbols(matcher, stream), stretch, size, -1, item & (WARP - 1))


@Kernel
def match_backward(
    item: int, matcher: Matcher, stream: Stream, carries: Carries, codes: I16, onward: Carries
) -> None:
    stretch, lane, at = item // WARP, item & (WARP - 1), item * TILE
    left = stream.length() - stretch * STRETCH
    if left <= 0:
        return
    cells, row, entry = shared_i16(_CELLS), int32(_ROW * (item & (THREADS - 1))), 0
    _classify(matcher, stream, at, cells, row)
    if lane == WARP - 1 and left > STRETCH and matcher.backward.states > 1:
        entry = carries.entry(matcher.backward, stretch, -1)
    _scan(matcher.backward, cells, row, entry, -1, lane)
    for half in range(0, TILE, 8):
        first = row + TILE + half
        store_vector(codes, at + half, _packed(cells, first, 4, 16), _packed(cells, first + 4, 4, 16))
    warp_barrier()
    onward.record(matcher.forward, Answers(codes), stretch, min(left, STRETCH), 1, lane)


@Kernel
def match_forward(item: int, matcher: Matcher, stream: Stream, codes: I16, carries: Carries) -> None:
    stretch, lane, at = item // WARP, item & (WARP - 1), item * TILE
    if stretch * STRETCH >= stream.length():
        return
    cells, row, entry = shared_i16(_CELLS), int32(_ROW * (item & (THREADS - 1))), 0
    low_marks, high_marks = load_vector(stream.marks, at)
    for half in range(0, TILE, 8):
        low, high = load_vector(codes, at + half)
        for k in range(4):
            cells[row + half + k], cells[row + half + 4 + k] = (
                (low >> (16 * k)) & OUTPUT,
                (high >> (16 * k)) & OUTPUT,
            )
    if lane == 0 and stretch:
        entry = carries.entry(matcher.forward, stretch, 1)
    _scan(matcher.forward, cells, row, entry, 1, lane)
    low = _with_verdicts(low_marks, _packed(cells, row + TILE, 8, 8))
    store_vector(stream.marks, at, low, _with_verdicts(high_marks, _packed(cells, row + TILE + 8, 8, 8)))


@device
def _with_verdicts(marks: int, verdicts: int) -> int:
    """`with_verdict` for eight bytes at once."""
    skipped = wrapping_mul((marks >> lowest_bit(SKIP)) & EACH_BYTE, 0xFF)
    return (marks & skipped) | (((marks & ~((NOTE_A | NOTE_B) * EACH_BYTE)) | verdicts) & ~skipped)
