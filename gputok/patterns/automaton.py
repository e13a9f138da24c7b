"""Compiles a pattern to two automata that together never look back or try twice.

The first reads the text from right to left and learns, for each character, which parts of the
pattern can still lead to a match. The second reads those answers from left to right and takes
the choice that a backtracking matcher would have ended on. So any pattern costs two table steps
a byte, however far it looks ahead:

    pattern   \\s+(?!\\S)|\\s+|\\w+       text   "a   b"
    backward  the first two spaces are followed by a space, and the third is not
    forward   "a", "  ", " ", "b"

The backward automaton's input is `2 * column + starts_a_piece`, with these columns:

    | 0..127: ASCII | CONTINUATION | SKIPPED | FIRST_CLASS...: classes of other characters |
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from gputok.limits import MAX_AUTOMATON_STATES, MAX_AUTOMATON_WORK, MAX_PATTERN_CLASSES
from gputok.patterns.nfa import ACCEPT, Nfa, Position, TooLarge
from gputok.patterns.parser import parse, refuse
from gputok.patterns.syntax import can_be_empty
from gputok.spec import Behavior, Pattern
from gputok.unicode.charset import CODE_POINTS

CONTINUATION, SKIPPED, FIRST_CLASS = 128, 129, 130

# What the forward automaton says of each byte.
BEGINS = 1  # A piece begins here; with the behaviour "find", a match.
INSIDE = 2  # The byte is removed; with "find", it is part of a match.


class Machine(NamedTuple):
    """A Mealy machine that starts in state 0. Both tables are [state, symbol]."""

    next: np.ndarray
    output: np.ndarray


class Automata(NamedTuple):
    columns: np.ndarray  # For every code point.
    backward: Machine
    forward: Machine


@functools.lru_cache(maxsize=64)
def compile_pattern(pattern: Pattern, behavior: Behavior | Literal["find"], invert: bool = False) -> Automata:
    tree = parse(pattern)
    if can_be_empty(tree) and (behavior == "find" or pattern.dialect == "tiktoken"):
        refuse(pattern, "it can match the empty string")
    try:
        return _Compiler(Nfa(tree), behavior, invert).compile()
    except TooLarge as error:
        refuse(pattern, f"it needs {error}")
    except RecursionError:
        refuse(pattern, "it has too many optional parts in a row")


class _Answer(NamedTuple):
    """What the backward automaton says of a character."""

    alive: int
    behind: int  # The look-behind sets that hold it.
    starts_piece: bool


class _Progress(NamedTuple):
    """A state of the forward automaton, after a character."""

    node: int | None  # Where the match that took it goes on, or None between matches.
    behind: int


class _Compiler:
    def __init__(self, nfa: Nfa, behavior: str, invert: bool) -> None:
        self.nfa, self.behavior, self.invert = nfa, behavior, invert
        self.position = functools.cache(functools.partial(Position, nfa))
        self.char_nodes = [(k, node) for k, node in enumerate(nfa.nodes) if node.kind == "char"]
        self.forced: dict[int, int] = {}  # For each set of characters, its nodes in long runs, as a mask.
        for index in chain.from_iterable(nfa.long_runs()):
            chars = nfa.nodes[index].chars
            self.forced[chars] = self.forced.get(chars, 0) | 1 << index
        self.all_forced = sum(self.forced.values())
        self.choosing = [(k, node) for k, node in self.char_nodes if not self.all_forced << 1 >> k & 1]
        self.behind_sets = sum({1 << node.chars for node in nfa.nodes if node.kind == "behind"})
        self.answers: dict[Hashable, int] = {CONTINUATION: 0, SKIPPED: 1}
        self.accepting = functools.cache(self._accepting)
        self.continuing = functools.cache(self._continuing)

    def compile(self) -> Automata:
        class_of, classes = _partition(self.nfa)
        symbols: list[Any] = [(sets, starts) for sets in classes for starts in (False, True)]
        symbols += [(CONTINUATION, None)] * 2 + [(SKIPPED, None)] * 2
        backward = _explore(
            0, symbols, self._read_backward, len(self.nfa.nodes) - self.all_forced.bit_count()
        )
        forward = _minimized(_explore(None, list(self.answers), self._read_forward, 0))

        # Answers that the forward automaton cannot tell apart become one.
        distinct, renamed = distinct_rows(np.vstack(forward).T)
        forward = Machine(forward.next[:, distinct], forward.output[:, distinct])
        backward = _minimized(Machine(backward.next, renamed[backward.output]))

        order = np.r_[class_of[:128], len(classes), len(classes) + 1, : len(classes)]
        order = np.stack([2 * order, 2 * order + 1], axis=1).ravel()
        columns = class_of + np.int16(FIRST_CLASS)
        columns[:128] = range(128)
        return Automata(columns, Machine(backward.next[:, order], backward.output[:, order]), forward)

    def _accepting(self, sets: int) -> int:
        return sum(1 << index for index, node in self.char_nodes if sets >> node.chars & 1)

    def _continuing(self, alive: int, behind: int) -> int:
        outcome = self.position(alive, behind).outcome
        in_runs = (alive & self.all_forced) << 1  # Each of these leads straight to the node before it.
        return in_runs | sum(1 << k for k, node in self.choosing if outcome(node.following[0]) is not None)

    def _without_counts(self, alive: int) -> int:
        """Hides from the forward automaton how much of a long run is left.

        It enters a run only where the whole run matches, and then counts for itself. Without
        this, `\\s{512}` would have 512 answers for each of its 512 states.
        """
        return alive | sum(nodes for nodes in self.forced.values() if alive & nodes)

    def _read_backward(self, alive: int, symbol: tuple[int, bool | None]) -> tuple[int, int]:
        sets, starts_piece = symbol
        if starts_piece is None:
            return (alive if sets == CONTINUATION else 0), self.answers[sets]
        behind = sets & self.behind_sets
        alive = self.accepting(sets) & self.continuing(alive, behind)
        answer = _Answer(self._without_counts(alive), behind, starts_piece)
        return (0 if starts_piece else alive), self.answers.setdefault(answer, len(self.answers))

    def _read_forward(self, state: _Progress | None, answer: Any) -> tuple[_Progress | None, int]:
        if answer == SKIPPED:
            return None, 0
        if answer == CONTINUATION:
            return state, self._inside(state.node is not None) if state else 0
        if answer.starts_piece:
            state = None
        outcome = self.position(answer.alive, state.behind if state else 0).outcome
        was_matching = state is not None and state.node is not None
        taken = outcome(state.node) if state and state.node is not None else None
        # Whether each of the spans that meet here is a match; one span if none ends here.
        spans = [True]
        if not taken:
            taken = outcome(self.nfa.root)
            empty_match = taken == ACCEPT and not was_matching
            spans = [was_matching, *[True] * empty_match, bool(taken)]
        begins = state is None or (any(spans) and not all(map(self._joined, spans, spans[1:])))
        if self.behavior == "find":
            begins = begins and bool(taken)
        node = self.nfa.nodes[taken].following[0] if taken else None
        return _Progress(node, answer.behind), BEGINS * begins | self._inside(bool(taken))

    def _inside(self, matched: bool) -> int:
        return INSIDE * (self.behavior in ("find", "removed") and matched != self.invert)

    def _joined(self, left: bool, right: bool) -> bool:
        left, right = left != self.invert, right != self.invert
        return {
            "merged_with_previous": right and not left,
            "merged_with_next": left and not right,
            "contiguous": left == right,
        }.get(self.behavior, False)


def _partition(nfa: Nfa) -> tuple[np.ndarray, list[int]]:
    """Each code point's class, and each class as a mask of the sets that hold it."""
    flips = {0: 0}
    for chars, index in nfa.sets.items():
        for edge in chars.edges:
            flips[edge] = flips.get(edge, 0) ^ 1 << index
    edges, sets = sorted(flips.keys() - {CODE_POINTS}), 0
    classes: dict[int, int] = {}
    spans = [classes.setdefault(sets := sets ^ flips[edge], len(classes)) for edge in edges]
    if len(classes) > MAX_PATTERN_CLASSES:
        raise TooLarge(f"more than {MAX_PATTERN_CLASSES:,} classes of characters")
    return np.repeat(np.array(spans, np.int16), np.diff([*edges, CODE_POINTS])), list(classes)


