"""The steps of a decoder, for tokens that come a few at a time.

An incremental step passes on only what no later token can change, and holds the rest in its state. So its
outputs join to exactly what the plain step gives for all the tokens at once. With Replace("ab", "X")
after a Fuse:

    given       "ca"   "b"   "a"   (final)
    passed on   "c"    "X"   ""    "a"
    held        "a"    None  "a"   None

A state is an immutable value, and is None once the step has begun and holds nothing. After a step
that fuses there is one token only, and the strings are parts of it.
"""

import abc
import codecs
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Generic, TypeAlias, TypeVar

from gputok.backends.trace import normalize_all
from gputok.decoders import steps
from gputok.patterns.nfa import Nfa
from gputok.patterns.parser import parse
from gputok.spec import DecoderStep, LongestCharsmap, Pattern, Replace, Step
from gputok.stages.darts import read_darts
from gputok.stages.decoding.edits import BYTE_TOKEN_SIZE

_LINK_BYTES = 32

Held = TypeVar("Held", bound=Hashable)
Advanced: TypeAlias = tuple[Held | None, list[str]]  # The next state, and what to pass on.


class IncrementalStep(abc.ABC, Generic[Held]):
    start: Held | None = None  # The state before any token.
    looks_far_back = False  # Whether the state can depend on text that was passed on long ago.

    @abc.abstractmethod
    def advance(self, state: Held | None, tokens: list[str], errors: str, final: bool, /) -> Advanced[Held]:
        """If these tokens are `final`, nothing waits for more."""


# Steps on tokens.


class EachToken(IncrementalStep[bool]):
    """A step that changes each token alone. The state is true until the first has come."""

    start = True

    def __init__(self, step: DecoderStep) -> None:
        self.change, self.arguments = steps.TOKENWISE[step.name], step.arguments

    def advance(self, is_first: bool | None, tokens: list[str], errors: str, final: bool) -> Advanced[bool]:
        if not is_first or not tokens:
            return is_first, self.change(tokens, False, False, *self.arguments)
        first = self.change(tokens[:1], True, False, *self.arguments)
        return None, first + self.change(tokens[1:], False, False, *self.arguments)


class WordSuffix(IncrementalStep[tuple[str, str]]):
    """A suffix is a space, except in the last token. The state is both readings of the latest token.

    If the tokens are fused next, the beginning that both readings share need not wait.
    """

    def __init__(self, suffix: str, is_fused_next: bool) -> None:
        self.suffix, self.is_fused_next = suffix, is_fused_next

    def advance(
        self, held: tuple[str, str] | None, tokens: list[str], errors: str, final: bool
    ) -> Advanced[tuple[str, str]]:
        ready: list[str] = []
        for token in tokens:
            inner, last = token.replace(self.suffix, " "), token.replace(self.suffix, "")
            ready += held[:1] if held else []
            if shared := self.is_fused_next and steps.shared_length(inner, last):
                ready.append(inner[:shared])
            held = inner[shared:], last[shared:]
        if final and held:
            return None if held[1] else held, [*ready, held[1]]
        return held, ready


class Ctc(IncrementalStep[str]):
    """The state is the latest token, since a repeat of it is dropped."""

    def __init__(self, pad: str, delimiter: str, cleans: bool) -> None:
        self.arguments = pad, delimiter, cleans

    def advance(self, latest: str | None, tokens: list[str], errors: str, final: bool) -> Advanced[str]:
        distinct = [token for token, _ in groupby(tokens)]
        new = distinct[1:] if distinct[:1] == [latest] else distinct
        return (distinct[-1] if distinct else latest), steps.ctc(new, errors, *self.arguments)


class ByteLevel(IncrementalStep[bytes]):
    """The state is the bytes of an unfinished character."""

    def __init__(self, verbatim: Collection[str]) -> None:
        self.verbatim = verbatim

    def advance(self, held: bytes | None, tokens: list[str], errors: str, final: bool) -> Advanced[bytes]:
        data = b"".join([held or b"", *[steps.bytes_of(token, self.verbatim) for token in tokens]])
        text, used = codecs.utf_8_decode(data, errors, final)
        return data[used:] or None, [text]


