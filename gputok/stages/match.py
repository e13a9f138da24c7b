"""A pattern's two automata, as tables. Their verdict on each byte goes into the stream's marks.

text       H  i  ,  ␣  x
symbols    5  4  6  8  4        `2 * class + START`
answers    ←  ←  ←  ←  ←        the backward automaton's output, which the forward one reads
verdicts   1  0  1  1  0        START and SKIP; or for "find", MATCH_BEGINS and IN_MATCH
"""

from typing import Literal, NamedTuple

import numpy as np

from gputok.patterns.automaton import (
    BEGINS,
    CONTINUATION,
    INSIDE,
    SKIPPED,
    Machine,
    compile_pattern,
    distinct_rows,
)
from gputok.runtime.language import I32, device
from gputok.spec import Behavior, Pattern
from gputok.stages import utf8
from gputok.stages.stream import NOTE_A, NOTE_B, SKIP, START, Stream
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.tensors import table

MATCH_BEGINS, IN_MATCH = NOTE_A, NOTE_B  # What the behaviour "find" leaves.
_FIND_SHIFT = 5
assert (BEGINS, INSIDE) == (START, SKIP) == (MATCH_BEGINS >> _FIND_SHIFT, IN_MATCH >> _FIND_SHIFT)

CONTINUATION_SYMBOL, SKIPPED_SYMBOL = 0, 2
OUTPUT_BITS = 16
OUTPUT = (1 << OUTPUT_BITS) - 1


class Scanner(NamedTuple):
    """One automaton, which starts in state 0."""

    cells: I32  # [state, symbol]: `next state << OUTPUT_BITS | output`.
    symbols: int
    states: int

    @device
    def step(self, state: int, symbol: int) -> tuple[int, int]:
        """The next state, and the output."""
        cell = self.cells[state * self.symbols + symbol & 0xFFFFFFFF]  # A GPU has 32-bit registers.
        return cell >> OUTPUT_BITS & OUTPUT, cell & OUTPUT

    def machine(self) -> Machine:
        cells = self.cells.numpy().reshape(self.states, self.symbols)
        return Machine(cells >> OUTPUT_BITS, cells & OUTPUT)


class Matcher(NamedTuple):
    symbols: CharTable  # Of a character that does not start a piece.
    backward: Scanner
    forward: Scanner

    @device
    def symbol_at(self, stream: Stream, at: int) -> int:
        mark = stream.marks[at]
        if mark & SKIP:
            return SKIPPED_SYMBOL
        if utf8.is_continuation(stream.text[at]):
            return CONTINUATION_SYMBOL
        return self.symbols.get(utf8.decode(stream.text, at)[0]) | mark & START


@device
def with_verdict(mark: int, verdict: int) -> int:
    return mark if mark & SKIP else mark & ~(NOTE_A | NOTE_B) | verdict


def build_matcher(pattern: Pattern, behavior: Behavior | Literal["find"], invert: bool = False) -> Matcher:
    """Characters that the backward automaton treats alike get one class."""
    columns, backward, forward = compile_pattern(pattern, behavior, invert)
    if behavior == "find":
        forward = Machine(forward.next, forward.output << _FIND_SHIFT)
    by_column = np.vstack(backward).T.reshape(backward.next.shape[1] // 2, -1)
    kept, classes = distinct_rows(np.delete(by_column, [CONTINUATION, SKIPPED], axis=0))
    kept = np.append([CONTINUATION, SKIPPED], kept + 2 * (kept >= CONTINUATION))
    symbols = np.insert(2 * (classes + 2), CONTINUATION, [CONTINUATION_SYMBOL, SKIPPED_SYMBOL])
    used = (2 * kept[:, None] + np.arange(2)).ravel()
    backward = Machine(backward.next[:, used], backward.output[:, used])
    return Matcher(build_char_table(symbols[columns]), build_scanner(backward), build_scanner(forward))


def build_scanner(machine: Machine) -> Scanner:
    states, symbols = machine.next.shape
    return Scanner(table(machine.next << OUTPUT_BITS | machine.output), symbols, states)
