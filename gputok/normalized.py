"""A string that remembers where each of its characters came from."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, get_args

from gputok import spec
from gputok.backends.trace import Piece, trace
from gputok.errors import InvalidTypeError, InvalidValueError, RowIndexError, check_choice
from gputok.formats.hf_steps import strip_steps
from gputok.patterns.parser import parse
from gputok.spec import Pattern, Spec, Step

Span = tuple[int, int]


@dataclass(frozen=True)
class Regex:
    """A pattern in tokenizers' syntax. A plain string is matched literally."""

    pattern: str

    def __post_init__(self) -> None:
        parse(Pattern(_checked(self.pattern)))


class NormalizedString:
    """Like `tokenizers.NormalizedString`, except that indices always count code points.

    The methods change it in place, using the kernels and tables that a tokenizer does.
    """

    def __init__(self, sequence: str) -> None:
        self._original = self._normalized = _checked(sequence)
        self._spans: list[Span] = [(k, k + 1) for k in range(len(sequence))]

    @property
    def original(self) -> str:
        return self._original

    @property
    def normalized(self) -> str:
        return self._normalized

    def original_span(self, start: int, end: int) -> Span:
        """The range of `original` that `normalized[start:end]` came from."""
        if not 0 <= start <= end <= len(self):
            raise RowIndexError(f"[{start}:{end}] is not within {len(self)} characters.")
        if start < end:
            return self._spans[start][0], self._spans[end - 1][1]
        at = self._spans[start][0] if start < len(self) else self._spans[-1][1] if start else 0
        return at, at

    def nfd(self) -> None:
        self._apply([spec.UnicodeForm(compatible=False, composed=False)])

    def nfkd(self) -> None:
        self._apply([spec.UnicodeForm(compatible=True, composed=False)])

    def nfc(self) -> None:
        self._apply([spec.UnicodeForm(compatible=False, composed=True)])

    def nfkc(self) -> None:
        self._apply([spec.UnicodeForm(compatible=True, composed=True)])

    def lowercase(self) -> None:
        self._apply([spec.MapChars("lowercase")])

    def uppercase(self) -> None:
        self._apply([spec.MapChars("uppercase")])

    def lstrip(self) -> None:
        self._apply(strip_steps(left=True, right=False))

    def rstrip(self) -> None:
        self._apply(strip_steps(left=False, right=True))

    def strip(self) -> None:
        self._apply(strip_steps(left=True, right=True))

    def replace(self, pattern: str | Regex, content: str) -> None:
        if pattern != "":
            self._apply([spec.Replace(_pattern(pattern), _checked(content))])

    def prepend(self, s: str) -> None:
        """As in the reference, an empty string stays empty."""
        if self._spans:
            self._normalized, self._spans = (
                _checked(s) + self._normalized,
                self._spans[:1] * len(s) + self._spans,
            )

    def append(self, s: str) -> None:
        self._normalized += _checked(s)
        self._spans = self._spans + (self._spans[-1:] or [(0, 0)]) * len(s)

    def clear(self) -> None:
        self._normalized, self._spans = "", []

    def filter(self, func: Callable[[str], bool]) -> None:
        kept = [k for k, char in enumerate(self._normalized) if func(char)]
        self._take(Piece("".join(self._normalized[k] for k in kept), kept))

    def map(self, func: Callable[[str], str]) -> None:
        chars = [_checked(func(char)) for char in self._normalized]
        if any(len(char) != 1 for char in chars):
            raise InvalidValueError("map's function must return one character. For more, use replace.")
        self._normalized = "".join(chars)

    def for_each(self, func: Callable[[str], Any]) -> None:
        for char in self._normalized:
            func(char)

    def split(self, pattern: str | Regex, behavior: str) -> list["NormalizedString"]:
        check_choice("behavior", behavior, *get_args(spec.Behavior))
        if pattern == "" or not self._spans:
            return [self._part(0, len(self))]
        pieces = trace((spec.Split(_pattern(pattern), behavior),), self._normalized)  # type: ignore[arg-type]
        return [self._part(piece.sources[0], piece.sources[-1] + 1) for piece in pieces]

    def slice(self, range: "int | tuple[int, int] | slice") -> "NormalizedString | None":
        """A part, with its own part of the original; or None if the range is empty or outside."""
        if isinstance(range, tuple):
            start, end = range
        elif hasattr(range, "indices"):
            start, end, _ = range.indices(len(self))
        else:
            start = operator.index(range) + (len(self) if operator.index(range) < 0 else 0)
            end = start + 1
        return self._part(start, end) if 0 <= start <= end <= len(self) and start < len(self) else None

    __getitem__ = slice
    __iter__ = None  # Indexing past the end gives None, so iterating by index would never stop.

    def __len__(self) -> int:
        return len(self._normalized)

    def __str__(self) -> str:
        return self._normalized

    def __repr__(self) -> str:
        return f"NormalizedString(original={self._original!r}, normalized={self._normalized!r})"

    def _apply(self, steps: Iterable[Step]) -> None:
        self._take((trace(tuple(steps), self._normalized) or [Piece("", [])])[0])

    def _take(self, piece: Piece) -> None:
        self._normalized, self._spans = (piece.text, [self._spans[source] for source in piece.sources])

    def _part(self, start: int, end: int) -> "NormalizedString":
        first, last = self.original_span(start, end)
        part = NormalizedString(self._original[first:last])
        part._normalized = self._normalized[start:end]
        part._spans = [(a - first, b - first) for a, b in self._spans[start:end]]
        return part


def normalized_by(steps: Iterable[Step], text: str) -> NormalizedString:
    string, steps = NormalizedString(text), tuple(steps)
    if steps and isinstance(steps[0], spec.HostFunction):
        result, steps = steps[0].function(string), steps[1:]
        if isinstance(result, str | NormalizedString) and result is not string:
            raise InvalidTypeError(
                "A normaliser must edit its NormalizedString in place, as with `lowercase` or `replace`. "
                "A string that it returns would have no offsets."
            )
    if steps:
        string._apply(steps)
    return string


def spans_of(string: NormalizedString) -> list[Span]:
    """For each character of `normalized`, the range of `original` that it came from."""
    return string._spans


def has_function(tokenizer: Spec) -> bool:
    return any(isinstance(step, spec.HostFunction) for step in tokenizer.normalizers)


def after_function(tokenizer: Spec) -> Spec:
    """What is left for the kernels once the normaliser's Python function, if any, has run on a text."""
    if not has_function(tokenizer):
        return tokenizer
    function, rest = tokenizer.normalizers[:1], tokenizer.normalizers[1:]
    tokens = (
        replace(token, content=normalized_by(function, token.content).normalized)
        if token.normalized
        else token
        for token in tokenizer.added_tokens
    )
    return replace(tokenizer, normalizers=rest, added_tokens=tuple(tokens))


def _pattern(pattern: str | Regex) -> Pattern:
    return Pattern(pattern.pattern) if isinstance(pattern, Regex) else Pattern(_checked(pattern), "literal")


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise InvalidTypeError(f"Expected a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidValueError(f"The text has a lone surrogate at position {error.start}.") from None
    return text