@dataclass(frozen=True, eq=False, repr=False)
class _Link:
    """Older bytes of a long run. States share their links, so a step copies and hashes only a few bytes."""

    earlier: "_Link | None"
    data: bytes


_Run: TypeAlias = tuple[_Link | None, bytes]


def _whole_run(link: _Link | None, latest: bytes) -> bytes:
    parts = [latest]
    while link:
        parts.append(link.data)
        link = link.earlier
    return b"".join(reversed(parts))


class ByteFallback(IncrementalStep[_Run]):
    """The state is the run of bytes so far. One bad byte would turn all of it into U+FFFD, so it waits.

    With `errors="strict"` that byte raises, so whole characters need not wait if they are fused next.
    """

    def __init__(self, is_fused_next: bool) -> None:
        self.is_fused_next = is_fused_next

    def advance(self, held: _Run | None, tokens: list[str], errors: str, final: bool) -> Advanced[_Run]:
        (link, run), ready = held or (None, b""), []
        for token in tokens:
            if (byte := steps.byte_of(token)) is None:
                ready += [*steps.tokens_of_run(_whole_run(link, run), errors), token] if run else [token]
                link, run = None, b""
            elif len(run) < _LINK_BYTES:
                run += bytes([byte])
            else:
                link, run = _Link(link, run), bytes([byte])
        if final and run:
            return None, ready + steps.tokens_of_run(_whole_run(link, run), errors)
        if errors == "strict" and self.is_fused_next:
            text, used = codecs.utf_8_decode(run := _whole_run(link, run), errors, False)
            link, run, ready = None, run[used:], [*ready, text]
        return (link, run) if run else None, ready


# Steps on fused text, where what they look for may lie across tokens.


class StripStart(IncrementalStep[int]):
    """The state is how many more characters may be stripped."""

    def __init__(self, char: str, most: int) -> None:
        self.char, self.start = char, most

    def advance(self, most: int | None, parts: list[str], errors: str, final: bool) -> Advanced[int]:
        if most is None:
            return None, parts
        text = "".join(parts)
        count = min(len(text) - len(text.lstrip(self.char)), most)
        return (most - count or None) if count == len(text) else None, [text[count:]]


class StripEnd(IncrementalStep[str]):
    """The state is the characters that would be stripped if the text ended here."""

    def __init__(self, char: str, most: int) -> None:
        self.char, self.most = char, most

    def advance(self, held: str | None, parts: list[str], errors: str, final: bool) -> Advanced[str]:
        text = "".join([held or "", *parts])
        end = max(len(text.rstrip(self.char)), len(text) - self.most)
        return text[end:] or None, [text[:end]]


class ReplaceLiteral(IncrementalStep[str]):
    """Replaces a string. The state is the end of the text, where that could begin one."""

    def __init__(self, old: str, new: str) -> None:
        self.old, self.new, self.looks_far_back = old, new, len(old) > 1

    def advance(self, held: str | None, parts: list[str], errors: str, final: bool) -> Advanced[str]:
        *done, rest = "".join([held or "", *parts]).split(self.old)
        at = len(rest) if final else max(len(rest) - len(self.old) + 1, 0)
        while not self.old.startswith(rest[at:]):
            at += 1
        return rest[at:] or None, [self.new.join([*done, rest[:at]])]


_Attempt: TypeAlias = tuple[str, str, frozenset[int]]


class ReplacePattern(IncrementalStep[_Attempt]):
    """Replaces a pattern. Text is passed on up to a character that no attempt at a match can read.

    The state is the latest such character, which a look-behind may test; the text since; and the
    pattern's nodes that are waiting for the next character.
    """

    start: _Attempt = "", "", frozenset()
    looks_far_back = True

    def __init__(self, pattern: Pattern, content: str) -> None:
        self.step, self.nfa = Replace(pattern, content), Nfa(parse(pattern))
        self.sets = list(self.nfa.sets)
        # A replacement begins with the character kept from the one before, as if that began the text.
        self.openers = self._readers([self.nfa.root], "")

    def advance(
        self, state: _Attempt | None, parts: list[str], errors: str, final: bool
    ) -> Advanced[_Attempt]:
        before, held, waiting = state or self.start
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


