"""sentencepiece's removal of extra spaces: from both ends, and all but one of each run.

    "␣a␣␣b␣"  ->  "▁a▁b"        where the first space is the dummy that the charsmap added

Spaces that the charsmap put inside one replacement are INSERTED, and share the fate of its first.
"""

from typing import NamedTuple

from gputok.runtime.language import I64, U8, bytes_equal, device, load_word, lowest_bit, shift_right
from gputok.spec import CollapseSpaces
from gputok.stages import utf8
from gputok.stages.charsmap import DUMMY
from gputok.stages.rewrite import (
    ASCII_KEPT,
    INSERTED,
    Job,
    build_ascii_map,
    build_shortcuts,
    put_char,
)
from gputok.stages.stream import SKIP, Stream

_SPACE = 0x20


class Collapser(NamedTuple):
    shortcuts: I64
    ascii_map: U8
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
            out = put_char(job, out, at, job.source.inherited(at), at)
            return self.take_shortcuts(job, at + utf8.char_size(source.text[at]), stop, out)
        if source.marks[end] & SKIP:
            if source.marks[end - 1] & DUMMY:
                out = job.put(out, self.space, self.size, 0, end - 1)
            return end, out
        dropping, after_space = False, source.opens_piece(at) and not self.space_before
        while at < end:
            is_space = source.text[at] == _SPACE
            dropping = is_space and (dropping if source.marks[at] & INSERTED else after_space)
            if not dropping:
                out = job.put(out, self.space, self.size, job.source.inherited(at), at)
            at, after_space = at + utf8.char_size(source.text[at]), is_space
        return at, out

    @device
    def take_shortcuts(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        """Takes lone spaces too, as far as the next mark, double space or possible ▁."""
        source, end = job.source, at
        while end < stop and not source.aligned:
            word = load_word(source.text, end)
            spaces, leads = bytes_equal(word, _SPACE), bytes_equal(word, 0xE2)
            busy = spaces & spaces << 8 | leads & shift_right(bytes_equal(word, 0x96), 8)
            size = min(lowest_bit(busy | load_word(source.marks, end)) >> 3, 7)
            end += size
            if size < 7 or busy >> 56:  # The eighth byte is only looked at for the seventh's sake.
                break
        end = min(end, stop)
        if end > at and source.text[end - 1] == _SPACE:
            end -= 1
        return job.take_shortcuts(self.shortcuts, at, end, out)


def build_collapser(step: CollapseSpaces) -> Collapser:
    space = step.space.encode()
    return Collapser(
        shortcuts=build_shortcuts(ASCII_KEPT | {_SPACE: step.space}, range(0xC2, 0xF5)),
        ascii_map=build_ascii_map(ASCII_KEPT | {_SPACE: ""}),
        space=int.from_bytes(space, "little"),
        size=len(space),
        alias=int.from_bytes((step.alias or step.space).encode(), "little"),
        space_before=step.dummy_space == "before",
    )
