"""sentencepiece's removal of extra spaces: from both ends, and all but one of each run.

    "␣a␣␣b␣"  ->  "▁a▁b"        where the first space is the dummy that the charsmap added

Spaces that the charsmap put inside one replacement are INSERTED, and share the fate of its first.
"""

from typing import NamedTuple

from gputok.runtime.language import BLOCK, I64, U8, block_between, block_has, device, lowest_bit
from gputok.spec import CollapseSpaces
from gputok.stages import utf8
from gputok.stages.charsmap import DUMMY
from gputok.stages.rewrite import ASCII_KEPT, INSERTED, Job, build_glides, build_shortcuts
from gputok.stages.stream import SKIP, Stream

_SPACE = 0x20


class Collapser(NamedTuple):
    shortcuts: I64
    glides: U8
    space: int  # What a space becomes, as a word. The same character in the text is trimmed too.
    size: int
    space_before: int

    @device
    def is_blank(self, source: Stream, at: int) -> bool:
        word = utf8.char_word(source.text, at)[0]
        return (word == _SPACE or word == self.space) and not source.marks[at] & SKIP

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        return not self.is_blank(source, utf8.char_start(source.text, at - 1))

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        source, end = job.source, at
        while self.is_blank(source, end):
            end += utf8.char_size(source.text[end])
        if end == at:
            out = job.put_char(out, at, job.inherited(at), at)
            return self.hurry(job, at + utf8.char_size(source.text[at]), stop, out)
        if source.marks[end] & SKIP:
            if source.marks[end - 1] & DUMMY:
                out = job.put(out, self.space, self.size, 0, end - 1)
            return end, out
        dropping, after_space = False, source.opens_piece(at) and not self.space_before
        while at < end:
            is_space = source.text[at] == _SPACE
            dropping = is_space and (dropping if source.marks[at] & INSERTED else after_space)
            if not dropping:
                out = job.put(out, self.space, self.size, job.inherited(at), at)
            at, after_space = at + utf8.char_size(source.text[at]), is_space
        return at, out

    @device
    def hurry(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        """Takes lone spaces in its stride, as far as the next mark, double space or possible ▁."""
        source, end = job.source, at
        while end < stop and not source.aligned:
            block = end & -BLOCK
            spaces = block_between(source.text, block, _SPACE, _SPACE)
            word_marks = (
                block_between(source.text, block, 0xE2, 0xE2)
                & block_between(source.text, block, 0x96, 0x96) >> 1
            )
            busy = block_has(source.marks, block, 0xFF) | spaces & spaces << 1 | word_marks
            if source.text[block + BLOCK - 1] == _SPACE or source.text[block + BLOCK - 1] == 0xE2:
                busy |= -1 << BLOCK - 1  # What follows is in the next block.
            end = block + lowest_bit(busy & -1 << end - block)
            if end < block + BLOCK:
                break
        end = min(end, stop)
        if end > at and source.text[end - 1] == _SPACE:
            end -= 1
        return job.hurry(self.shortcuts, at, end, out)


def build_collapser(step: CollapseSpaces) -> Collapser:
    space = step.space.encode()
    return Collapser(
        shortcuts=build_shortcuts(ASCII_KEPT | {_SPACE: step.space}, range(0xC2, 0xF5)),
        glides=build_glides(ASCII_KEPT | {_SPACE: ""}),
        space=int.from_bytes(space, "little"),
        size=len(space),
        space_before=step.dummy_space == "before",
    )
