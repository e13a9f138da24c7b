"""The two ways in which the references apply one charsmap. They give different text."""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import device
from gputok.spec import LongestCharsmap, Pattern
from gputok.stages import utf8
from gputok.stages.darts import Darts, key_starts
from gputok.stages.match import IN_MATCH, MATCH_BEGINS
from gputok.stages.quick_check import (
    ALL_OPENINGS,
    ALWAYS_CHANGES,
    NO_OPENINGS,
    TOP,
    QuickCheck,
    build_quick_check,
)
from gputok.stages.rewrite import INSERTED, Job, put_char, put_text
from gputok.stages.stream import NOTE_B, ORIGIN, SKIP, TRUSTED, Stream
from gputok.structures.char_table import CharTable, build_char_table, membership
from gputok.structures.key_index import MISSING
from gputok.structures.trie import Trie, build_trie
from gputok.unicode.charset import CODE_POINTS, CharSet
from gputok.unicode.tables import char_class

DUMMY = NOTE_B  # On the space that ByLongestKey adds after a piece.
_SPACE = 0x20
_FIRST, _SECOND = 1, 2
_SHORT_CLUSTER = 5  # Bytes. tokenizers looks longer clusters up a character at a time.


def _class(*names: str) -> str:
    return "[" + "".join(rf"\p{{{name if '=' in name else 'GCB=' + name}}}" for name in names) + "]"


# The extended grapheme clusters of more than one character (Unicode Standard Annex 29).
_CORE = "|".join(
    (
        f"{_class('L')}*(?:{_class('V', 'LV')}{_class('V')}*|{_class('LVT')}){_class('T')}*",
        f"{_class('L')}+|{_class('T')}+",
        f"{_class('Regional_Indicator')}{{2}}",
        rf"{_class('Pictographic')}(?:{_class('Extend')}*\u200d{_class('Pictographic')})*",
        f"{_class('InCB=Consonant')}(?:{_class('InCB=Extend')}*{_class('InCB=Linker')}"
        f"{_class('InCB=Extend', 'InCB=Linker')}*{_class('InCB=Consonant')})+",
    )
)
_ORDINARY, _TRAILING = rf"[^{_class('Control')}\r\n]", rf"[{_class('Extend', 'SpacingMark')}\u200d]"
CLUSTERS = Pattern(
    rf"\r\n|{_class('Prepend')}+(?:{_CORE}|{_ORDINARY}|){_TRAILING}*"
    rf"|(?:{_CORE}){_TRAILING}*|{_ORDINARY}{_TRAILING}+",
    "builtin",
)


class ByGrapheme(NamedTuple):
    """tokenizers: a short cluster becomes what its shortest key does, whole.

    It follows a matcher of CLUSTERS. The reference hands origins out in turn, and forgets
    characters that are removed at the very start of a piece, so that all later ones lag behind.
    """

    darts: Darts
    openers: CharTable  # 1 for each character that starts a key.
    whole_pieces: int = 0  # If set it has no restarts, so that no lag can reach into another thread's text.

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        """Not within a key, nor beside one that is removed, since origins may move there."""
        before = utf8.char_start(source.text, at - 1)
        if self.whole_pieces:
            return False
        if source.marks[before] & IN_MATCH:  # A long cluster is taken a character at a time.
            for start in range(at - 1, at - 1 - _SHORT_CLUSTER, -1):
                if source.marks[start] & MATCH_BEGINS:
                    if self.openers.get(utf8.decode(source.text, start)[0]):
                        return False
                    break
        if self.is_removed(self.darts.lookup(source.text, before, at, True)[0]):
            return False
        return not (source.has_origins and self.is_removed(self.next_part(source, at)[0]))

    @device
    def is_removed(self, found: int) -> bool:
        return found != MISSING and self.darts.ends[found] == found

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        source, texts = job.source, self.darts.replacements
        cursor = origin = at  # The next origin to hand out, and the last.
        has_begun, inserted_at = not source.opens_piece(at), MISSING
        while at < stop and not source.marks[at] & SKIP:
            found, end = self.next_part(source, at)
            spare, trust = _count_chars(source, at, end), source.marks[at] & TRUSTED
            text_end = found + 1 if found == MISSING else self.darts.ends[found]
            if found == text_end and inserted_at != MISSING and source.has_origins:
                for byte in range(inserted_at, min(out, job.limit)):
                    job.target.origin[byte] = source.origin[cursor]
            if found == text_end and not has_begun and source.has_origins and not self.whole_pieces:
                job.note_lag()
                stop = source.length()
            inserted_at, has_begun = MISSING, has_begun or found < text_end
            while found < text_end:
                word, size = utf8.char_word(source.text, at)
                if found != MISSING:
                    word, size = utf8.char_word(texts, found)
                if spare:
                    origin, spare = cursor, spare - 1
                    cursor += utf8.char_size(source.text[cursor])
                else:
                    inserted_at = out
                out = job.put(out, word, size, source.marks[origin] & ORIGIN | trust, origin)
                found += size
            at = end
            for _ in range(spare if has_begun else 0):
                cursor += utf8.char_size(source.text[cursor])
        return at, out

    @device
    def next_part(self, source: Stream, at: int) -> tuple[int, int]:
        """The replacement, or MISSING, and the end of the cluster or character that it is for."""
        end = char_end = at + utf8.char_size(source.text[at])
        if source.marks[at] & MATCH_BEGINS:
            while end - at <= _SHORT_CLUSTER:
                if source.marks[end] & (SKIP | IN_MATCH | MATCH_BEGINS) != IN_MATCH:
                    found = self.darts.lookup(source.text, at, end, True)[0]
                    return found, char_end if found == MISSING else end
                end += 1
        return self.darts.lookup(source.text, at, char_end, True)[0], char_end

    def quick_check(self) -> QuickCheck:
        """A key of several characters is within a short cluster, so its second is one that can trail."""
        openers, replaced = self.openers.expanded(), key_starts(self.darts).replaced
        trailing = [char_class(f"GCB={name}") for name in ("Extend", "SpacingMark")]
        tolerances = np.where(membership(CharSet.union([*trailing, CharSet.of("\n\u200d")])), 0, TOP)
        tolerances[openers & membership(char_class("GCB=Prepend")) != 0] = ALWAYS_CHANGES
        tolerances[[code for code in replaced if code >= 0x80]] = ALWAYS_CHANGES
        return build_quick_check(tolerances, openers, replaced, kept_marks=ORIGIN | TRUSTED)