class Denormalizer(IncrementalStep[str]):
    """sentencepiece's last step. The state is the text from the last character that continues no key."""

    looks_far_back = True

    def __init__(self, normalizers: tuple[Step, ...]) -> None:
        self.normalizers, charsmap = normalizers, normalizers[0]
        assert isinstance(charsmap, LongestCharsmap)
        edits_the_ends = charsmap.trims or charsmap.dummy_space  # Then the text cannot be cut at all.
        self.inner_bytes = range(256) if edits_the_ends else read_darts(charsmap.data).inner

    def advance(self, held: str | None, parts: list[str], errors: str, final: bool) -> Advanced[str]:
        text = "".join([held or "", *parts])
        places = range(len(text) - 1, len(held or "") - 1, -1)
        cuts = (at for at in places if text[at].encode()[0] not in self.inner_bytes)
        cut = len(text) if final else next(cuts, 0)
        return text[cut:] or None, normalize_all(self.normalizers, [text[:cut]] if cut else [])


class WholeText(IncrementalStep[str]):
    """A step that must see all the text. It changes no text longer than `longest`, if that is given."""

    start = ""
    looks_far_back = True

    def __init__(self, step: DecoderStep, longest: int | None) -> None:
        self.step, self.longest = step, longest

    def advance(self, held: str | None, parts: list[str], errors: str, final: bool) -> Advanced[str]:
        text = "".join([held or "", *parts])
        if held is None or (self.longest and len(text) > self.longest):
            return None, [text]
        return ("", [steps.run_chain([self.step], [text], errors)]) if final else (text, [])


def incremental_steps(chain: Sequence[DecoderStep]) -> list[IncrementalStep[Any]]:
    found: list[IncrementalStep[Any]] = []
    is_fused = False
    for step, following in zip(chain, [*chain[1:], DecoderStep("fuse")]):
        found += _on_text(step) if is_fused else _on_tokens(step, following.name == "fuse")
        is_fused |= step.name in ("fuse", "byte_level")
    return found


def _on_tokens(step: DecoderStep, is_fused_next: bool) -> list[IncrementalStep[Any]]:
    match step:
        case ("fuse", _):
            return []
        case ("byte_level", _):
            return [ByteLevel(steps.verbatim_tokens(step))]
        case ("byte_fallback", _):
            return [ByteFallback(is_fused_next)]
        case ("ctc", (str(pad), str(delimiter), bool(cleans))):
            return [Ctc(pad, delimiter, cleans)]
        case ("word_suffix", (str(suffix),)):
            return [WordSuffix(suffix, is_fused_next)]
    return [EachToken(step)]


def _on_text(step: DecoderStep) -> Iterator[IncrementalStep[Any]]:
    """A step's incremental ones where the text is one token, which is both the first and the last."""
    replacements: list[tuple[str, str]] = []
    match step:
        case ("fuse" | "spaced", _):
            pass
        case ("strip", (str(char), int(left), int(right))):
            yield from [StripStart(char, left)] * (left > 0) + [StripEnd(char, right)] * (right > 0)
        case ("replace", (Pattern(old, "literal"), str(content))):
            replacements = [(old, content)]
        case ("replace", (Pattern() as pattern, str(content))):
            yield ReplacePattern(pattern, content)
        case ("metaspace", (str(mark), prepends)):
            replacements = [(mark, "" if prepends else " ")]
        case ("word_suffix", (str(suffix),)):
            replacements = [(suffix, "")]
        case ("word_piece", (_, bool(cleans))):
            replacements = steps.CLEAN_UPS * cleans
        case ("ctc", (str(pad), str(delimiter), bool(cleans))) if delimiter or not cleans:
            replacements = [(pad, ""), *[*steps.CLEAN_UPS, (delimiter, " ")] * cleans]
        case _:
            yield WholeText(step, BYTE_TOKEN_SIZE if step.name == "byte_fallback" else None)
    yield from (ReplaceLiteral(old, new) for old, new in replacements if old)