def _explore(start: Hashable, symbols: Sequence[Any], read: Callable[[Any, Any], Any], cost: int) -> Machine:
    """Tabulates `read(state, symbol) -> (state, output)` over the states that can be reached."""
    most = min(MAX_AUTOMATON_STATES, MAX_AUTOMATON_WORK // (len(symbols) + cost))
    states, numbers, cells = [start], {start: 0}, []
    for state in states:
        for symbol in symbols:
            following, output = read(state, symbol)
            if following not in numbers:
                numbers[following] = len(states)
                states.append(following)
            cells.append((numbers[following], output))
        if len(states) > most:
            raise TooLarge(f"more than {most:,} automaton states")
    table = np.array(cells, np.int32).reshape(len(states), len(symbols), 2)
    return Machine(table[..., 0], table[..., 1])


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and each row's kind, numbered in order of appearance."""
    kinds: dict[bytes, int] = {}
    kind = np.array([kinds.setdefault(row.tobytes(), len(kinds)) for row in table], np.int32)
    return np.unique(kind, return_index=True)[1], kind


def _minimized(machine: Machine) -> Machine:
    """Merges the states that no input can tell apart."""
    kept, group = distinct_rows(machine.output)
    for _ in range(64):
        groups = len(kept)
        kept, group = distinct_rows(np.column_stack([group, group[machine.next]]))
        if len(kept) == groups:
            return Machine(group[machine.next[kept]], machine.output[kept])
    return machine  # A long counter, such as x{1,500}, which has nothing to gain.
