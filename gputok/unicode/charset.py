"""Sets of code points."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

CODE_POINTS = 0x110000


@dataclass(frozen=True)
class CharSet:
    """The sorted code points at which membership flips: [a-cx] is (97, 100, 120, 121)."""

    edges: tuple[int, ...] = ()

    @staticmethod
    def of(chars: Iterable[str]) -> "CharSet":
        return CharSet.from_ranges((ord(char), ord(char) + 1) for char in chars)

    @staticmethod
    def from_ranges(ranges: Iterable[tuple[int, int]]) -> "CharSet":
        """The union of half-open ranges."""
        edges: list[int] = []
        for start, stop in sorted(ranges):
            if edges and start <= edges[-1]:
                edges[-1] = max(edges[-1], stop)
            elif start < stop:
                edges += start, stop
        return CharSet(tuple(edges))

    @staticmethod
    def union(sets: Iterable["CharSet"]) -> "CharSet":
        return CharSet.from_ranges(span for chars in sets for span in chars.ranges())

    def ranges(self) -> Iterator[tuple[int, int]]:
        return zip(self.edges[::2], self.edges[1::2])

    def codes(self) -> Iterator[int]:
        return (code for start, stop in self.ranges() for code in range(start, stop))

    def __contains__(self, char: str) -> bool:
        return bisect_right(self.edges, ord(char)) % 2 == 1

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __or__(self, other: "CharSet") -> "CharSet":
        return CharSet.union((self, other))

    def __invert__(self) -> "CharSet":
        return CharSet(tuple(sorted({*self.edges} ^ {0, CODE_POINTS})))

    def __and__(self, other: "CharSet") -> "CharSet":
        return ~(~self | ~other)


EVERYTHING = ~CharSet()
