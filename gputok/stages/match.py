"""Runs a pattern's two automata over a stream, and leaves their verdict in its marks.

One array of codes is rewritten in place: columns, then the backward automaton's answers, then the
forward automaton's verdicts. To start in the middle of the text, a scan needs its state there.
Most characters reset an automaton, so the nearest such character settles it. A tile that has none
records what it does to every state, and those records are chained.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch

from gputok.patterns.automaton import (
    BEGINS,
    CONTINUATION,
    INSIDE,
    SKIPPED,
    Automata,
    Machine,
    compile_pattern,
)
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    I16,
    I32,
    block_between,
    device,
    low_bits,
    lowest_bit,
    without_lowest_bit,
)
from gputok.runtime.schedule import Program
from gputok.spec import Behavior, Pattern
from gputok.stages import utf8
from gputok.stages.match_whole import PairMatcher, build_pair_matcher
from gputok.stages.stream import NOTE_A, NOTE_B, SKIP, SLACK, START, Stream
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.tensors import table

MATCH_BEGINS, IN_MATCH = NOTE_A, NOTE_B  # What the behaviour "find" leaves.
_FIND_SHIFT = 5
assert (BEGINS, INSIDE) == (START, SKIP) == (MATCH_BEGINS >> _FIND_SHIFT, IN_MATCH >> _FIND_SHIFT)

_UNKNOWN = -1
_NEAR = 8


class Scanner(NamedTuple):
    """One automaton. A state is the index of its row in `next` and `output`."""

    next: I32
    output: I16
    resets: I32  # The state that a symbol always leads to, or _UNKNOWN.
    symbols: int
    states: int

    @device
    def step_over(self, state: int, codes: I16, at: int) -> int:
        cell = state + codes[at]
        codes[at] = self.output[cell]
        return self.next[cell]

    @device
    def peek(self, state: int, codes: I16, at: int, stop: int, step: int) -> int:
        while at != stop:
            state = self.next[state + codes[at]]
            at += step
        return state

    @device
    def state_at(self, codes: I16, first: int, stop: int, step: int) -> int:
        """The state on reaching `stop`, if the symbols from `first` on settle it."""
        at = stop
        while at != first:
            at -= step
            if self.resets[codes[at]] != _UNKNOWN:
                return self.peek(0, codes, at, stop, step)
            if (stop - at) * step == _NEAR and self.is_settled(codes, at, stop, step):
                return self.peek(0, codes, at, stop, step)
        return _UNKNOWN

    @device
    def is_settled(self, codes: I16, at: int, stop: int, step: int) -> bool:
        """Whether these symbols lead every state to the same one, though none does so alone."""
        after = self.peek(0, codes, at, stop, step)
        for state in range(1, self.states):
            if self.peek(state * self.symbols, codes, at, stop, step) != after:
                return False
        return True


class Relay(NamedTuple):
    """How tiles hand a scanner's state on."""

    exits: I32  # The state after each tile, or _UNKNOWN.
    effects: I32  # [tile, state]: the state after a tile whose exit is unknown.

    @device
    def record(self, scanner: Scanner, codes: I16, item: int, first: int, stop: int) -> None:
        step = 1 if first < stop else -1
        self.exits[item] = scanner.state_at(codes, first, stop, step)
        if self.exits[item] == _UNKNOWN:
            for state in range(scanner.states):
                after = scanner.peek(state * scanner.symbols, codes, first, stop, step)
                self.effects[item * scanner.states + state] = after

    @device
    def entry(self, scanner: Scanner, item: int, step: int) -> int:
        """The state before a tile. Others may fill in exits meanwhile, with the same values."""
        tile = item - step
        while self.exits[tile] == _UNKNOWN:
            tile -= step
        state = self.exits[tile]
        while tile + step != item:
            tile += step
            state = self.effects[tile * scanner.states + state // scanner.symbols]
            self.exits[tile] = state
        return state


class Scanners(NamedTuple):
    columns: CharTable
    backward: Scanner
    forward: Scanner

    @device
    def classify(self, stream: Stream, codes: I16, start: int, stop: int) -> None:
        for at in range(start, stop):
            mark = stream.marks[at]
            column = SKIPPED if mark & SKIP else min(stream.text[at], CONTINUATION)
            codes[at] = 2 * column + (mark & START)
        for block in range(start, stop, BLOCK):
            leads = block_between(stream.text, block, 0xC0, 0xF7) & low_bits(stop - block)
            while leads:
                at = block + lowest_bit(leads)
                leads = without_lowest_bit(leads)
                if not stream.marks[at] & SKIP:
                    codes[at] += 2 * (self.columns.get(utf8.decode(stream.text, at)[0]) - CONTINUATION)


class Matcher(NamedTuple):
    scanners: Scanners
    paired: PairMatcher | None

    def add_to(self, program: Program, stream: Stream) -> None:
        if self.paired and not program.schedule.tile:
            return self.paired.add_to(program, stream)
        scanners = self.scanners
        codes = program.shared("codes", stream.capacity + SLACK, torch.int16)
        backward, forward = (
            Relay(
                program.shared(f"{name} exits", stream.tiles, torch.int32),
                program.shared(f"{name} effects", stream.tiles * scanner.states, torch.int32),
            )
            for name, scanner in (("backward", scanners.backward), ("forward", scanners.forward))
        )
        program.add(match_classify, stream.tiles, scanners, stream, codes, backward)
        program.add(match_backward, stream.tiles, scanners, stream, codes, backward, forward)
        program.add(match_forward, stream.tiles, scanners, stream, codes, forward)


@Kernel
def match_classify(item: int, scanners: Scanners, stream: Stream, codes: I16, relay: Relay) -> None:
    start, stop = stream.bounds(item)
    if start < stop:
        scanners.classify(stream, codes, start, stop)
        relay.record(scanners.backward, codes, item, stop - 1, start - 1)


@Kernel
def match_backward(
    item: int, scanners: Scanners, stream: Stream, codes: I16, relay: Relay, onward: Relay
) -> None:
    start, stop = stream.bounds(item)
    if start < stop:
        state = relay.entry(scanners.backward, item, -1) if stop < stream.length() else 0
        for at in range(stop - 1, start - 1, -1):
            state = scanners.backward.step_over(state, codes, at)
        onward.record(scanners.forward, codes, item, start, stop)


@Kernel
def match_forward(item: int, scanners: Scanners, stream: Stream, codes: I16, relay: Relay) -> None:
    start, stop = stream.bounds(item)
    if start < stop:
        state = relay.entry(scanners.forward, item, 1) if start else 0
        for at in range(start, stop):
            state = scanners.forward.step_over(state, codes, at)
            mark = stream.marks[at]
            stream.marks[at] = mark if mark & SKIP else mark & ~(NOTE_A | NOTE_B) | codes[at]


def build_matcher(pattern: Pattern, behavior: Behavior | Literal["find"], invert: bool = False) -> Matcher:
    columns, backward, forward = compile_pattern(pattern, behavior, invert)
    if behavior == "find":
        forward = Machine(forward.next, forward.output << _FIND_SHIFT)
    scanners = Scanners(build_char_table(columns), _scanner(backward), _scanner(forward))
    return Matcher(scanners, build_pair_matcher(Automata(columns, backward, forward)))


def _scanner(machine: Machine) -> Scanner:
    states, symbols = machine.next.shape
    rows = machine.next * symbols
    resets = np.where((rows == rows[0]).all(axis=0), rows[0], _UNKNOWN)
    return Scanner(table(rows), table(machine.output, np.int16), table(resets), symbols, states)
