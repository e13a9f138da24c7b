"""Makes one matcher of two that run in turn, so that several Splits cost one pass.

The second reads the text as the first has marked it, and those marks depend on the first's forward
automaton, which has not yet come by when the text is read backward. So the fused backward automaton
follows the second's for every state that the first's forward automaton could be in, and answers
for them all. The fused forward automaton knows that state, and picks the answer that applies.
"""

import functools
from collections.abc import Callable

import numpy as np

from gputok.compile.schedule import Stage
from gputok.patterns.automaton import Machine, _minimized, distinct_rows
from gputok.stages.match import CONTINUATION_SYMBOL, SKIPPED_SYMBOL, Matcher, build_scanner
from gputok.stages.stream import SKIP, START
from gputok.structures.char_table import build_char_table

_MOST_STATES, _MOST_ANSWERS = 256, 1024  # Larger tables would miss the cache more than they save.

# Takes a state, which is a row of numbers. Gives, for each symbol, the next state and the output.
_Step = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def fused_runs(stages: list[Stage], suits: Callable[[Matcher], bool]) -> list[Stage]:
    """Makes one of matchers in a row, for as long as the result `suits` the target."""
    result: list[Stage] = []
    for stage in stages:
        first, second = result[-1].work if result else None, stage.work
        fused = (
            fuse_matchers(first, second)
            if isinstance(first, Matcher) and isinstance(second, Matcher)
            else None
        )
        if fused and suits(fused):
            stage = Stage(fused, f"{result.pop().why}, fused with {stage.why}")
        result.append(stage)
    return result


@functools.lru_cache(maxsize=64)
def fuse_matchers(first: Matcher, second: Matcher) -> Matcher | None:
    """None if it would be too large, or if the first finds matches for a later stage."""
    if (first.forward.machine().output & ~(START | SKIP)).any() or first.forward.states > _MOST_STATES:
        return None
    # A fused symbol is a symbol of each, numbered as theirs are: `2 * class + START`.
    width = second.backward.symbols
    both = first.symbols.expanded() * width + second.symbols.expanded()
    fixed = [symbol * width + symbol for symbol in (CONTINUATION_SYMBOL, SKIPPED_SYMBOL)]
    classes = np.append(fixed, np.flatnonzero(np.bincount(both)))
    numbers = np.zeros(classes.max() + 1, np.int32)
    numbers[classes] = 2 * np.arange(len(classes))
    symbols = np.repeat(np.divmod(classes, width), 2, axis=1) + np.tile([0, START], len(classes))

    if not (backward := _explore(1 + first.forward.states, _backward_step(first, second, *symbols))):
        return None
    outputs = backward.output.reshape(backward.next.size, -1)
    kept, answers = distinct_rows(outputs)
    if len(kept) > _MOST_ANSWERS or not (forward := _explore(2, _forward_step(first, second, outputs[kept]))):
        return None
    forward = _minimized(forward)
    distinct, renamed = distinct_rows(np.vstack(forward).T)  # Answers that have the same effect become one.
    return Matcher(
        build_char_table(numbers[both]),
        build_scanner(_minimized(Machine(backward.next, renamed[answers].reshape(backward.next.shape)))),
        build_scanner(Machine(forward.next[:, distinct], forward.output[:, distinct])),
    )


def _backward_step(first: Matcher, second: Matcher, firsts: np.ndarray, seconds: np.ndarray) -> _Step:
    """A state or an answer is the first's own, then the second's for each of the first's forward states."""
    own, ahead, other = first.backward.machine(), first.forward.machine(), second.backward.machine()
    seconds = seconds[:, None]
    is_char = seconds > SKIPPED_SYMBOL | START

    def step(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        answers = own.output[state[0], firsts]
        verdicts, behind = ahead.output[:, answers].T, state[1:][ahead.next[:, answers].T]
        seen = np.where(verdicts & SKIP, SKIPPED_SYMBOL, seconds | verdicts & START * is_char)
        return (
            np.column_stack([own.next[state[0], firsts], other.next[behind, seen]]),
            np.column_stack([answers, other.output[behind, seen]]),
        )

    return step


def _forward_step(first: Matcher, second: Matcher, answers: np.ndarray) -> _Step:
    """A state is one of each."""
    own, other = first.forward.machine(), second.forward.machine()

    def step(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts, seconds = (state[0], answers[:, 0]), (state[1], answers[:, 1 + state[0]])
        verdicts = own.output[firsts]
        following = np.column_stack([own.next[firsts], other.next[seconds]])
        return following, np.where(verdicts & SKIP, verdicts, verdicts | other.output[seconds])

    return step


def _explore(width: int, step: _Step) -> Machine | None:
    """The states that can be reached from a row of zeros, or None if they are too many."""
    states = [np.zeros(width, np.int32)]
    numbers, nexts, outputs = {states[0].tobytes(): 0}, [], []
    for state in states:
        following, output = step(state)
        for row in following:
            if numbers.setdefault(row.tobytes(), len(states)) == len(states):
                states.append(row)
        if len(states) > _MOST_STATES:
            return None
        nexts.append([numbers[row.tobytes()] for row in following])
        outputs.append(output)
    return Machine(np.array(nexts, np.int32), np.array(outputs))
