"""sentencepiece's removal of extra spaces: from both ends, and all but one of each run.

    "␣a␣␣b␣"  ->  "▁a▁b"        where the first space is the dummy that the charsmap added

Spaces that the charsmap put inside one replacement are INSERTED, and go or stay with its first.
"""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import device
from gputok.spec import CollapseSpaces
from gputok.stages import utf8
from gputok.stages.charsmap import DUMMY
from gputok.stages.quick_check import (
    ALL_OPENINGS,
    ALWAYS_CHANGES,
    NO_OPENINGS,
    TOP,
    QuickCheck,
    build_quick_check,
)
from gputok.stages.rewrite import INSERTED, Job, put_char
from gputok.stages.stream import SKIP, Stream
from gputok.unicode.charset import CODE_POINTS

_SPACE = 0x20


class Collapser(NamedTuple):
    space: int  # What a space becomes, as a word.
    size: int
    alias: int  # A character that becomes the same. It is trimmed like a space, but not collapsed.
    space_before: int

    @device
    def is_blank(self, source: Stream, at: int) -> bool:
        word = utf8.char_word(source.text, at)[0]
        return (word == _SPACE or word == self.alias) and not source.marks[at] & SKIP

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        return not self.is_blank(source, utf8.char_start(source.text, at - 1))

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        source, end = job.source, at
        while self.is_blank(source, end):
            end += utf8.char_size(source.text[end])
        if end == at:
            return at + utf8.char_size(source.text[at]), put_char(job, out, at, source.inherited(at), at)
        if source.marks[end] & SKIP:
            if source.marks[end - 1] & DUMMY:
                out = job.put(out, self.space, self.size, 0, end - 1)
            return end, out
        dropping, after_space = False, source.opens_piece(at) and not self.space_before
        while at < end:
            is_space = source.text[at] == _SPACE
            dropping = is_space and (dropping if source.marks[at] & INSERTED else after_space)
            if not dropping:
                out = job.put(out, self.space, self.size, source.inherited(at), at)
            at, after_space = at + utf8.char_size(source.text[at]), is_space
        return at, out

    def quick_check(self) -> QuickCheck:
        """A space stays unless it follows another, or is at an end."""
        tolerances, influences = np.full(CODE_POINTS, TOP), np.zeros(CODE_POINTS, np.int32)
        tolerances[_SPACE], influences[_SPACE] = 0 if self.space == _SPACE else ALWAYS_CHANGES, 1
        if self.alias != _SPACE:
            tolerances[ord(self.alias.to_bytes(4, "little").decode()[0])] = ALWAYS_CHANGES
        openings = NO_OPENINGS if self.space_before else ALL_OPENINGS
        return build_quick_check(tolerances, influences, openings=openings, closings=True)


def build_collapser(step: CollapseSpaces) -> Collapser:
    space = step.space.encode()
    return Collapser(
        space=int.from_bytes(space, "little"),
        size=len(space),
        alias=int.from_bytes((step.alias or step.space).encode(), "little"),
        space_before=step.dummy_space == "before",
    )
