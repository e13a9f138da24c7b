"""Runs a pattern's two automata over a stream, and leaves their verdict in its marks.

One array of codes is rewritten in place: columns, then the backward automaton's answers, then the
forward automaton's verdicts. To start in the middle of the text, a scan needs its state there.
Most characters reset an automaton, so the nearest such character settles it. A tile that has none
records what it does to every state, and those records are chained.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch

from gputok.patterns.automaton import BEGINS, CONTINUATION, INSIDE, SKIPPED, Machine, compile_pattern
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
from gputok.stages.stream import NOTE_A, NOTE_B, SKIP, SLACK, START, Stream
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.tensors import table

MATCH_BEGINS, IN_MATCH = NOTE_A, NOTE_B  # What the behaviour "find" leaves.
_FIND_SHIFT = 5
assert (BEGINS, INSIDE) == (START, SKIP) == (MATCH_BEGINS >> _FIND_SHIFT, IN_MATCH >> _FIND_SHIFT)

_UNKNOWN = -1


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
        """The state on reaching `stop`, if a symbol from `first` on settles it."""
        at = stop
        while at != first:
            at -= step
            if self.resets[codes[at]] != _UNKNOWN:
                return self.peek(0, codes, at, stop, step)
        return _UNKNOWN

    @device
    def scan_whole(self, codes: I16, first: int, count: int, step: int) -> None:
        """Six stretches at once, since each step waits for the load before it."""
        span = count // 6 * step
        a = 0
        b = max(self.state_at(codes, first, first + span, step), 0)
        c = max(self.state_at(codes, first, first + 2 * span, step), 0)
        d = max(self.state_at(codes, first, first + 3 * span, step), 0)
        e = max(self.state_at(codes, first, first + 4 * span, step), 0)
        f = max(self.state_at(codes, first, first + 5 * span, step), 0)
        at = first
        while at != first + span:
            a = self.step_over(a, codes, at)
            b = self.step_over(b, codes, at + span)
            c = self.step_over(c, codes, at + 2 * span)
            d = self.step_over(d, codes, at + 3 * span)
            e = self.step_over(e, codes, at + 4 * span)
            f = self.step_over(f, codes, at + 5 * span)
            at += step
        for at in range(first + 6 * span, first + count * step, step):
            f = self.step_over(f, codes, at)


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


class Matcher(NamedTuple):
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

    def add_to(self, program: Program, stream: Stream) -> None:
        codes = program.shared("codes", stream.capacity + SLACK, torch.int16)
        if not program.schedule.tile:
            program.add(match_whole, 1, self, stream, codes)
            return
        backward, forward = (
            Relay(
                program.shared(f"{name} exits", stream.tiles, torch.int32),
                program.shared(f"{name} effects", stream.tiles * scanner.states, torch.int32),
            )
            for name, scanner in (("backward", self.backward), ("forward", self.forward))
        )
        program.add(match_classify, stream.tiles, self, stream, codes, backward)
        program.add(match_backward, stream.tiles, self, stream, codes, backward, forward)
        program.add(match_forward, stream.tiles, self, stream, codes, forward)


@device
def _apply(stream: Stream, codes: I16, start: int, stop: int) -> None:
    for at in range(start, stop):
        mark = stream.marks[at]
        stream.marks[at] = mark if mark & SKIP else mark & ~(NOTE_A | NOTE_B) | codes[at]


@Kernel
def match_whole(item: int, matcher: Matcher, stream: Stream, codes: I16) -> None:
    length = stream.length()
    matcher.classify(stream, codes, 0, length)
    matcher.backward.scan_whole(codes, length - 1, length, -1)
    matcher.forward.scan_whole(codes, 0, length, 1)
    _apply(stream, codes, 0, length)


@Kernel
def match_classify(item: int, matcher: Matcher, stream: Stream, codes: I16, relay: Relay) -> None:
    start, stop = stream.bounds(item)
    if start < stop:
        matcher.classify(stream, codes, start, stop)
        relay.record(matcher.backward, codes, item, stop - 1, start - 1)


@Kernel
def match_backward(
    item: int, matcher: Matcher, stream: Stream, codes: I16, relay: Relay, onward: Relay
) -> None:
    start, stop = stream.bounds(item)
    if start < stop:
        state = relay.entry(matcher.backward, item, -1) if stop < stream.length() else 0
        for at in range(stop - 1, start - 1, -1):
            state = matcher.backward.step_over(state, codes, at)
        onward.record(matcher.forward, codes, item, start, stop)


@Kernel
def match_forward(item: int, matcher: Matcher, stream: Stream, codes: I16, relay: Relay) -> None:
    start, stop = stream.bounds(item)
    if start < stop:
        state = relay.entry(matcher.forward, item, 1) if start else 0
        for at in range(start, stop):
            state = matcher.forward.step_over(state, codes, at)
        _apply(stream, codes, start, stop)


def build_matcher(pattern: Pattern, behavior: Behavior | Literal["find"], invert: bool = False) -> Matcher:
    columns, backward, forward = compile_pattern(pattern, behavior, invert)
    if behavior == "find":
        forward = Machine(forward.next, forward.output << _FIND_SHIFT)
    return Matcher(build_char_table(columns), _scanner(backward), _scanner(forward))


def _scanner(machine: Machine) -> Scanner:
    states, symbols = machine.next.shape
    rows = machine.next * symbols
    resets = np.where((rows == rows[0]).all(axis=0), rows[0], _UNKNOWN)
    return Scanner(table(rows), table(machine.output, np.int16), table(resets), symbols, states)
