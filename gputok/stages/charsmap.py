"""The two ways in which the references apply one charsmap. They give different text."""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I64, U8, device
from gputok.spec import LongestCharsmap, Pattern
from gputok.stages import utf8
from gputok.stages.darts import Darts, Survey, walk_chars
from gputok.stages.match import IN_MATCH, MATCH_BEGINS
from gputok.stages.rewrite import INSERTED, Job, build_ascii_map, build_shortcuts, put_char, put_text
from gputok.stages.stream import NOTE_B, ORIGIN, SKIP, TRUSTED, Stream
from gputok.stages.traits import ALWAYS_BUSY, TOP, Traits, build_traits
from gputok.structures.char_table import CharTable, build_char_table, membership
from gputok.structures.key_index import MISSING
from gputok.structures.trie import Trie, build_trie
from gputok.unicode.charset import CharSet
from gputok.unicode.tables import char_class

DUMMY = NOTE_B  # On the space that ByLongestKey adds after a piece.
_SPACE = 0x20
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

    It follows a matcher of CLUSTERS. The reference hands alignments out in turn, and forgets
    characters that are removed at the very start of a piece, so that all later ones lag behind.
    """

    darts: Darts
    openers: CharTable  # 1 for each character that starts a key.
    shortcuts: I64
    ascii_map: U8

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        """Not within a key, nor after one that is removed, since the alignment may lag there."""
        before = utf8.char_start(source.text, at - 1)
        if source.aligned:
            return False
        if source.marks[before] & IN_MATCH:  # A long cluster is taken a character at a time.
            for start in range(at - 1, at - 1 - _SHORT_CLUSTER, -1):
                if source.marks[start] & MATCH_BEGINS:
                    if self.openers.get(utf8.decode(source.text, start)[0]):
                        return False
                    break
        found = self.darts.lookup(source.text, before, at, True)[0]
        return found == MISSING or self.darts.ends[found] > found

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        source, texts = job.source, self.darts.replacements
        cursor = origin = at  # The next alignment to hand out, and the last.
        first_out, inserted_at = out, MISSING
        while at < stop and not source.marks[at] & SKIP:
            found, end = self.next_part(source, at)
            spare, trust = _count_chars(source, at, end), source.marks[at] & TRUSTED
            text_end = found + 1 if found == MISSING else self.darts.ends[found]
            if found == text_end and inserted_at != MISSING and source.aligned:
                for byte in range(inserted_at, min(out, job.limit)):
                    job.target.origin[byte] = source.origin[cursor]
            inserted_at = MISSING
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
            if out > first_out:
                for _ in range(spare):
                    cursor += utf8.char_size(source.text[cursor])
                at, out = job.take_shortcuts(self.shortcuts, at, stop, out)
                cursor = cursor if source.aligned else at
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

    def traits(self) -> Traits | None:
        """A key of several characters is within a short cluster, so its second is one that can trail."""
        openers, found = walk_chars(self.darts)
        trailing = [char_class(f"GCB={name}") for name in ("Extend", "SpacingMark")]
        guards = np.where(membership(CharSet.union([*trailing, CharSet.of("\n\u200d")])), 0, TOP)
        changes = (found != MISSING) | openers & membership(char_class("GCB=Prepend")).astype(bool)
        guards[128:][changes[128:]] = ALWAYS_BUSY
        texts, ends = self.darts.replacements.numpy(), self.darts.ends.numpy()
        replacements = {
            byte: texts[at : ends[at]].tobytes().decode()
            for byte, at in enumerate(found[:128])
            if at != MISSING
        }
        return build_traits(guards, openers.astype(np.int32), ORIGIN | TRUSTED, replacements)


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
    openers: CharTable  # 1 for each character that may start a key or a protected piece.
    shortcuts: I64
    ascii_map: U8
    longest_protected: int
    space_before: int
    space_after: int
    trims: int

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        start, reach = at, max(self.darts.longest, self.longest_protected)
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
            out = job.put(out, _SPACE, 1, job.source.inherited(at), at)
        blank = self.trims != 0
        while at < stop and not source.marks[at] & SKIP:
            found, end = self.next_key(source, at)
            if found == MISSING:
                blank &= end == at + 1 and source.text[at] == _SPACE
                mark = job.source.inherited(at)
                while at < end:
                    out = put_char(job, out, at, mark, at)
                    at, mark = at + utf8.char_size(source.text[at]), mark & ~ORIGIN | INSERTED
            else:
                text_end = self.darts.ends[found]
                blank &= text_end == found + 1 and texts[found] == _SPACE
                out = put_text(job, out, texts, found, text_end, job.source.inherited(at), at)
            at = end
            if not blank and source.text[at] < 0x80:
                at, out = job.take_shortcuts(self.shortcuts, at, stop, out)
                if at > end and source.text[at] >= 0x80:  # A key may start one byte back.
                    at, out = at - 1, out - 1
            if not blank and source.text[at] >= 0x80:
                at, out = job.copy_unchanged(self.openers, at, stop, out)
        if self.space_after and not blank:
            out = job.put(out, _SPACE, 1, DUMMY, utf8.char_start(source.text, at - 1))
        return at, out


def build_by_grapheme(survey: Survey) -> ByGrapheme:
    plain = {byte: chr(byte) for byte in survey.plain}
    return ByGrapheme(
        survey.darts,
        build_char_table(walk_chars(survey.darts)[0]),
        build_shortcuts(plain),
        build_ascii_map(plain),
    )


def build_by_longest_key(survey: Survey, step: LongestCharsmap) -> ByLongestKey:
    protected = [piece.encode() for piece in step.protected]
    plain = {byte: chr(byte) for byte in survey.plain - {piece[0] for piece in protected}}
    openers = walk_chars(survey.darts)[0]
    openers[[ord(piece[0]) for piece in step.protected]] = 1
    return ByLongestKey(
        darts=survey.darts,
        protected=build_trie(dict.fromkeys(protected, 0)),
        openers=build_char_table(openers),
        shortcuts=build_shortcuts(plain),
        ascii_map=build_ascii_map(plain),
        longest_protected=max(map(len, protected), default=0),
        space_before=step.dummy_space == "before",
        space_after=step.dummy_space == "after",
        trims=step.trims,
    )
