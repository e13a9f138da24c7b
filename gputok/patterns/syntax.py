"""The syntax tree of a pattern."""

from dataclasses import dataclass
from typing import TypeAlias

from gputok.unicode.charset import CharSet


@dataclass(frozen=True)
class Chain:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Either:
    options: tuple["Node", ...]  # In order of preference.


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None
    greedy: bool = True


@dataclass(frozen=True)
class Atomic:
    body: "Node"


@dataclass(frozen=True)
class Ahead:
    body: "Node"
    negated: bool = False


@dataclass(frozen=True)
class Behind:
    """Tests the one character before. At the start of the text there is none."""

    chars: CharSet
    negated: bool = False


Node: TypeAlias = CharSet | Chain | Either | Repeat | Atomic | Ahead | Behind


def can_be_empty(node: Node) -> bool:
    match node:
        case CharSet():
            return False
        case Chain(parts):
            return all(map(can_be_empty, parts))
        case Either(options):
            return any(map(can_be_empty, options))
        case Repeat(body, least):
            return least == 0 or can_be_empty(body)
        case Atomic(body):
            return can_be_empty(body)
    return True
