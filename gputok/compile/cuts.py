"""Where a text can be cut before it is tokenized, with no change to its ids.

    "... the quic k b rown"        A cut lies between a letter and the space after it, and two more
                   ^               lower-case letters must follow.

The text before the cut gives a prefix of the ids. For the rest, the text starts again at the letter
before the cut, whose own tokens are dropped: whatever a pipeline does to the start of a text
happens to that letter. Each stage is checked to keep those three characters as they are, until
one always splits between the first two. Otherwise there are no cuts.
"""

import string
from typing import NamedTuple

import numpy as np

from gputok import spec as specs
from gputok.compile.steps import as_map, useful_splitters
from gputok.models.bpe import has_affixes, has_every_byte
from gputok.patterns.automaton import INSIDE, Automata, compile_pattern
from gputok.spec import AddedToken, Spec, Step
from gputok.stages.added import Matched
from gputok.stages.darts import read_darts
from gputok.stages.fragments import ALWAYS, Fragmenter, kinds_of

_LETTERS = frozenset(string.ascii_lowercase)


class Cuts(NamedTuple):
    before: int  # A bit for each letter, from "a", that may come before the space.
    after: int
    resumable: int  # Whether the text after a cut can be tokenized without the text before.
    keeps_letters: int = True  # Whether a letter that has a token alone has one at the end of any word.


_NO_CUTS = Cuts(0, 0, False)


def find_cuts(spec: Spec, early: Matched, late: Matched, fragmenter: Fragmenter | None) -> Cuts:
    before, after, space = set(_LETTERS), set(_LETTERS), " "
    model, steps = spec.model, (early, *spec.normalizers, late, *useful_splitters(spec))
    resumable = not (isinstance(model, specs.UnigramModel) and model.running_float32)
    keeps_letters = not (isinstance(model, specs.BpeModel) and has_affixes(model) and _may_drop(model))
    for number, step in enumerate(steps):
        if isinstance(step, list):
            _avoid_tokens(step, before, after, space)
        elif isinstance(step, specs.Split):
            automata = compile_pattern(step.pattern, step.behavior, step.invert)
            verdicts = {letter: _verdicts(automata, letter, space, after) for letter in before}
            if splitting := {letter for letter, v in verdicts.items() if v and all(a or b for a, b, _ in v)}:
                keeps_letters &= not any(a for letter in splitting for a, _, _ in verdicts[letter])
                keeps_letters &= all(
                    getattr(later, "behavior", "") != "removed" for later in steps[number + 1 :]
                )
                return Cuts(_mask(splitting), _mask(after), resumable, keeps_letters)
            before = {letter for letter, v in verdicts.items() if v == {(0, 0, 0)}}
        elif (rewritten := _space_after(step, before, after, space)) is None:
            return _NO_CUTS
        else:
            space = rewritten
    if fragmenter is None:
        return _NO_CUTS
    parted = {letter for letter in before if fragmenter.cuts[ord(letter) << 8 | kinds_of(space)[0]] == ALWAYS}
    return Cuts(_mask(parted), _mask(after), resumable)


def _may_drop(model: specs.BpeModel) -> bool:
    return model.unk_token is None and not has_every_byte(model)


def _mask(letters: set[str]) -> int:
    return sum(1 << ord(letter) - ord("a") for letter in letters)


def _avoid_tokens(tokens: Matched, before: set[str], after: set[str], space: str) -> None:
    for text, _ in tokens:
        before -= {a for a, b in zip(text, text[1:] + space) if b == space}
        after -= set(text[:1])
        if text == space or (text[:1] == space and text[1:2] in _LETTERS):
            before.clear()


def _space_after(step: Step, before: set[str], after: set[str], space: str) -> str | None:
    """What the space becomes in a step that leaves the letters alone; otherwise None."""
    if (mapping := as_map(step)) is not None:
        changed = space.translate(mapping)
        keeps_letters = all(letter.translate(mapping) == letter for letter in _LETTERS)
        return changed if keeps_letters and changed in (" ", specs.WORD_MARK) else None
    match step:
        case specs.Prepend() | specs.UnicodeForm():
            return space
        case specs.CollapseSpaces(dummy_space="before" | None) if space == " ":
            return step.space
        case specs.GraphemeCharsmap(data) | specs.LongestCharsmap(data) if space == " ":
            if isinstance(step, specs.LongestCharsmap):
                _avoid_tokens(
                    [(piece, AddedToken(0, piece)) for piece in step.protected], before, after, space
                )
            charsmap, used = read_darts(data), {ord(char) for char in (*_LETTERS, space)}
            ends_alike = getattr(step, "dummy_space", None) != "after"
            return space if ends_alike and used <= charsmap.plain - charsmap.inner else None
        case specs.Replace(pattern, content):
            automata = compile_pattern(pattern, "find")
            for letter in before:
                verdicts = _verdicts(automata, letter, space, after)
                if not verdicts or any(a or c or (b and content != space) for a, b, c in verdicts):
                    return None
            return space
    return None


def _verdicts(automata: Automata, letter: str, space: str, after: set[str]) -> set[tuple[int, int, int]]:
    """Every way in which a matcher can mark the three characters, whatever surrounds them.

    For the first, only whether it is INSIDE. The set is empty unless the letter parts the text:
    what comes before must not depend on what follows, nor the other way round.
    """
    columns, backward, forward = automata
    here, gap = 2 * columns[ord(letter)], 2 * columns[ord(space)]
    symbols = [2 * columns[ord(following)] for following in after]
    pairs = set(zip(backward.next[:, symbols].ravel().tolist(), backward.output[:, symbols].ravel().tolist()))
    answer, found = backward.output[0, here], set()
    states = np.unique(forward.next[:, answer])
    for beyond, last_answer in pairs:
        row, gap_answer = backward.next[beyond, gap], backward.output[beyond, gap]
        if (backward.next[row, here], backward.output[row, here]) != (backward.next[0, here], answer):
            return set()
        onward = forward.next[states, gap_answer]
        if len(set(zip(onward, forward.output[states, gap_answer]))) > 1:
            return set()
        second, third = (forward.output[states[0], gap_answer], forward.output[onward[0], last_answer])
        found |= {(int(first) & INSIDE, int(second), int(third)) for first in set(forward.output[:, answer])}
    return found
