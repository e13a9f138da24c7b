"""A pattern as a graph whose choices are ordered, and what can still match from a position."""

from collections import Counter
from itertools import groupby
from typing import Literal, NamedTuple

from gputok.limits import MAX_PATTERN_NODES
from gputok.patterns import syntax
from gputok.unicode.charset import CharSet

ACCEPT = 0
_LONG_RUN = 4  # Longer than any in the common patterns, whose longest are like `'ll`.


class TooLarge(Exception):
    """A limit was reached. The message says which."""


class Node(NamedTuple):
    kind: Literal["accept", "char", "choice", "ahead", "behind"]
    following: tuple[int, ...] = ()  # A choice has several, the preferred one first.
    chars: int = -1  # An index into `Nfa.sets`.
    # A look-ahead's body; or, for a choice in an atomic group, the same options in a copy that
    # accepts where the group ends. The group commits to the first that could get that far.
    probes: tuple[int, ...] = ()
    negated: bool = False


class Nfa:
    def __init__(self, tree: syntax.Node) -> None:
        self.nodes = [Node("accept")]
        self.sets: dict[CharSet, int] = {}
        self.root = self._build(tree, ACCEPT)

    def _add(self, node: Node) -> int:
        if len(self.nodes) >= MAX_PATTERN_NODES:
            raise TooLarge(f"more than {MAX_PATTERN_NODES:,} nodes")
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _build(self, tree: syntax.Node, after: int) -> int:
        """Adds nodes that match `tree` and go on to `after`, and returns the first."""
        match tree:
            case CharSet():
                return self._add(Node("char", (after,), self.sets.setdefault(tree, len(self.sets))))
            case syntax.Chain(parts):
                for part in reversed(parts):
                    after = self._build(part, after)
                return after
            case syntax.Either(options):
                return self._add(Node("choice", tuple(self._build(o, after) for o in options)))
            case syntax.Ahead(body, negated):
                probe = self._build(body, ACCEPT)
                return self._add(Node("ahead", (after,), probes=(probe,), negated=negated))
            case syntax.Behind(chars, negated):
                index = self.sets.setdefault(chars, len(self.sets))
                return self._add(Node("behind", (after,), index, negated=negated))
            case syntax.Atomic(body):
                return self._atomic(body, after)
        return self._repeat(tree, after)

    def _repeat(self, tree: syntax.Repeat, after: int) -> int:
        order = 1 if tree.greedy else -1
        first, required = after, tree.least
        if tree.most is None:
            loop = self._add(Node("choice"))
            body = self._build(tree.body, loop)
            self.nodes[loop] = Node("choice", (body, after)[::order])
            first, required = (body, required - 1) if required else (loop, 0)
        else:
            for _ in range(tree.most - tree.least):
                first = self._add(Node("choice", (self._build(tree.body, first), after)[::order]))
        for _ in range(required):
            first = self._build(tree.body, first)
        return first

    def _atomic(self, body: syntax.Node, after: int) -> int:
        start = len(self.nodes)
        first = self._build(body, ACCEPT)
        shift = len(self.nodes) - start

        def copy_of(index: int) -> int:
            return after if index == ACCEPT else index + shift

        for node in self.nodes[start:]:
            probes = node.probes or (node.following if node.kind == "choice" else ())
            self._add(node._replace(following=tuple(map(copy_of, node.following)), probes=probes))
        return copy_of(first)

    def long_runs(self) -> list[list[int]]:
        """The char nodes of each long run, such as `\\s{512}`, without its first.

        The only way to such a node is from the next one in `nodes`, since runs are built from
        their ends. So a match that gets there has no choice to make.
        """
        ways_in = Counter(index for node in self.nodes for index in (*node.following, *node.probes))
        ways_in[self.root] += 1

        def is_forced(index: int) -> bool:
            node, before = self.nodes[index : index + 2]
            return node.kind == before.kind == "char" and before.following == (index,) and ways_in[index] == 1

        runs = (list(run) for forced, run in groupby(range(len(self.nodes) - 1), is_forced) if forced)
        return [run for run in runs if len(run) >= _LONG_RUN]


class Position:
    """A place in a text, known only by what decides a match there.

    `alive` has a bit for each char node that accepts the next character and can then go on to a
    match. `behind` has a bit for each set that holds the previous character.
    """

    def __init__(self, nfa: Nfa, alive: int, behind: int) -> None:
        self.nodes, self.alive, self.behind = nfa.nodes, alive, behind
        self._outcomes: dict[int, int | None] = {ACCEPT: ACCEPT}

    def outcome(self, index: int) -> int | None:
        """What a backtracking matcher at a node ends up doing: a char node, ACCEPT or failing."""
        if index not in self._outcomes:
            self._outcomes[index] = self._explore(index, self.nodes[index])
        return self._outcomes[index]

    def _explore(self, index: int, node: Node) -> int | None:
        if node.kind == "char":
            return index if self.alive >> index & 1 else None
        if node.kind == "choice":
            for probe, option in zip(node.probes or node.following, node.following):
                if self.outcome(probe) is not None:
                    return self.outcome(option)
            return None
        if node.kind == "ahead":
            holds = self.outcome(node.probes[0]) is not None
        else:
            holds = bool(self.behind >> node.chars & 1)
        return self.outcome(node.following[0]) if holds != node.negated else None
