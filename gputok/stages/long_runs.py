"""Stages that prepare a very long run of combining marks, or of spaces, for many threads.

`NormalForm` and `Collapser` cannot restart within such a run, so one thread would get all of it. The
stages here leave the run short, or full of restarts, and do not change what those rules make of it.
"""

from typing import NamedTuple

from gputok.runtime.language import device
from gputok.stages import utf8
from gputok.stages.charsmap import DUMMY
from gputok.stages.normal_form import NormalForm
from gputok.stages.quick_check import ALWAYS_CHANGES, QuickCheck, build_quick_check
from gputok.stages.rewrite import INSERTED, Job, put_char
from gputok.stages.stream import SKIP, Stream

_SPACE = 0x20
# No character is composed of more than a starter and three marks. So one of the first four marks of a
# class is left over, and it blocks all the later ones.
MOST_ABSORBED = 3


class SortMarks(NamedTuple):
    """Asks the back end for a stable sort of each run of marks, by the class that `form` reads.

    Before composing, the marks that are sure to be left over go to the end of their run and are noted
    as BLOCKED, which makes each a restart. A second sort, afterwards, brings them back.
    """

    form: NormalForm  # For text that is decomposed.
    before_composing: int = 0


class SqueezeSpaces(NamedTuple):
    """A rule that drops each space that follows another, since `Collapser` has no use for it."""

    unused: int = 0  # A kernel's argument needs a field.

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        return True

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        """What one character became goes or stays as a whole, so only a space that stands alone goes."""
        text, marks = job.source.text, job.source.marks
        is_repeat = text[at] == _SPACE and text[at - 1] == _SPACE and not marks[at - 1] & SKIP
        if is_repeat and not (marks[at] & (INSERTED | DUMMY) or marks[at + 1] & INSERTED):
            return at + 1, out
        return at + utf8.char_size(text[at]), put_char(job, out, at, marks[at], at)

    def quick_check(self) -> QuickCheck:
        return build_quick_check(ALWAYS_CHANGES)
