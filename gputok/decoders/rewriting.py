"""Stages that rewrite fused text, where what they look for may lie across tokens."""

import abc
from collections.abc import Iterable
from typing import Any

from gputok.backends.cpu.trace import normalize_all
from gputok.decoders import steps
from gputok.patterns.nfa import Nfa
from gputok.patterns.parser import parse
from gputok.spec import DecoderStep, LongestCharsmap, Pattern, Replace, Step
from gputok.stages.darts import read_darts


class Stage(abc.ABC):
    """One step of a decoder, as `stages` describes."""

    start: Any = None  # The state before any token.
    looks_far_back = False  # Whether the state can depend on text that was passed on long ago.

    @abc.abstractmethod
    def advance(self, state: Any, tokens: list[str], errors: str, final: bool, /) -> tuple[Any, list[str]]:
        """The next state, and what to pass on. If these tokens are `final`, nothing waits for more."""


class Literal(Stage):
    """Replaces a string. The state is the end of the text, where that could begin one."""

    def __init__(self, old: str, new: str) -> None:
        self.old, self.new, self.looks_far_back = old, new, len(old) > 1

    def advance(self, held: Any, parts: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        *done, rest = "".join([held or "", *parts]).split(self.old)
        at = len(rest) if final else max(len(rest) - len(self.old) + 1, 0)
        while not self.old.startswith(rest[at:]):
            at += 1
        return rest[at:] or None, [self.new.join([*done, rest[:at]])]


class Matches(Stage):
    """Replaces a pattern. Text is passed on up to a character that no attempt at a match can read.

    The state is the latest such character, which a look-behind may test; the text since; and the
    pattern's nodes that are waiting for the next character.
    """

    start = "", "", frozenset[int]()
    looks_far_back = True

    def __init__(self, pattern: Pattern, content: str) -> None:
        self.step, self.nfa = Replace(pattern, content), Nfa(parse(pattern))
        self.sets = list(self.nfa.sets)
        # A replacement begins with the character kept from the one before, as if that began the text.
        self.openers = self._readers([self.nfa.root], "")

    def advance(self, state: Any, parts: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        before, held, waiting = state
        text, nodes, cut = "".join([before, held, *parts]), self.nfa.nodes, len(before)
        may_match = bool(held)
        for at in range(len(before) + len(held), len(text)):
            taken = [k for k in waiting | self.openers if text[at] in self.sets[nodes[k].chars]]
            waiting = self._readers([self.nfa.root, *(nodes[k].following[0] for k in taken)], text[at])
            may_match, cut = (True, cut) if taken else (may_match, at + 1)
        ready = text if final else text[:cut]
        if may_match and len(ready) > len(before):
            (ready,) = normalize_all((self.step,), [ready])
        held = "" if final else text[cut:]
        return (text[max(cut - 1, 0) : cut], held, waiting), [ready[len(before) :]]

    def _readers(self, starts: Iterable[int], previous: str) -> frozenset[int]:
        """The nodes that would read the next character, on any branch and in any look-ahead."""
        nodes, seen, unseen = self.nfa.nodes, set(), list(starts)
        while unseen:
            if (index := unseen.pop()) in seen:
                continue
            seen.add(index)
            node = nodes[index]
            if (
                node.kind == "behind"
                and (bool(previous) and previous in self.sets[node.chars]) == node.negated
            ):
                continue
            unseen += [] if node.kind == "char" else [*node.following, *node.probes]
        return frozenset(index for index in seen if nodes[index].kind == "char")


class Denormalizer(Stage):
    """sentencepiece's last step. The state is the text from the last character that continues no key."""

    looks_far_back = True

    def __init__(self, normalizers: tuple[Step, ...]) -> None:
        self.normalizers, charsmap = normalizers, normalizers[0]
        assert isinstance(charsmap, LongestCharsmap)
        edits_the_ends = charsmap.trims or charsmap.dummy_space  # Then the text cannot be cut at all.
        self.inner_bytes = range(256) if edits_the_ends else read_darts(charsmap.data).inner

    def advance(self, held: Any, parts: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        text = "".join([held or "", *parts])
        places = range(len(text) - 1, len(held or "") - 1, -1)
        cuts = (at for at in places if text[at].encode()[0] not in self.inner_bytes)
        cut = len(text) if final else next(cuts, 0)
        return text[cut:] or None, normalize_all(self.normalizers, [text[:cut]] if cut else [])


class Whole(Stage):
    """A step that must see all the text. It changes no text longer than `longest`, if that is given."""

    start = ""
    looks_far_back = True

    def __init__(self, step: DecoderStep, longest: int | None) -> None:
        self.step, self.longest = step, longest

    def advance(self, held: Any, parts: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        text = "".join([held or "", *parts])
        if held is None or (self.longest and len(text) > self.longest):
            return None, [text]
        return ("", [steps.run_chain([self.step], [text], errors)]) if final else (text, [])
