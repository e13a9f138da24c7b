"""For a model that takes whole texts: starts a piece wherever no token could reach across.

    ▁self.items()▁#▁done   ->   ▁self | . | items | () | ▁# | ▁done

(Usually a space stands for ▁: see compile/word_marks.py.) The ids stay the same, and the fragments
are short enough to be found in the piece table. A character's kind is itself if it is ASCII, and
otherwise MARK for ▁ or OTHER. The kinds of two characters usually decide. Where one is OTHER, a
hash of the characters themselves may.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gputok.runtime.language import U8, choose, device
from gputok.spec import WORD_MARK
from gputok.stages.stream import START
from gputok.structures.tensors import table

OTHER, MARK, KINDS = 128, 129, 130
NEVER, ALWAYS, UNLESS_JOINED = 0, START, 2  # Whether two kinds can be cut between.
_MARK_BYTES = int.from_bytes(WORD_MARK.encode(), "little")
_HASH_BITS = 20


class Fragmenter(NamedTuple):
    cuts: U8  # [kind before, 256]: NEVER, ALWAYS or UNLESS_JOINED, by the next kind.
    joined: U8  # A bit for the hash of each two characters that stand side by side in a token.

    @device
    def start_between(self, before: int, after: int) -> int:
        """START or 0, for two characters. Each is its UTF-8 bytes, as from `utf8.char_word`."""
        cut = self.cuts[kind_of(before) << 8 | kind_of(after)]
        if cut != UNLESS_JOINED:
            return cut
        bit = _pair_hash(before, after)
        return ~self.joined[bit >> 3] >> (bit & 7) & START

    def only_before(self, mark: str) -> "Fragmenter":
        """One that makes only those cuts before a character that need no hash."""
        cuts = self.cuts.numpy().reshape(KINDS, -1)
        is_kept = (cuts == ALWAYS) & (np.arange(cuts.shape[1]) == kinds_of(mark))
        return self._replace(cuts=table(np.where(is_kept, ALWAYS, NEVER), np.uint8))


@device
def kind_of(word: int) -> int:
    return choose(word == _MARK_BYTES, MARK, min(word & 0xFF, OTHER))


@device
def _pair_hash(before: int, after: int) -> int:
    """Also takes arrays. No product reaches 2 ** 62."""
    return ((before * 0x2545F491 + after * 0x1B873593) & 0xFFFFFFFF) >> 32 - _HASH_BITS


def kinds_of(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), np.int32)
    return np.where(codes == ord(WORD_MARK), MARK, np.minimum(codes, OTHER))


def build_fragmenter(tokens: Iterable[str], known: np.ndarray) -> Fragmenter:
    """Of two kinds that are cut between, one must be `known`: unknown characters might fuse."""
    tokens = list(tokens)
    text = "".join(tokens)
    kinds, words = kinds_of(text), _char_words(text)
    inside = np.ones(len(kinds) + 1, bool)
    inside[np.cumsum([0, *map(len, tokens)])] = False
    seconds = np.flatnonzero(inside)

    cuts = np.full((KINDS, KINDS), ALWAYS)
    lefts, rights = kinds[seconds - 1], kinds[seconds]
    has_other = (lefts == OTHER) | (rights == OTHER)
    cuts[lefts, rights] = np.where(has_other, UNLESS_JOINED, NEVER)
    cuts[~(known[:, None] | known)] = NEVER
    joined, seconds = np.zeros(1 << _HASH_BITS, bool), seconds[has_other]
    joined[_pair_hash(words[seconds - 1], words[seconds])] = True
    return Fragmenter(
        table(np.pad(cuts, ((0, 0), (0, 256 - KINDS))), np.uint8),
        table(np.packbits(joined, bitorder="little"), np.uint8),
    )


def _char_words(text: str) -> np.ndarray:
    """Each character's UTF-8 bytes, as a little-endian number."""
    data = np.frombuffer(text.encode() + bytes(4), np.uint8).astype(np.int64)
    starts = np.flatnonzero(data & 0xC0 != 0x80)[:-3]
    words = sum(data[starts[:-1] + k] << 8 * k for k in range(4))
    return words & (1 << 8 * np.diff(starts)) - 1
