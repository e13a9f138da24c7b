"""The steps of a decoder, for tokens that come a few at a time.

A stage passes on only what no later token can change, and holds the rest in its state. So its
outputs join to exactly what the step gives for all the tokens at once. With Replace("ab", "X")
after a Fuse:

    given       "ca"   "b"   "a"   (final)
    passed on   "c"    "X"   ""    "a"
    held        "a"    None  "a"   None

A state is an immutable value, and is None once the stage has begun and holds nothing. After a step
that fuses there is one token only, and the strings are parts of it.
"""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from gputok.decoders import steps
from gputok.decoders.rewriting import Literal, Matches, Stage, Whole
from gputok.spec import DecoderStep

_BYTE_TOKEN_CHARS = len("<0x0A>")
_LINK_BYTES = 32


class EachToken(Stage):
    """A step that changes each token alone. The state is true until the first has come."""

    start = True

    def __init__(self, step: DecoderStep) -> None:
        self.change, self.arguments = steps.TOKENWISE[step.name], step.arguments

    def advance(self, is_first: Any, tokens: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        if not is_first or not tokens:
            return is_first, self.change(tokens, False, False, *self.arguments)
        first = self.change(tokens[:1], True, False, *self.arguments)
        return None, first + self.change(tokens[1:], False, False, *self.arguments)


class WordSuffix(Stage):
    """A suffix is a space, except in the last token. The state is both readings of the latest token.

    If the tokens are fused next, the beginning that both readings share need not wait.
    """

    def __init__(self, suffix: str, is_fused_next: bool) -> None:
        self.suffix, self.is_fused_next = suffix, is_fused_next

    def advance(self, held: Any, tokens: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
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


class Ctc(Stage):
    """The state is the latest token, since a repeat of it is dropped."""

    def __init__(self, step: DecoderStep) -> None:
        self.arguments: Any = step.arguments

    def advance(self, latest: Any, tokens: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        distinct = [token for token, _ in groupby([latest, *tokens])]
        return distinct[-1], steps.ctc(distinct[1:], errors, *self.arguments)


class ByteLevel(Stage):
    """The state is the bytes of an unfinished character."""

    def __init__(self, step: DecoderStep) -> None:
        self.arguments: Any = step.arguments

    def advance(self, held: Any, tokens: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        data = b"".join([held or b"", *[steps.bytes_of(token, *self.arguments) for token in tokens]])
        text, used = codecs.utf_8_decode(data, errors, final)
        return data[used:] or None, [text]


@dataclass(frozen=True, eq=False, repr=False)
class _Link:
    """Older bytes of a long run. States share their links, so a step copies and hashes only a few bytes."""

    earlier: "_Link | None"
    data: bytes


def _whole_run(link: _Link | None, latest: bytes) -> bytes:
    parts = [latest]
    while link:
        parts.append(link.data)
        link = link.earlier
    return b"".join(reversed(parts))


class ByteFallback(Stage):
    """The state is the run of bytes so far. One bad byte would turn all of it into U+FFFD, so it waits.

    With `errors="strict"` that byte raises, so whole characters need not wait if they are fused next.
    """

    def __init__(self, is_fused_next: bool) -> None:
        self.is_fused_next = is_fused_next

    def advance(self, held: Any, tokens: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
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


class StripStart(Stage):
    """The state is how many more characters may be stripped."""

    def __init__(self, char: str, most: int) -> None:
        self.char, self.start = char, most

    def advance(self, most: Any, parts: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        if most is None:
            return None, parts
        text = "".join(parts)
        count = min(len(text) - len(text.lstrip(self.char)), most)
        return (most - count or None) if count == len(text) else None, [text[count:]]


class StripEnd(Stage):
    """The state is the characters that would be stripped if the text ended here."""

    def __init__(self, char: str, most: int) -> None:
        self.char, self.most = char, most

    def advance(self, held: Any, parts: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
        text = "".join([held or "", *parts])
        end = max(len(text.rstrip(self.char)), len(text) - self.most)
        return text[end:] or None, [text[:end]]


def stages_of(chain: Sequence[DecoderStep]) -> list[Stage]:
    stages: list[Stage] = []
    is_fused = False
    for step, following in zip(chain, [*chain[1:], DecoderStep("fuse")]):
        stages += _on_text(step) if is_fused else _on_tokens(step, following.name == "fuse")
        is_fused |= step.name in ("fuse", "byte_level")
    return stages


def _on_tokens(step: DecoderStep, is_fused_next: bool) -> list[Stage]:
    match step:
        case ("fuse", _):
            return []
        case ("byte_level", _):
            return [ByteLevel(step)]
        case ("byte_fallback", _):
            return [ByteFallback(is_fused_next)]
        case ("ctc", _):
            return [Ctc(step)]
        case ("word_suffix", (str(suffix),)):
            return [WordSuffix(suffix, is_fused_next)]
    return [EachToken(step)]


def _on_text(step: Any) -> Iterator[Stage]:
    """A step's stages where the text is one token, which is both the first and the last."""
    replacements: list[tuple[str, str]] = []
    match step:
        case ("fuse" | "spaced", _):
            pass
        case ("strip", (char, left, right)):
            yield from [StripStart(char, left)] * (left > 0) + [StripEnd(char, right)] * (right > 0)
        case ("replace", (pattern, content)) if pattern.dialect != "literal":
            yield Matches(pattern, content)
        case ("replace", (pattern, content)):
            replacements = [(pattern.source, content)]
        case ("metaspace", (mark, prepends)):
            replacements = [(mark, "" if prepends else " ")]
        case ("word_suffix", (suffix,)):
            replacements = [(suffix, "")]
        case ("word_piece", (_, cleans)):
            replacements = steps.CLEAN_UPS * cleans
        case ("ctc", (pad, delimiter, cleans)) if delimiter or not cleans:
            replacements = [(pad, ""), *[*steps.CLEAN_UPS, (delimiter, " ")] * cleans]
        case _:
            yield Whole(step, _BYTE_TOKEN_CHARS if step.name == "byte_fallback" else None)
    yield from (Literal(old, new) for old, new in replacements if old)
