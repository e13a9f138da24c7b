r"""Recognises the one shape that nearly all byte-level tokenizers' patterns are variations on.

    contractions   (?i:'s|'t|'re)
    words          [^\r\n\p{L}\p{N}]?\p{L}+        a prefix, and letters
    numbers        \p{N}{1,3}
    punctuation    ␣?[^\s\p{L}\p{N}]+[\r\n]*       with its tail
    spaces         \s*[\r\n]+|\s+(?!\S)|\s+        as far as a newline, or else all but the last

It reads the syntax tree, so the classes are whatever the pattern's dialect makes them. Anything that it
does not know for certain is not a shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

from gputok.patterns.parser import parse
from gputok.patterns.syntax import Ahead, Atomic, Chain, Either, Node, Repeat
from gputok.spec import Split
from gputok.unicode.charset import EVERYTHING, CharSet

_NOTHING, _BLANK, _ASCII = CharSet(), CharSet.of(" "), CharSet.from_ranges([(0, 0x80)])
_MOST_SPELLINGS = 256


@dataclass(frozen=True)
class Shape:
    upper: CharSet = _NOTHING  # The letters that may begin a word, and those that may end it.
    lower: CharSet = _NOTHING  # Unless the pattern tells the cases apart, each is all the letters.
    prefix: CharSet = _NOTHING
    numbers: CharSet = _NOTHING
    punctuation: CharSet = _NOTHING
    spaces: CharSet = _NOTHING
    newlines: CharSet = _NOTHING
    tail: CharSet = _NOTHING  # What a run of punctuation takes with it.
    apart: CharSet = _NOTHING  # An earlier Split has set the runs of these apart.
    contractions: tuple[str, ...] = ()  # Each starts with an apostrophe.
    contractions_are_suffixes: bool = False
    digits: int = 0  # The most in a piece, or 0 for no limit.
    numbers_take_blank: bool = False
    numbers_are_apart: bool = False  # By an earlier Split.
    keeps_last_spaces: bool = False  # Those that end a text are one piece, whatever newlines they hold.
    has_ascii_words: bool = False  # ASCII punctuation takes the ASCII letters after it, before all else.

    @property
    def letters(self) -> CharSet:
        return self.upper | self.lower


class _Unknown(Exception):
    """The pattern does not have the shape."""


def shape_of(splits: Sequence[Split]) -> Shape | None:
    """The shape of the last Split, if the others only set runs of one class apart."""
    try:
        last, tree = splits[-1], parse(splits[-1].pattern)
        shape = _read(list(tree.options) if isinstance(tree, Either) else [])
        is_covered = shape.letters | shape.numbers | shape.punctuation | shape.spaces == EVERYTHING
        _require(_isolates(last) or ((last.behavior, last.invert) == ("removed", True) and is_covered))
        for split in splits[:-1]:
            _require(_isolates(split))
            shape = _with_runs_apart(shape, parse(split.pattern))
        _check(shape)
    except _Unknown:
        return None
    return shape


def _require(condition: object) -> None:
    if not condition:
        raise _Unknown


def _isolates(split: Split) -> bool:
    return split.behavior == "isolated" and not split.invert


def _parts(node: Node) -> list[Node]:
    """An option's parts. A possessive repeat counts as a plain one if nothing after it could backtrack."""
    parts: list[Node] = list(node.parts) if isinstance(node, Chain) else [node]
    for k in reversed(range(len(parts))):
        match parts[k], parts[k + 1 :]:
            case Atomic(Repeat(CharSet()) as repeat), rest if all(
                isinstance(p, Repeat) and not p.least for p in rest
            ):
                parts[k] = repeat
            case Atomic(Repeat(CharSet() as chars) as repeat), [Repeat(CharSet() as others, 1)] if (
                not chars & others
            ):
                parts[k] = repeat
    return parts


def _read(nodes: list[Node]) -> Shape:
    options, shape = [_parts(node) for node in nodes], Shape()
    while options and (spellings := _contractions(Chain(tuple(options[0])))):
        shape, options = replace(shape, contractions=shape.contractions + spellings), options[1:]
    ascii_word = None
    match options:
        case [[CharSet() as sign, Repeat(CharSet() as letters, 1, None, True)], *rest]:
            ascii_word, options = (sign, letters), rest
    shape, options = _read_words(shape, options)
    shape, options = _read_numbers(shape, options)
    match options:
        case [[Repeat(blank, 0, 1, True), Repeat(CharSet() as signs, 1, None, True), *tail], *rest] if (
            blank == _BLANK
        ):
            shape = _read_spaces(replace(shape, punctuation=signs, tail=_read_tail(tail)), rest)
        case _:
            raise _Unknown
    _require(ascii_word in (None, (shape.punctuation & _ASCII, shape.letters & _ASCII)))
    return replace(shape, has_ascii_words=ascii_word is not None)


def _contractions(node: Node) -> tuple[str, ...]:
    spellings = _spellings(node)
    return tuple(spellings) if spellings and all(len(s) > 1 and s[0] == "'" for s in spellings) else ()


def _spellings(node: Node) -> list[str] | None:
    """All that a node matches, if that is little."""
    match node:
        case CharSet() if sum(stop - start for start, stop in node.ranges()) <= _MOST_SPELLINGS:
            return list(map(chr, node.codes()))
        case Either(parts) | Chain(parts):
            found = [""] if isinstance(node, Chain) else []
            for part in map(_spellings, parts):
                if part is None:
                    return None
                found = list(map("".join, product(found, part))) if isinstance(node, Chain) else found + part
                if len(found) > _MOST_SPELLINGS:
                    return None
            return found
    return None


