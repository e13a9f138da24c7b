"""A trie of byte strings, whose edges are found by hashing."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, U8, choose, device
from gputok.structures.key_index import MISSING, KeyIndex, build_key_index
from gputok.structures.tensors import ends_of, table


class Trie(NamedTuple):
    """Roots are nodes 0, 1, ... Edge k has the key `node << 8 | byte`, and leads to `roots + k`."""

    edges: KeyIndex
    values: I32  # By edge, plus one: the value of the key that ends there, or MISSING.
    roots: int

    @device
    def step(self, node: int, byte: int) -> tuple[int, int]:
        """The child, and the value of the key that ends there. Either may be MISSING."""
        edge = self.edges.find(node << 8 | byte)
        return choose(edge == MISSING, MISSING, self.roots + edge), self.values[edge + 1]

    @device
    def longest_key(self, root: int, text: U8, start: int, stop: int) -> tuple[int, int]:
        """The value and the end of the longest key at `start`, or MISSING and `start`."""
        found, end, node, at = MISSING, start, root, start
        while at < stop and node != MISSING:
            node, value = self.step(node, text[at])
            at += 1
            if value != MISSING:
                found, end = value, at
        return found, end

    @device
    def exact(self, text: U8, start: int, stop: int) -> int:
        value, end = self.longest_key(0, text, start, stop)
        return value if end == stop else MISSING


def build_trie(*roots: Mapping[bytes, int]) -> Trie:
    """Builds a level at a time, for all keys at once. Empty keys are left out."""
    keys = [key for root in roots for key in root]
    data = np.frombuffer(b"".join(keys), np.uint8)
    offsets = ends_of([len(key) for key in keys])
    values = np.array([value for root in roots for value in root.values()], np.int64)
    nodes = np.repeat(np.arange(len(roots)), [len(root) for root in roots])
    at, ends, count = offsets[:-1], offsets[1:], len(roots)
    edges, targets = [values[:0]], [np.array([MISSING])]
    while (alive := at < ends).any():
        at, ends, nodes, values = at[alive], ends[alive], nodes[alive], values[alive]
        level, child = np.unique(nodes << 8 | data[at], return_inverse=True)
        target = np.full(len(level), MISSING)
        at, nodes, count = at + 1, child + count, count + len(level)
        target[child[at == ends]] = values[at == ends]
        edges.append(level)
        targets.append(target)
    return Trie(build_key_index(np.concatenate(edges)), table(np.concatenate(targets)), len(roots))
