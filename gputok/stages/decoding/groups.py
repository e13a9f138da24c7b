"""Aligns two tokenizations of one text: the smallest groups of tokens that cover the same characters.

    source   un|believ|able| !|␤|Yes          groups   0 0 1 2 3 3
    target   unbe|liev|able  !   yes                   0 0 1 2   3

A group ends wherever both sides have a boundary between two characters. The target's tokens can leave
gaps, since a normaliser or a pre-tokenizer may drop characters. Marks at the start of a gap belong to the
token before, which they were composed with or stripped from. A source token that lies wholly in the rest
of a gap joins the next group, or at the end of a row the last.
"""

import functools
from typing import NamedTuple

from gputok.runtime.language import EACH_BYTE, I64, U8, device, load_word
from gputok.stages import utf8
from gputok.structures.char_table import CharTable, build_char_table, membership
from gputok.unicode.charset import CharSet
from gputok.unicode.tables import char_class

NO_GROUP = -1
_WORD_SLACK = 16  # What `load_word` may read.


class Groups(NamedTuple):
    """A job for each row."""

    text: U8  # Valid UTF-8.
    text_size: int
    text_offsets: I64
    source_offsets: I64
    source_ends: I64  # Where each cell's text starts in `text`, and where the last one's ends.
    target_offsets: I64
    target_spans: I64  # [token, 2], in code points of its row.
    attaches: CharTable  # 1 for a character that can become part of the one before it.
    source_groups: I64
    target_groups: I64

    @device
    def run(self, row: int) -> None:
        cell, stop = self.source_offsets[row], self.source_offsets[row + 1]
        end = self.text_offsets[row + 1]
        at, char, group = self.text_offsets[row], 0, NO_GROUP  # How far the target's tokens have reached.
        for token in range(self.target_offsets[row], self.target_offsets[row + 1]):
            first, last = self.target_spans[2 * token], self.target_spans[2 * token + 1]
            if first >= last:
                self.target_groups[token] = NO_GROUP
                continue
            if first >= char:
                start = self._after_chars(at, first - char, end)
                if group != NO_GROUP:
                    cell = self._give(cell, stop, self._after_marks(at, start), group)
                group += group == NO_GROUP or self.source_ends[cell] <= start
                at, char = start, first
            at, char = self._after_chars(at, last - char, end), max(char, last)
            self.target_groups[token] = group
        self._give(cell, stop, end + 1, group)

    @device
    def _give(self, cell: int, stop: int, until: int, group: int) -> int:
        """Gives a group the source's tokens that start before `until`, or inside a character."""
        ends = self.source_ends
        while cell < stop and (ends[cell] < until or self._is_inside_char(ends[cell])):
            self.source_groups[cell] = group if ends[cell] < ends[cell + 1] else NO_GROUP
            cell += 1
        return cell

    @device
    def _is_inside_char(self, at: int) -> bool:
        return at < self.text_size and utf8.is_continuation(self.text[at])

    @device
    def _after_chars(self, at: int, count: int, end: int) -> int:
        while count > 0 and at < end:
            if at + _WORD_SLACK <= end and load_word(self.text, at) & ~(0x7F * EACH_BYTE) == 0:
                at, count = at + min(count, 8), count - 8
            else:
                at, count = at + utf8.char_size(self.text[at]), count - 1
        return at

    @device
    def _after_marks(self, at: int, stop: int) -> int:
        while at < stop and self.text[at] >= 0x80:
            size = utf8.char_size(self.text[at])
            code = self.text[at] & (0x7F >> size)
            for k in range(1, size):
                code = (code << 6) | (self.text[at + k] & 0x3F)
            if not self.attaches.get(code):
                break
            at += size
        return at


@functools.cache
def attaching_chars() -> CharTable:
    """Marks; Hangul's vowels and final consonants, in each width; and half-width kana's sound marks."""
    others = CharSet((0x1160, 0x1200, 0x3131, 0x3164, 0xFF9E, 0xFFDD))
    return build_char_table(membership(CharSet.union([char_class("M"), others])))
