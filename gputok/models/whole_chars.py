"""Lets byte-level BPE start from a whole character, where no merge could cross into it.

    e4 b8 ad e6 96 87      four merges give 中 and 文, and only the fifth joins them
    中       文            starting here saves the four

Alone, a character's bytes merge into one token by some steps. A neighbour can interfere only by merging
with the part at one of its edges, at a rank no higher than those of the steps that come before that
part is used up; or with the finished token, at a rank no higher than any step's. So each character has
two sets of bytes, those before it and those after, beside which it is left as bytes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gputok.models.merging import NO_MERGE, Merges
from gputok.models.model import Scratch
from gputok.runtime.language import I32, I64, U8, choose, device
from gputok.stages import utf8
from gputok.structures.char_table import Utf8Table, build_utf8_table
from gputok.structures.tensors import table
from gputok.unicode.charset import CODE_POINTS

_TOKEN, _BEFORE, _AFTER, _ENTRY = range(4)
_NO_BYTE = 0xFF  # Stands for the edge of a piece. No text holds it.


class WholeChars(NamedTuple):
    byte_ids: I32
    chars: Utf8Table  # Where each character's entry starts, or 0 if it has none.
    entries: I32  # A character's token, and where its two sets start.
    sets: I64  # [set, 4]: a bit for each byte.

    @device
    def to_symbols(self, text: U8, start: int, stop: int, scratch: Scratch, base: int) -> int:
        """As an alphabet's."""
        at, out = start, base
        while at < stop:
            token, end = self.byte_ids[text[at]], at + 1
            if text[at] >= 0xC0:
                entry, char_end = self.chars.at(text, at), at + utf8.char_size(text[at])
                before = choose(at > start, text[at - 1], _NO_BYTE)
                after = choose(char_end < stop, text[char_end], _NO_BYTE)
                if not self.holds(entry + _BEFORE, before) | self.holds(entry + _AFTER, after):
                    token, end = self.entries[entry + _TOKEN], char_end
            at, out = end, scratch.push(out, token, end)
        return out - base

    @device
    def holds(self, cell: int, byte: int) -> int:
        return (self.sets[self.entries[cell] + (byte >> 6)] >> (byte & 63)) & 1


def build_whole_chars(tokens: Mapping[bytes, int], merges: Merges) -> WholeChars | None:
    """For a vocabulary with a token for every byte. None if two texts share an id."""
    ids = np.fromiter(tokens.values(), np.int64, len(tokens))
    if len(np.unique(ids)) < len(ids):
        return None
    left, right, rank, merged = merges.listed()
    sizes, firsts, lasts = np.zeros(
        (3, max(ids.max(), left.max(initial=0), right.max(initial=0)) + 1), np.int64
    )
    sizes[ids], firsts[ids], lasts[ids] = np.array([(len(t), t[0], t[-1]) for t in tokens]).T
    inner = (sizes[left] + sizes[right] <= 4) & (firsts[left] >= 0x80) & (firsts[right] & 0xC0 == 0x80)
    pairs = {
        (a, b): (r, m) for a, b, r, m in zip(*(each[inner].tolist() for each in (left, right, rank, merged)))
    }
    byte_ids = [tokens.get(bytes([byte]), 0) for byte in range(0x100)]

    codes: list[int] = []
    wholes, edges = [], []
    for data in (token for token in tokens if token[0] >= 0xC2 and len(token) == utf8.char_size(token[0])):
        char, (parts, steps) = (
            data.decode(errors="ignore"),
            _merge_alone([byte_ids[byte] for byte in data], pairs),
        )
        if len(char) == 1 and len(parts) == 1:
            edges += [(len(codes), *step) for step in steps]
            codes.append(ord(char))
            wholes.append(parts[0])
    owners, first_parts, last_parts, limits = np.array(edges, np.int64).reshape(-1, 4).T
    before = _interfering(owners, first_parts, limits, right, lasts[left], rank)
    after = _interfering(owners, last_parts, limits, left, firsts[right], rank)

    distinct = {b"\xff" * 32: 0}  # The set of all bytes, for the characters that have no entry.
    starts = [distinct.setdefault(row.tobytes(), 4 * len(distinct)) for row in (*before, *after)]
    entries = np.column_stack([wholes, starts[: len(codes)], starts[len(codes) :]])
    places = np.zeros(CODE_POINTS, np.int32)
    places[codes] = _ENTRY * np.arange(1, len(codes) + 1)
    return WholeChars(
        byte_ids=table(byte_ids),
        chars=build_utf8_table(places),
        entries=table(np.append([0] * _ENTRY, entries)),
        sets=table(np.frombuffer(b"".join(distinct), np.int64), np.int64),
    )


def _merge_alone(
    parts: list[int], pairs: Mapping[tuple[int, int], tuple[int, int]]
) -> tuple[list[int], list[tuple[int, int, int]]]:
    """The result; and for each step, and the end: the parts at the edges, and the highest rank so far."""
    steps, highest = [], 0
    while found := [(*pairs[pair], k) for k, pair in enumerate(zip(parts, parts[1:])) if pair in pairs]:  # noqa: RUF007
        rank, merged, at = min(found, key=lambda merge: merge[0])
        highest = max(highest, rank)
        steps.append((parts[0], parts[-1], highest))
        parts[at : at + 2] = [merged]
    return parts, [*steps, (parts[0], parts[-1], highest)]


def _interfering(
    owners: np.ndarray,
    parts: np.ndarray,
    limits: np.ndarray,
    sides: np.ndarray,
    touching: np.ndarray,
    ranks: np.ndarray,
) -> np.ndarray:
    """[character, 32]: a bit for each byte by which a neighbour can merge with one of its parts in time.

    The first three arrays are by step. The others are by merge: the token on the character's side, the
    byte with which the other token touches it, and the rank.
    """
    distinct, rows = np.unique(parts, return_inverse=True)
    is_used = np.isin(sides, distinct)
    least = np.full((len(distinct), 0x100), NO_MERGE, np.int32)
    np.minimum.at(least, (distinct.searchsorted(sides[is_used]), touching[is_used]), ranks[is_used])
    least[:, _NO_BYTE] = NO_MERGE
    in_time = np.packbits(least[rows] <= limits[:, None].astype(np.int32), axis=1, bitorder="little")
    return (
        np.bitwise_or.reduceat(in_time, np.flatnonzero(np.diff(owners, prepend=-1)))
        if len(owners)
        else in_time
    )
