"""A decoder's incremental steps as a state machine, whose moves are worked out when first made and then kept.

Most streams are in the same few states, so a step is nearly always one look-up in a dict.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gputok.decoders.incremental import Advanced, IncrementalStep
from gputok.decoders.steps import shared_length
from gputok.errors import IncompleteSequenceError

_MOST_BYTES = 1 << 25  # Roughly, of all the moves and states that a machine keeps.
_MOVE_BYTES, _STATE_BYTES = 200, 500
_TAIL = 32  # Tokens at the end of a prompt, to try first.
# Once this many tokens have each given text, no step's state depends on what came before them. Three
# may be the bytes left over from a character, and one is treated as the first token.
_FORGETS_AFTER = 8

_Held: TypeAlias = tuple[Hashable, ...]


class State(dict[int, tuple[str, "State"]]):
    """Maps an id to the text that it completes and the next state. `held` has each step's state."""

    __slots__ = "held", "machine"

    def __init__(self, machine: "StepMachine", held: _Held) -> None:
        self.machine, self.held = machine, held

    def __missing__(self, index: int) -> tuple[str, "State"]:
        self[index] = move = self.machine.move(self, self.machine.tokens_of([index]))
        return move

    def __deepcopy__(self, memo: object) -> "State":
        return self  # What it stands for never changes.


class _SkipPromptText(IncrementalStep[tuple[str, ...]]):
    """Drops text that was held back at the end of the prompt, which the caller has already.

    The state is the ways to read that text: they differ if the prompt stops inside a character.
    """

    def advance(
        self, shown: tuple[str, ...] | None, parts: list[str], errors: str, final: bool
    ) -> Advanced[tuple[str, ...]]:
        if not shown:
            return None, parts
        text = "".join(parts)
        rest = tuple(way[len(text) :] for way in shown if way.startswith(text) and way != text)
        return rest or None, [text[max(shared_length(way, text) for way in shown) :]]


class StepMachine:
    """`tokens_of` gives the tokens of the ids that are to be decoded, and raises for an unknown id."""

    def __init__(
        self, steps: Sequence[IncrementalStep[Any]], tokens_of: Callable[[list[int]], list[str]], errors: str
    ) -> None:
        self.steps, self.tokens_of, self.errors = [*steps, _SkipPromptText()], tokens_of, errors
        self.at_rest = State(self, (None,) * len(self.steps))  # It has begun, and holds nothing.
        self._states, self._size = {self.at_rest.held: self.at_rest}, 0

    def after_prompt(self, ids: np.ndarray) -> State:
        """The state after ids that are known, and none of which is skipped. Faults in them are no error."""
        held = self._held_after(ids)
        shown = (self._advance(held, [], errors, True)[1] for errors in ("replace", "ignore"))
        return self._state((*held[:-1], tuple(filter(None, shown)) or None))

    def move(self, state: State, tokens: list[str], final: bool = False) -> tuple[str, State]:
        try:
            held, text = self._advance(state.held, tokens, self.errors, final)
        except UnicodeDecodeError:
            raise IncompleteSequenceError('The ids stop inside a character. Pass errors="replace".') from None
        self._size += _MOVE_BYTES + len(text)
        return text, self._state(held)

    def _held_after(self, ids: np.ndarray) -> _Held:
        """Reads as little of the prompt's end as decides the state."""
        start = tuple(step.start for step in self.steps)
        size = len(ids) if any(step.looks_far_back for step in self.steps) else _TAIL
        while size < len(ids):
            held, tokens, with_text = start, self.tokens_of(ids[-size:].tolist()), 0
            for at, token in enumerate(tokens):
                held, text = self._advance(held, [token], "replace", False)
                if (with_text := with_text + bool(text)) == _FORGETS_AFTER:
                    return self._advance(held, tokens[at + 1 :], "replace", False)[0]
            size *= 8
        return self._advance(start, self.tokens_of(ids.tolist()), "replace", False)[0]

    def _advance(self, held: _Held, tokens: list[str], errors: str, final: bool) -> tuple[_Held, str]:
        after = []
        for step, state in zip(self.steps, held):
            state, tokens = step.advance(state, tokens, errors, final)
            after.append(state)
        return tuple(after), "".join(tokens)

    def _state(self, held: _Held) -> State:
        if self._size > _MOST_BYTES:  # Streams keep their states, and only the moves are worked out again.
            states, self._states, self._size = self._states, {self.at_rest.held: self.at_rest}, 0
            for forgotten in list(states.values()):
                forgotten.clear()
        if (state := self._states.get(held)) is None:
            state = self._states[held] = State(self, held)
            self._size += _STATE_BYTES + len(repr(held))
        return state
