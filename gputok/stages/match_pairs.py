"""A matcher in the form that suits a CPU: two bytes to a step and eight steps at once.

    text     H  i  ,  ␣           symbols  2  2  6  4           pairs  2n + 2   6n + 4

A step waits for the load before it, so a scan takes several stretches side by side. Each guesses
its first state from the pairs just before it, and is scanned again if the guess proves wrong.
"""

import functools
from typing import NamedTuple

import numpy as np

from gputok.patterns.automaton import Machine
from gputok.runtime.language import (
    I16,
    I64,
    LANES,
    U8,
    device,
    load_lanes,
    local_ints,
    low_bits,
    lowest_bit,
    pick,
    set_lanes,
    store_lanes,
    translate,
    without_lowest_bit,
)
from gputok.stages import utf8
from gputok.stages.match import SKIPPED_SYMBOL, Matcher
from gputok.stages.stream import NOTE_A, NOTE_B, SKIP, START, Stream
from gputok.structures.char_table import CharTable
from gputok.structures.tensors import table

_STRETCHES, _SPAN, _RUN_UP = 8, 168, 4  # In pairs. A span is no power of two, to spread the cache's sets.
_MOST_SYMBOLS, _MOST_OUTPUTS, _MOST_CELLS = 128, 1 << 15, 1 << 19


class PairScanner(NamedTuple):
    cells: I64  # [state, pair]: `next << 16 | output`. A state is the index of its row.

    @device
    def scan(self, state: int, source: I16, target: I16, first: int, count: int, step: int) -> int:
        for k in range(count):
            cell = self.cells[state + source[first + k * step]]
            target[first + k * step], state = cell, cell >> 16
        return state

    @device
    def scan_all(self, source: I16, target: I16, first: int, count: int, step: int) -> None:
        guesses, exits, state, span = local_ints(), local_ints(), 0, _SPAN * step
        while count >= _STRETCHES * _SPAN:
            guesses[0] = state
            for k in range(1, _STRETCHES):
                guesses[k] = self.scan(0, source, target, first + k * span - _RUN_UP * step, _RUN_UP, step)
            states = local_ints()
            for k in range(_STRETCHES):
                states[k] = guesses[k]
            for pair in range(_SPAN):
                for k in range(_STRETCHES):
                    states[k] = self.scan(states[k], source, target, first + k * span + pair * step, 1, step)
            for k in range(_STRETCHES):
                exits[k] = states[k]
            for k in range(_STRETCHES):
                is_right = guesses[k] == state
                state = exits[k] if is_right else self.scan(state, source, target, first, _SPAN, step)
                first, count = first + span, count - _SPAN
        self.scan(state, source, target, first, count, step)


class PairMatcher(NamedTuple):
    ascii_symbols: U8
    symbols: CharTable
    symbol_count: U8  # One byte, which lets the compiler multiply in narrow lanes.
    backward: PairScanner
    forward: PairScanner  # Its output is the verdicts on both bytes.

    @device
    def classify(self, stream: Stream, symbols: U8, length: int) -> None:
        for block in range(0, length, LANES):
            text, marks = load_lanes(stream.text, block), load_lanes(stream.marks, block)
            found = pick(marks & SKIP, SKIPPED_SYMBOL, translate(self.ascii_symbols, text) | marks & START)
            store_lanes(symbols, block, found)
            leads = set_lanes(text & 0x80) & set_lanes(text & 0x40) & ~set_lanes(marks & SKIP)
            leads &= low_bits(length - block)
            while leads:
                at, leads = block + lowest_bit(leads), without_lowest_bit(leads)
                symbols[at] = self.symbols.get(utf8.decode(stream.text, at)[0]) | stream.marks[at] & START

    @device
    def mark(self, stream: Stream, singles: U8, pairs: I16, answers: I16) -> None:
        """`singles` and `pairs` are the same memory."""
        length = stream.length()
        count = (length + 1) >> 1
        self.classify(stream, singles, length)
        symbol_count = self.symbol_count[0]
        for k in range(count):
            pairs[k] = (pairs[k] & 0xFF) * symbol_count + ((pairs[k] >> 8) & 0xFF)
        self.backward.scan_all(pairs, answers, count - 1, count, -1)
        self.forward.scan_all(answers, pairs, 0, count, 1)
        for block in range(0, length, LANES):
            marks = load_lanes(stream.marks, block)
            marked = marks & ~(NOTE_A | NOTE_B) | load_lanes(singles, block)
            store_lanes(stream.marks, block, pick(marks & SKIP, marks, marked))


@functools.lru_cache(maxsize=64)
def build_pair_matcher(matcher: Matcher) -> PairMatcher | None:
    """None if the tables would be too large."""
    backward, forward = matcher.backward.machine(), matcher.forward.machine()
    used = np.arange(matcher.backward.symbols)
    if len(used) > _MOST_SYMBOLS or len(backward.next) * len(used) ** 2 > _MOST_CELLS:
        return None

    left, right = np.repeat(used, len(used)), np.tile(used, len(used))
    behind, right_answers, left_answers = _two_steps(backward, right, left)
    answers, numbers = np.unique(left_answers.astype(np.int64) << 32 | right_answers, return_inverse=True)
    if len(answers) > _MOST_OUTPUTS or len(forward.next) * len(answers) > _MOST_CELLS:
        return None
    ahead, left_verdicts, right_verdicts = _two_steps(forward, answers >> 32, answers & 0xFFFFFFFF)
    return PairMatcher(
        ascii_symbols=table(matcher.symbols.values.numpy()[:0x80], np.uint8),
        symbols=matcher.symbols,
        symbol_count=table([len(used)], np.uint8),
        backward=_scanner(behind, numbers.reshape(behind.shape)),
        forward=_scanner(ahead, left_verdicts | right_verdicts << 8),
    )


def _two_steps(machine: Machine, firsts: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, ...]:
    """By state and pair: the state after both symbols, and each one's output."""
    between = machine.next[:, firsts]
    return machine.next[between, seconds], machine.output[:, firsts], machine.output[between, seconds]


def _scanner(following: np.ndarray, output: np.ndarray) -> PairScanner:
    return PairScanner(table(following.astype(np.int64) * following.shape[1] << 16 | output, np.int64))
