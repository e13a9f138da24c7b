"""For a model that takes whole texts: starts a piece wherever no token could reach across.

    ▁self.items()▁#▁done   ->   ▁self | . | items | () | ▁# | ▁done

The ids stay the same, and the fragments are short enough to be found in the piece table. A
character's kind is itself if it is ASCII, and otherwise MARK for ▁ or OTHER.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import U8, choose, load_word
from gputok.runtime.schedule import Program
from gputok.spec import WORD_MARK
from gputok.stages.stream import SKIP, START, Stream
from gputok.structures.tensors import table

OTHER, MARK, KINDS = 128, 129, 130
_MARK_BYTES = int.from_bytes(WORD_MARK.encode(), "little")


def kinds_of(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), np.int32)
    return np.where(codes == ord(WORD_MARK), MARK, np.minimum(codes, OTHER))


def free_pairs(tokens: Iterable[str], known: np.ndarray) -> np.ndarray:
    """[kind, kind]: pairs that are in no token. One of the two must be `known`, or they might fuse."""
    tokens = list(tokens)
    kinds, free = kinds_of("".join(tokens)), known[:, None] | known
    inside = np.ones(len(kinds) + 1, bool)
    inside[np.cumsum([0, *map(len, tokens)])] = False
    seconds = np.flatnonzero(inside)
    free[kinds[seconds - 1], kinds[seconds]] = False
    return free


class Fragmenter(NamedTuple):
    starts: U8  # [kind before, 256]: START, by the next kind, where a piece may start.

    def add_to(self, program: Program, stream: Stream) -> None:
        program.add(cut_fragments, stream.tiles, self, stream)


@Kernel
def cut_fragments(item: int, fragmenter: Fragmenter, stream: Stream) -> None:
    start, stop = stream.bounds(item)
    before = OTHER
    for at in range(max(start - 3, 0), stop):  # A tile reads the character before it first.
        word = load_word(stream.text, at)
        is_within = word & 0xC0 == 0x80
        kind = choose(word & 0xFFFFFF == _MARK_BYTES, MARK, min(word & 0xFF, OTHER))
        if at >= start:
            mark = stream.marks[at]
            stream.marks[at] = mark | choose(
                is_within | (mark & SKIP != 0), 0, fragmenter.starts[before << 8 | kind]
            )
        before = choose(is_within, before, kind)


def build_fragmenter(free: np.ndarray) -> Fragmenter:
    return Fragmenter(table(np.pad(free * START, ((0, 0), (0, 256 - KINDS))), np.uint8))
