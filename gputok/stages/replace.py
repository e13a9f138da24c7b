"""Replaces the matches that a "find" matcher has marked."""

from typing import NamedTuple

from gputok.runtime.language import U8, device
from gputok.stages import utf8
from gputok.stages.match import IN_MATCH, MATCH_BEGINS
from gputok.stages.quick_check import QuickCheck, build_quick_check
from gputok.stages.rewrite import Job, put_char, put_text
from gputok.stages.stream import SKIP, Stream
from gputok.structures.tensors import byte_table


class Replacer(NamedTuple):
    content: U8
    size: int

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        return True

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        """The content takes the place, and the alignment, of a match's last character."""
        source = job.source
        end = at + utf8.char_size(source.text[at])
        if not source.marks[at] & IN_MATCH:
            return end, put_char(job, out, at, source.inherited(at), at)
        if source.marks[end] & (SKIP | IN_MATCH | MATCH_BEGINS) != IN_MATCH:
            out = put_text(job, out, self.content, 0, self.size, source.inherited(at), at)
        return end, out

    def quick_check(self) -> QuickCheck:
        return build_quick_check(changing_marks=IN_MATCH)


def build_replacer(content: str) -> Replacer:
    return Replacer(byte_table(content.encode()), len(content.encode()))
