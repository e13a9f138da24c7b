"""A trie of byte strings, whose edges are kept in a hash map."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gputok.runtime.language import U8, device
from gputok.structures.hashmap import MISSING, HashMap, build_hash_map
from gputok.structures.tensors import ends_of


class Trie(NamedTuple):
    """Roots are nodes 0, 1, ... An edge is `node << 8 | byte` to `child << 32 | value + 1`."""

    edges: HashMap

    @device
    def step(self, node: int, byte: int) -> tuple[int, int]:
        """The child, and the value of the key that ends there. Either may be MISSING."""
        edge = self.edges.get(node << 8 | byte)
        return edge >> 32, MISSING if edge == MISSING else (edge & 0xFFFFFFFF) - 1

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
    edges, targets = [values[:0]], [values[:0]]
    while (alive := at < ends).any():
        at, ends, nodes, values = at[alive], ends[alive], nodes[alive], values[alive]
        level, child = np.unique(nodes << 8 | data[at], return_inverse=True)
        target = np.arange(count, count + len(level)) << 32
        at, nodes, count = at + 1, child + count, count + len(level)
        target[child[at == ends]] |= values[at == ends] + 1
        edges.append(level)
        targets.append(target)
    return Trie(build_hash_map(np.concatenate(edges), np.concatenate(targets)))
