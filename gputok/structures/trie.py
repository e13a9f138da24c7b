"""A trie of byte strings, as a double array: a step is one load.

    unit:  | value, or MISSING | child + 1, or 0 | byte |        25, 31 and 8 bits

A node is a place in `units`, and its edge for a byte lies that many units further on. No two nodes
share a place, so a unit that holds the byte sought is that node's own.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gputok.errors import UnsupportedError
from gputok.runtime.language import I64, U8, choose, device
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import ends_of, table

_BYTES = 256
_CHILD, _VALUE = 8, 39
_CHILD_MASK = (1 << _VALUE - _CHILD) - 1
_NO_EDGE = MISSING << _VALUE
_ROUNDS_BEFORE_GROWING = 24


class Trie(NamedTuple):
    units: I64

    @device
    def root(self, number: int) -> int:
        return _BYTES * number

    @device
    def step(self, node: int, byte: int) -> tuple[int, int]:
        """The node to go on from, and the value of the key that ends here. Either may be MISSING."""
        unit = self.units[node + byte]
        unit = choose(unit & 0xFF == byte, unit, _NO_EDGE)
        return (unit >> _CHILD & _CHILD_MASK) - 1, unit >> _VALUE

    @device
    def longest_key(self, root: int, text: U8, start: int, stop: int) -> tuple[int, int]:
        """The value and the end of the longest key at `start`, or MISSING and `start`."""
        found, end, node, at = MISSING, start, self.root(root), start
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
    """Empty keys are left out."""
    edges, values = _edges(roots)
    parents, labels = edges >> 8, edges & 0xFF
    places = _place(parents, labels, len(roots))
    if places.max() >= _CHILD_MASK:
        raise UnsupportedError("The vocabulary is too large for its tables.")
    units = np.full(places.max() + _BYTES, _NO_EDGE)
    units[places[parents] + labels] = values << _VALUE | places[len(roots) :] + 1 << _CHILD | labels
    return Trie(table(units, np.int64))


def _edges(roots: tuple[Mapping[bytes, int], ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each edge, in order, as `parent << 8 | byte`, and its value. Edge k leads to node `len(roots) + k`."""
    keys = [key for root in roots for key in root]
    data = np.frombuffer(b"".join(keys), np.uint8)
    offsets = ends_of([len(key) for key in keys])
    values = np.array([value for root in roots for value in root.values()], np.int64)
    nodes = np.repeat(np.arange(len(roots)), [len(root) for root in roots])
    at, ends, count = offsets[:-1], offsets[1:], len(roots)
    edges, targets = [values[:0]], [values[:0]]
    while (alive := at < ends).any():  # A level at a time, for all keys at once.
        at, ends, nodes, values = at[alive], ends[alive], nodes[alive], values[alive]
        level, child = np.unique(nodes << 8 | data[at], return_inverse=True)
        target = np.full(len(level), MISSING)
        at, nodes, count = at + 1, child + count, count + len(level)
        target[child[at == ends]] = values[at == ends]
        edges.append(level)
        targets.append(target)
    return np.concatenate(edges), np.concatenate(targets)


def _place(parents: np.ndarray, labels: np.ndarray, roots: int) -> np.ndarray:
    """Each node's place, or MISSING for a leaf. Nodes try at random, many at once, the widest first."""
    widths = np.bincount(parents, minlength=roots + len(parents))
    places, low = np.full(len(widths), MISSING), _BYTES * roots
    places[:roots], widths[:roots] = np.arange(0, low, _BYTES), 0
    owners = np.full((2, low + len(parents) * 5 // 4 + 2 * _BYTES), MISSING)  # Of units, and of places.
    classes, pick = np.frexp(widths)[1][parents], np.random.default_rng(0).integers
    for size in np.unique(classes[classes > 0])[::-1]:
        waiting, start, rounds = np.flatnonzero(classes == size), low, 0
        while len(waiting):
            nodes, rounds = parents[waiting], rounds + 1
            if rounds % _ROUNDS_BEFORE_GROWING == 0:  # The rest get new room, at the end.
                start, room = owners.shape[1] - _BYTES, 4 * len(waiting) + _BYTES
                owners = np.pad(owners, ((0, 0), (0, room)), constant_values=MISSING)
            places[nodes] = pick(start, owners.shape[1] - _BYTES, len(nodes))
            waiting = waiting[~_claim(owners, nodes, places[nodes], labels[waiting])]
    return places


def _claim(owners: np.ndarray, nodes: np.ndarray, places: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each edge, whether its node got its place and all its units. A node's edges lie together."""
    firsts = np.flatnonzero(np.diff(nodes, prepend=MISSING))
    widths = np.diff(firsts, append=len(nodes))
    cells = np.stack([places + labels, places + owners.shape[1]])

    def all_held_by(holders: np.ndarray | int) -> np.ndarray:
        return np.logical_and.reduceat((owners.take(cells) == holders).all(axis=0), firsts).repeat(widths)

    trying = all_held_by(MISSING)
    owners.put(cells[:, trying], nodes[trying])
    won = all_held_by(nodes)
    owners.put(cells[:, trying & ~won], MISSING)
    owners.put(cells[:, won], nodes[won])
    return won
