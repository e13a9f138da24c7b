"""What Unicode normalisation does after a CharMap has decomposed: reorder, and then compose.

    e ́ ̣  (classes 0, 230, 220)  ->  e ̣ ́  ->  ẹ ́

Neither needs scratch memory: a run of marks is read once for each class in it. As in the
reference, alignment does not move with a mark. The characters that are not INSERTED take the
alignments of the source in turn, and an inserted one takes the last that was used.
"""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, U8, device
from gputok.stages import utf8
from gputok.stages.rewrite import ASCII_KEPT, INSERTED, Job, build_ascii_map, put_char
from gputok.stages.stream import ALIGNMENT, NOTE_B, SKIP, Stream
from gputok.stages.traits import TOP, Traits, build_traits
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.key_index import MISSING, KeyIndex, build_key_index
from gputok.structures.tensors import table
from gputok.unicode import tables
from gputok.unicode.charset import CODE_POINTS

CLASS = 0xFF
_JOINS = 0x100  # Composes with some character before it.
BLOCKED = NOTE_B  # A back end may put this on the last marks of a run, if it knows that none can compose.


@device
def _properties(properties: CharTable, source: Stream, at: int) -> int:
    return 0 if source.marks[at] & SKIP else properties.get(utf8.decode(source.text, at)[0])


@device
def _after(source: Stream, at: int) -> int:
    return at + utf8.char_size(source.text[at])


@device
def _next_original(source: Stream, at: int) -> int:
    """The first character from `at` on that is not INSERTED."""
    while source.marks[at] & (INSERTED | SKIP) == INSERTED:
        at = _after(source, at)
    return at


class Reorder(NamedTuple):
    ascii_map: U8
    properties: CharTable

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        return _properties(self.properties, source, at) & CLASS == 0

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        source = job.source
        if self.restarts(source, at):
            out = put_char(job, out, at, source.marks[at], at)
            at, out = job.copy_ascii(_after(source, at), stop, out)
            return (
                job.copy_unchanged(self.properties, at, stop, out)
                if source.text[at + 8] >= 0x80
                else (at, out)
            )
        origin, cursor, end, wanted = at, at, at, 0
        while wanted <= CLASS:
            end, following = at, CLASS + 1
            while not self.restarts(source, end):
                kind = _properties(self.properties, source, end) & CLASS
                if kind == wanted:
                    inserted = source.marks[end] & INSERTED
                    if not inserted:
                        origin = _next_original(source, cursor)
                        cursor = _after(source, origin)
                    out = put_char(job, out, end, source.marks[origin] & ALIGNMENT | inserted, origin)
                elif kind > wanted:
                    following = min(following, kind)
                end = _after(source, end)
            wanted = following
        return end, out

    def traits(self) -> Traits | None:
        classes = self.properties.expanded() & CLASS
        return build_traits(np.where(classes, classes, TOP), classes, kept_marks=0xFF)


class Compose(NamedTuple):
    ascii_map: U8
    properties: CharTable
    pairs: KeyIndex  # Of `first << 21 | second`.
    composed: I32
    neighbours: KeyIndex  # Likewise, but for a composite `first` it has the part that joined it last.

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        properties, mark = _properties(self.properties, source, at), source.marks[at]
        if mark & (BLOCKED | INSERTED):
            return mark & BLOCKED != 0
        if properties != _JOINS:
            return properties == 0
        # A starter, such as a Hangul vowel, can join only what comes right before it.
        before = utf8.decode(source.text, utf8.char_start(source.text, at - 1))[0]
        return self.neighbours.find(before << 21 | utf8.decode(source.text, at)[0]) == MISSING

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        source = job.source
        if source.marks[_after(source, at)] & SKIP or self.restarts(source, _after(source, at)):
            out = put_char(job, out, at, job.source.inherited(at), at)
            return job.copy_ascii(_after(source, at), stop, out)
        code, originals, _, _ = self.absorb(job, at, -1, at, at)
        origin, cursor = at, at
        for k in range(originals):
            cursor = _next_original(source, cursor)
            origin, cursor = cursor if k == 0 else origin, _after(source, cursor)
        word, size = utf8.encode(code)
        out = job.put(out, word, size, job.source.inherited(origin), origin)
        last = utf8.char_start(source.text, cursor - 1) if originals else at
        _, _, end, out = self.absorb(job, at, out, last, cursor)
        return end, out

    @device
    def absorb(self, job: Job, at: int, out: int, origin: int, cursor: int) -> tuple[int, int, int, int]:
        """Composes the character at `at` with all that it can. Unless `out` is -1, writes the rest.

        Returns the result, how many of its parts were not INSERTED, the end, and `out`.
        """
        source = job.source
        code, size = utf8.decode(source.text, at)
        originals = int(not source.marks[at] & INSERTED)
        is_starter = self.properties.get(code) & CLASS == 0
        at, blocking = at + size, -1  # The class of the last character that was left over.
        while is_starter and not source.marks[at] & (SKIP | BLOCKED):
            other, size = utf8.decode(source.text, at)
            kind, original = self.properties.get(other) & CLASS, not source.marks[at] & INSERTED
            pair = self.pairs.find(code << 21 | other) if blocking < kind else MISSING
            if pair != MISSING:
                code, originals = self.composed[pair], originals + original
            elif kind == 0:
                break
            else:
                blocking = kind
                if out >= 0 and original:
                    origin = _next_original(source, cursor)
                    cursor = _after(source, origin)
                if out >= 0:
                    out = put_char(job, out, at, job.source.inherited(origin), origin)
            at += size
        return code, originals, at, out


def _property_table(newer: bool) -> CharTable:
    values = np.zeros(CODE_POINTS, np.int32)
    for char, kind in tables.combining_classes(newer).items():
        values[ord(char)] = kind
    values[[ord(pair[1]) for pair in tables.compositions(newer)]] |= _JOINS
    return build_char_table(values)


def build_reorder(newer: bool) -> Reorder:
    return Reorder(build_ascii_map(ASCII_KEPT), _property_table(newer))


def build_compose(newer: bool) -> Compose:
    pairs = tables.compositions(newer)
    keys = [ord(pair[0]) << 21 | ord(pair[1]) for pair in pairs]
    composed = table([ord(char) for char in pairs.values()])
    last_parts = {char: pair[1] for pair, char in pairs.items()}
    neighbours = build_key_index(
        sorted({ord(last_parts.get(a, a)) << 21 | ord(b) for a, b in map(tuple, pairs)})
    )
    return Compose(
        build_ascii_map(ASCII_KEPT), _property_table(newer), build_key_index(keys), composed, neighbours
    )