@device
def _count_chars(source: Stream, at: int, end: int) -> int:
    count = 0
    while at < end:
        at, count = at + utf8.char_size(source.text[at]), count + 1
    return count


class ByLongestKey(NamedTuple):
    """sentencepiece: the longest key wins, but user-defined pieces come first and are kept."""

    darts: Darts
    protected: Trie
    # A bit for each character that comes _FIRST in a protected piece, and one for _SECOND.
    protected_parts: CharTable
    longest_protected: int
    space_before: int
    space_after: int
    trims: int

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        start, reach = at, 0 if self.space_after else max(self.darts.longest, self.longest_protected)
        while at - start < reach and not source.marks[start - 1] & SKIP:
            start -= 1
            if not utf8.is_continuation(source.text[start]) and self.next_key(source, start)[1] > at:
                return False
        return not self.space_after

    @device
    def next_key(self, source: Stream, at: int) -> tuple[int, int]:
        """The replacement, or MISSING to keep the text, and the end."""
        found, end = self.key_before(source, at, source.capacity)
        for inside in range(at + utf8.char_size(source.text[at]), end):
            if source.marks[inside] & SKIP:
                return self.key_before(source, at, inside)
        return found, end

    @device
    def key_before(self, source: Stream, at: int, stop: int) -> tuple[int, int]:
        if self.longest_protected:
            _, end = self.protected.longest_key(0, source.text, at, stop)
            if end > at:
                return MISSING, end
        found, end = self.darts.lookup(source.text, at, min(stop, source.size[0] - 1), False)
        return found, max(end, at + utf8.char_size(source.text[at]))

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        source, texts = job.source, self.darts.replacements
        if self.space_before and source.opens_piece(at):
            out = job.put(out, _SPACE, 1, source.inherited(at), at)
        blank = self.trims != 0
        while at < stop and not source.marks[at] & SKIP:
            found, end = self.next_key(source, at)
            if found == MISSING:
                blank &= end == at + 1 and source.text[at] == _SPACE
                mark = source.inherited(at)
                while at < end:
                    out = put_char(job, out, at, mark, at)
                    at, mark = at + utf8.char_size(source.text[at]), mark & ~ORIGIN | INSERTED
            else:
                text_end = self.darts.ends[found]
                blank &= text_end == found + 1 and texts[found] == _SPACE
                out = put_text(job, out, texts, found, text_end, source.inherited(at), at)
            at = end
        if self.space_after and not blank:
            out = job.put(out, _SPACE, 1, DUMMY, utf8.char_start(source.text, at - 1))
        return at, out

    def quick_check(self) -> QuickCheck:
        """Protected pieces are a level above keys, since nearly any letter comes first in some key."""
        starts, protected = key_starts(self.darts), self.protected_parts.expanded()
        tolerances, influences = np.where(protected & _SECOND, 1, TOP), np.zeros(CODE_POINTS, np.int32)
        tolerances[starts.seconds], influences[starts.firsts] = 0, 1
        influences[protected & _FIRST != 0] = 2
        simple = {code: text for code, text in starts.replaced.items() if code < 0x80 and not protected[code]}
        tolerances[list(starts.replaced.keys() - simple.keys())] = ALWAYS_CHANGES
        openings = ALL_OPENINGS if self.space_before or self.space_after else NO_OPENINGS
        return build_quick_check(tolerances, influences, simple, openings=openings)


def build_by_grapheme(darts: Darts) -> ByGrapheme:
    starts, openers = key_starts(darts), np.zeros(CODE_POINTS, np.int32)
    openers[[*starts.firsts, *starts.replaced]] = 1
    return ByGrapheme(darts, build_char_table(openers))


def build_by_longest_key(darts: Darts, step: LongestCharsmap) -> ByLongestKey:
    protected, parts = [piece.encode() for piece in step.protected], np.zeros(CODE_POINTS, np.int32)
    for piece in step.protected:
        for char, part in zip(piece, (_FIRST, _SECOND)):
            parts[ord(char)] |= part
    return ByLongestKey(
        darts=darts,
        protected=build_trie(dict.fromkeys(protected, 0)),
        protected_parts=build_char_table(parts),
        longest_protected=max(map(len, protected), default=0),
        space_before=step.dummy_space == "before",
        space_after=step.dummy_space == "after",
        trims=step.trims,
    )
