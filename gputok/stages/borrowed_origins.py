"""Gives a blank that a word has kept the origin of the word's first character.

That is the origin of the prefix that the blank stands in for: see `compile.word_marks.keeping_spaces`.
"""

from typing import NamedTuple

from gputok.runtime.language import device
from gputok.stages.stream import SKIP, Stream

BLANKS = r"\t-\r "  # Those that a word may keep, as in a pattern's class. No other is left in any piece.


class BorrowOrigins(NamedTuple):
    unused: int = 0  # A kernel's argument needs a field.

    @device
    def apply(self, stream: Stream, at: int) -> None:
        """For any byte, in any order."""
        byte = stream.text[at]
        if (byte == 0x20 or 0x09 <= byte <= 0x0D) and not stream.marks[at] & SKIP:
            stream.origin[at] = stream.origin[at + 1]
