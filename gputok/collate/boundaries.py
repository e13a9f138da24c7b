"""Where a reader would cut a text: after a paragraph, a line, a sentence, a word or a character."""

import functools
from typing import NamedTuple

from gputok.runtime.language import I32, device
from gputok.structures.char_table import CharTable, build_char_table, membership
from gputok.unicode.charset import CharSet
from gputok.unicode.tables import char_class

_LONG_WORD = 24  # Characters. A word up to this long is kept whole, even if that leaves a chunk emptier.
_LONG_CLUSTER = 32  # Code points in what is shown as one character.
_MOST_CLOSERS = 8  # Quotes and brackets after a sentence's stop.
_NEWLINE, _RETURN, _JOINER = 0x0A, 0x0D, 0x200D
_NOWHERE = -1
# The kinds of character. Wide stops and commas need no space after them.
_SPACE, _BREAK, _PAGE, _STOP, _CLOSER, _WIDE_STOP, _WIDE_CLOSER, _WIDE_COMMA, _EXTENDS, _FLAG = (
    1 << k for k in range(10)
)


@functools.cache
def char_kinds() -> CharTable:
    # Marks, joiners, skin tones, the tags of a flag, and Hangul's vowels and final consonants.
    extenders = [(0x200C, 0x200E), (0x1F3FB, 0x1F400), (0xE0020, 0xE0080), (0x1160, 0x1200)]
    kinds = _EXTENDS * membership(char_class("M") | CharSet.from_ranges(extenders))
    kinds |= _SPACE * membership(char_class("White_Space") | CharSet.of("\x1c\x1d\x1e\x1f"))
    kinds[0x1F1E6:0x1F200] = _FLAG
    for kind, chars in (
        (_BREAK, "\n\r\u2028"),
        (_PAGE, "\f\u2029"),
        (_STOP, ".!?…؟۔।"),
        (_CLOSER, "\"'”’»)]"),
        (_WIDE_STOP, "。！？"),
        (_WIDE_CLOSER, '"”」』）'),
        (_WIDE_COMMA, "，、；"),
    ):
        kinds[list(map(ord, chars))] |= kind
    return build_char_table(kinds)


class Passage(NamedTuple):
    """One text. A boundary is the place before a character."""

    codes: I32
    base: int  # Where it starts among the codes.
    size: int
    kinds: CharTable

    @device
    def code(self, at: int) -> int:
        return self.codes[self.base + at]

    @device
    def kind(self, at: int) -> int:
        return self.kinds.get(self.code(at))

    @device
    def best_cut(self, start: int, halfway: int, furthest: int) -> int:
        """The last boundary of the best kind from `halfway` to `furthest`. It is always after `start`."""
        line = sentence = _NOWHERE
        for at in range(furthest, max(halfway - 1, start), -1):
            kind = self.kind(at - 1)
            if kind & (_BREAK | _PAGE):
                if kind & _PAGE or self.ends_paragraph(start, at):
                    return at
                if line == _NOWHERE and not self.splits_line_end(at):
                    line = at
            if (
                sentence == _NOWHERE
                and kind & (_SPACE | _WIDE_STOP | _WIDE_CLOSER)
                and self.ends_sentence(start, at)
            ):
                sentence = at
        if line != _NOWHERE or sentence != _NOWHERE:
            return sentence if line == _NOWHERE else line
        cut = furthest
        for at in range(furthest, max(min(halfway, furthest - _LONG_WORD), start), -1):
            if (
                self.kind(at - 1) & (_SPACE | _WIDE_COMMA) or self.kind(at) & _SPACE
            ) and not self.splits_line_end(at):
                cut = at
                break
        for at in range(cut, max(cut - _LONG_CLUSTER, start), -1):
            if self.starts_character(start, at):
                return at
        return cut

    @device
    def word_start(self, start: int, earliest: int, end: int) -> int:
        """The first place in a chunk, from `earliest`, where a word begins, or else a character, or `end`."""
        for at in range(earliest, min(earliest + _LONG_WORD, end)):
            if self.kind(at - 1) & _SPACE and not self.kind(at) & _SPACE:
                return at
        while earliest < end and not self.starts_character(start, earliest):
            earliest += 1
        return earliest

    @device
    def word_end(self, start: int) -> int:
        """The end of the next word, or `start` if that is a long way off."""
        for at in range(start + 1, min(start + _LONG_WORD, self.size)):
            if self.kind(at) & _SPACE and not self.kind(at - 1) & _SPACE:
                return at
        return start

    @device
    def before_spaces(self, start: int, at: int) -> int:
        """Goes back over spaces, as far as `start`."""
        while at > start and self.kind(at - 1) & _SPACE:
            at -= 1
        return at

    @device
    def ends_paragraph(self, start: int, at: int) -> bool:
        """Whether an empty line ends here."""
        if self.code(at - 1) != _NEWLINE:
            return False
        before = at - 2
        while before >= start and self.code(before) != _NEWLINE and self.kind(before) & _SPACE:
            before -= 1
        return before >= start and self.code(before) == _NEWLINE

    @device
    def ends_sentence(self, start: int, at: int) -> bool:
        if self.kind(at - 1) & _SPACE:
            return self.code(at - 1) != _RETURN and self.follows_stop(start, at - 1, _STOP, _CLOSER)
        goes_on = (
            self.kind(at) & (_WIDE_STOP | _WIDE_CLOSER) and self.code(at) != 0x22
        )  # A plain quote may open.
        return not goes_on and self.follows_stop(start, at, _WIDE_STOP, _WIDE_CLOSER)

    @device
    def follows_stop(self, start: int, at: int, stop: int, closer: int) -> bool:
        start = max(start, at - _MOST_CLOSERS)
        while at > start and self.kind(at - 1) & closer:
            at -= 1
        return at > start and self.kind(at - 1) & stop != 0

    @device
    def splits_line_end(self, at: int) -> bool:
        return self.code(at - 1) == _RETURN and self.code(at) == _NEWLINE

    @device
    def starts_character(self, start: int, at: int) -> bool:
        """False inside what is shown as one: a letter with its marks, an emoji, a flag, or CR LF.

        A flag is two letters, so they are counted from `start`, where a character is known to begin.
        """
        if self.kind(at) & _FLAG:
            first = at
            while first > start and self.kind(first - 1) & _FLAG:
                first -= 1
            return (at - first) & 1 == 0
        return not (self.kind(at) & _EXTENDS or self.code(at - 1) == _JOINER or self.splits_line_end(at))