def _read_words(shape: Shape, options: list[list[Node]]) -> tuple[Shape, list[list[Node]]]:
    match options:
        case [[Repeat(CharSet() as prefix, 0, 1, True), Repeat(CharSet() as letters, 1, None, True)], *rest]:
            return replace(shape, prefix=prefix, upper=letters, lower=letters), rest
        case [
            [
                Repeat(CharSet() as prefix, 0, 1, True) as start,
                Repeat(CharSet() as upper, 0, None, True),
                Repeat(CharSet() as lower, 1, None, True),
                *suffix,
            ],
            second,
            *rest,
        ] if (
            second == [start, Repeat(upper, 1, None), Repeat(lower, 0, None), *suffix]
            and not shape.contractions
        ):
            shape = replace(shape, prefix=prefix, upper=upper, lower=lower)
            match suffix:
                case []:
                    return shape, rest
                case [Repeat(body, 0, 1, True)] if spellings := _contractions(body):
                    return replace(shape, contractions=spellings, contractions_are_suffixes=True), rest
    raise _Unknown


def _read_numbers(shape: Shape, options: list[list[Node]]) -> tuple[Shape, list[list[Node]]]:
    match options:
        case [[CharSet() as numbers], *rest]:
            return replace(shape, numbers=numbers, digits=1), rest
        case [[Repeat(CharSet() as numbers, 1, most, True)], *rest]:
            return replace(shape, numbers=numbers, digits=most or 0), rest
        case [
            [Repeat(blank, 0, 1, True), Repeat(CharSet() as numbers, 1, None, True)],
            [Repeat(other, 0, 1, True), *_],
            *_,
        ] if blank == other == _BLANK:
            return replace(shape, numbers=numbers, numbers_take_blank=True), options[1:]
    return shape, options


def _read_tail(parts: list[Node]) -> CharSet:
    match parts:
        case []:
            return _NOTHING
        case [Repeat(CharSet() as tail, 0, None, True)]:
            return tail
    raise _Unknown


def _read_spaces(shape: Shape, options: list[list[Node]]) -> Shape:
    match options:
        case [*first, [Repeat(CharSet() as spaces, 1, None, True) as run, ahead], last]:
            _require(ahead == Ahead(~spaces, negated=True) and last in ([spaces], [run]))
        case _:
            raise _Unknown
    if first[:1] == [[Atomic(run), Ahead(EVERYTHING, negated=True)]]:
        shape, first = replace(shape, keeps_last_spaces=True), first[1:]
    match first:
        case []:
            return replace(shape, spaces=spaces)
        case [[before, CharSet() as newlines] | [before, Repeat(CharSet() as newlines, 1, None, True)]]:
            _require(before == Repeat(spaces, 0, None))
            return replace(shape, spaces=spaces, newlines=newlines)
    raise _Unknown


def _with_runs_apart(shape: Shape, tree: Node) -> Shape:
    match tree:
        case Repeat(CharSet() as chars, 1, None, True) if not shape.apart and not chars & shape.numbers:
            return replace(shape, apart=chars)
        case Repeat(CharSet() as chars, 1, int(), True) | (CharSet() as chars) if not shape.digits:
            _require(shape.numbers in (chars, _NOTHING) and not chars & shape.apart)
            digits = tree.most or 0 if isinstance(tree, Repeat) else 1
            return replace(shape, numbers=chars, digits=digits, numbers_are_apart=True)
    raise _Unknown


def _check(shape: Shape) -> None:
    """What the splitter takes for granted of the classes."""

    def within(part: CharSet, whole: CharSet) -> bool:
        return not part & ~whole

    letters, signs = shape.letters, shape.punctuation & ~shape.letters
    classes = letters, shape.numbers, signs, shape.spaces
    _require(not any(a & b for a, b in combinations(classes, 2)))
    _require(
        within(_BLANK, shape.spaces & shape.prefix & ~shape.newlines) and within(shape.newlines, shape.spaces)
    )
    _require(
        not shape.prefix & shape.newlines and (shape.numbers_are_apart or not shape.prefix & shape.numbers)
    )
    _require(within(shape.prefix & letters, shape.upper & shape.lower))
    _require(within(~CharSet.union(classes), shape.prefix))
    # A mark can be both. It is punctuation only within a run that is that already.
    both = shape.punctuation & letters
    _require(not both or (within(signs, shape.prefix) and within(both, shape.upper & shape.lower)))
    _require(
        not shape.has_ascii_words or (shape.upper == shape.lower and not both and not shape.contractions)
    )
    extra = shape.tail & ~shape.newlines
    _require(not shape.tail or (within(shape.newlines, shape.tail) and within(extra, signs & _ASCII)))
    _require(len(list(extra.codes())) <= 1 and within(shape.newlines, _ASCII))
    spellings = shape.contractions
    _require(not spellings or ("'" in signs and "'" not in extra))
    _require(all(char in letters and char not in both for spelling in spellings for char in spelling[1:]))
    # A contraction is looked up in the text, which does not show where the runs that are set apart end.
    _require(not shape.apart & CharSet.of("".join(spellings)))
    _require(all(len(spelling.encode()) < 64 for spelling in spellings))
    _require(not any(a != b and a.startswith(b) for a, b in product(spellings, spellings)))
