"""NFC or NFKC in one pass, for a run that needs no alignment.

It does what a decomposing CharMap, Reorder and Compose do in turn, with their tables, but never
writes the decomposed text. A cursor goes through that text as `position << 32 | byte`, where the
byte is a place within the replacement of the character at that position.
"""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import device
from gputok.stages import utf8
from gputok.stages.canonical import CLASS, Compose
from gputok.stages.char_map import UNCHANGED, CharMap
from gputok.stages.rewrite import Job
from gputok.stages.stream import ALIGNMENT, SKIP, START, TRUSTED, Stream
from gputok.stages.traits import ALWAYS_BUSY, TOP, Traits, build_traits
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.key_index import MISSING
from gputok.unicode import tables

_END = -1  # What a cursor reads at the end of its piece, or of its share of the text.


class NormalForm(NamedTuple):
    decompose: CharMap  # With no prefix, and no character that maps to nothing.
    compose: Compose
    pulls: CharTable  # As in `traits`: 0 for a character that nothing after it can change.

    @device
    def read(self, source: Stream, cursor: int, stop: int) -> tuple[int, int, int]:
        """The character at a cursor, its combining class, and the next cursor."""
        at, offsets = cursor >> 32, self.decompose.offsets
        if at >= stop or source.marks[at] & SKIP:
            return _END, 0, cursor
        code, size = utf8.decode(source.text, at)
        entry, following = self.decompose.entries.get(code), at + size << 32
        if entry != UNCHANGED:
            place = offsets[entry] + (cursor & 0xFFFFFFFF)
            code, size = utf8.decode(self.decompose.texts, place)
            following = following if place + size == offsets[entry + 1] else cursor + size
        return code, self.compose.properties.get(code) & CLASS, following

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        if self.pulls.get(utf8.decode(source.text, utf8.char_start(source.text, at - 1))[0]) == 0:
            return True
        return self.compose.properties.get(self.read(source, at << 32, at + 1)[0]) == 0

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        """Each turn composes a starter with its run of marks, or with the next starter."""
        source, mark = job.source, job.source.inherited(at)
        starter, kind, cursor = self.read(source, at << 32, stop)
        if kind:  # The piece starts with marks.
            starter, cursor = _END, at << 32
        while True:
            composed, has_leftovers, end, _ = self.take_marks(job, starter, cursor, stop, -1, 0)
            following, _, after = self.read(source, end, stop)
            pair = MISSING if has_leftovers else self.find_pair(composed, following)
            if pair != MISSING:
                starter, cursor = self.compose.composed[pair], after
                continue
            if composed != _END:
                word, size = utf8.encode(composed)
                out, mark = job.put(out, word, size, mark, at), mark & ~START
            if has_leftovers:
                trust = source.marks[utf8.char_start(source.text, (end >> 32) - 1)] & TRUSTED
                out = self.take_marks(job, starter, cursor, stop, out, mark & ~TRUSTED | trust)[3]
            if end & 0xFFFFFFFF == 0:
                return end >> 32, out
            starter, cursor = following, after

    @device
    def take_marks(
        self, job: Job, starter: int, first: int, stop: int, out: int, mark: int
    ) -> tuple[int, bool, int, int]:
        """Goes through a run of marks once for each class in it. Unless `out` is -1, writes the leftovers.

        Returns what the starter has become, whether any mark is left over, the run's end, and `out`.
        """
        wanted, blocking, cursor = 0, 0, first  # `blocking` is the class of the last leftover.
        while wanted <= CLASS:
            cursor, next_class = first, CLASS + 1
            while True:
                code, kind, following = self.read(job.source, cursor, stop)
                if kind == 0:
                    break
                if kind == wanted:
                    pair = self.find_pair(starter, code) if blocking < kind else MISSING
                    if pair != MISSING:
                        starter = self.compose.composed[pair]
                    else:
                        blocking = kind
                        word, size = utf8.encode(code)
                        out = job.put(out, word, size, mark, cursor >> 32) if out >= 0 else out
                elif kind > wanted:
                    next_class = min(next_class, kind)
                cursor = following
            wanted = next_class
        return starter, blocking > 0, cursor, out

    @device
    def find_pair(self, first: int, second: int) -> int:
        return self.compose.pairs.find(first << 21 | second) if (first | second) >= 0 else MISSING

    def traits(self) -> Traits | None:
        """This is the quick check of Unicode Standard Annex 15, made sharper for characters that may join."""
        entries, properties = self.decompose.entries.expanded(), self.compose.properties.expanded()
        classes, canonical = properties & CLASS, tables.char_map("canonical")
        guards = np.where(properties > CLASS, 0, np.where(classes, classes, TOP))
        changes = entries != UNCHANGED
        for code in self.compose.composed.tolist():  # A composite is decomposed only to be composed again.
            parts = canonical.get(code, "")
            if parts and self.decompose.text_of(entries[code]) == parts and not properties[ord(parts[0])]:
                changes[code] = False
        return build_traits(np.where(changes, ALWAYS_BUSY, guards), self.pulls.expanded(), ALIGNMENT | START)


def build_normal_form(decompose: CharMap, compose: Compose) -> NormalForm | None:
    """None unless any earlier steps that were folded into the decomposition are simple ones."""
    sizes, entries = np.diff(decompose.offsets.numpy()), decompose.entries.expanded()
    if sizes[0] or not sizes[1:].all() or entries[:128].any():
        return None
    properties = compose.properties.expanded()
    pulls = np.where(entries != UNCHANGED, TOP, properties & CLASS)
    composing = [ord(char) for pair in tables.compositions(newer=True) for char in pair]
    pulls[composing] = np.maximum(pulls[composing], 1)
    return NormalForm(decompose, compose, build_char_table(pulls))
