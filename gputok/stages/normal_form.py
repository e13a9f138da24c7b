"""Unicode's normal forms, in one pass: decompose, put the marks in order, and compose.

    é ̣   ->   e ́ ̣  (classes 0, 230, 220)   ->   e ̣ ́   ->   ẹ ́

The decomposed text is never written. A cursor goes through it as `position << 32 | byte`, where the
byte is a place within the replacement of the character at that position. No scratch memory is needed
either: a run of marks is read once for each class in it.

As in the reference, an origin does not move with a mark. The first part of each source character is
*original*. What is written takes the source's origins in turn, one for each original part in it, and
the last one that was used if it has none.
"""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, device
from gputok.stages import utf8
from gputok.stages.char_map import UNCHANGED, CharMap, build_char_map
from gputok.stages.quick_check import ALWAYS_CHANGES, TOP, QuickCheck, build_quick_check
from gputok.stages.rewrite import INSERTED, Job
from gputok.stages.stream import ALIGNMENT, NOTE_B, SKIP, Stream
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.key_index import MISSING, KeyIndex, build_key_index
from gputok.structures.tensors import table
from gputok.unicode import tables
from gputok.unicode.charset import CODE_POINTS

CLASS = 0xFF
_JOINS = 0x100  # Composes with some character before it.
BLOCKED = NOTE_B  # In decomposed text, a back end may put this on marks that it knows cannot compose.
_END = -1  # What a cursor reads at the end of its piece, or of its share of the text.
_NOWHERE = -1  # As `out`: nothing is to be written.
_WITHIN = 0xFFFFFFFF  # The bits of a cursor that are a place within a replacement.
_CODE_BITS = 21


class NormalForm(NamedTuple):
    decomposition: CharMap
    properties: CharTable  # A character's CLASS, and _JOINS.
    influences: CharTable  # As in the quick check: 0 for a character that nothing after it can change.
    pairs: KeyIndex  # Those that compose, as `first << _CODE_BITS | second`.
    composed: I32
    neighbours: KeyIndex  # Likewise, but for a composite `first` it has the part that joined it last.
    is_decomposed: int  # Whether the stage before did that, and left INSERTED on the later parts.

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        before = utf8.decode(source.text, utf8.char_start(source.text, at - 1))[0]
        if self.influences.get(before) == 0 or self.is_blocked(source, at):
            return True
        code = self.read(source, at << 32, at + 1)[0]
        if self.properties.get(code) != _JOINS or self.decomposition.entries.get(before) != UNCHANGED:
            return self.properties.get(code) == 0
        # A starter, such as a Hangul vowel, can join only what comes right before it.
        return self.neighbours.find((before << _CODE_BITS) | code) == MISSING

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        """Each turn composes a starter with its run of marks, or with the next starter."""
        source, turn = job.source, at  # `turn` is where the next origin is to be had.
        starter, kind, cursor = self.read(source, at << 32, stop)
        originals = int(self.is_original(source, at << 32))
        if kind:  # It starts with marks.
            starter, cursor, originals = _END, at << 32, 0
        while True:
            composed, absorbed, has_leftovers, end, _, _ = self.take_marks(
                job, starter, cursor, stop, _NOWHERE, 0
            )
            following, _, after = self.read(source, end, stop)
            originals += absorbed
            pair = MISSING if has_leftovers else self.find_pair(composed, following)
            if pair != MISSING:
                starter, cursor = self.composed[pair], after
                originals += self.is_original(source, end)
                continue
            if composed != _END:
                out, turn = self.put(job, out, composed, originals, turn)
            if has_leftovers:
                _, _, _, _, out, turn = self.take_marks(job, starter, cursor, stop, out, turn)
            if end & _WITHIN == 0:
                return end >> 32, out
            starter, cursor, originals = following, after, 0

    @device
    def take_marks(
        self, job: Job, starter: int, first: int, stop: int, out: int, turn: int
    ) -> tuple[int, int, bool, int, int, int]:
        """Goes through a run of marks in their order. Unless `out` is _NOWHERE, writes those left over.

        Returns what the starter has become, the original parts that it absorbed, whether any mark is left
        over, the run's end, `out` and `turn`.
        """
        wanted, blocking, absorbed, cursor = 0, 0, 0, first  # `blocking` is the class of the last leftover.
        while wanted <= CLASS:
            cursor, next_class = first, CLASS + 1
            while True:
                code, kind, following = self.read(job.source, cursor, stop)
                if kind == 0:
                    break
                if kind == wanted:
                    original = int(self.is_original(job.source, cursor))
                    pair = self.find_pair(starter, code) if blocking < kind else MISSING
                    if pair != MISSING:
                        starter, absorbed = self.composed[pair], absorbed + original
                    else:
                        blocking = kind
                        if out != _NOWHERE:
                            out, turn = self.put(job, out, code, original, turn)
                elif kind > wanted:
                    next_class = min(next_class, kind)
                cursor = following
            wanted = next_class
        return starter, absorbed, blocking > 0, cursor, out, turn

    @device
    def read(self, source: Stream, cursor: int, stop: int) -> tuple[int, int, int]:
        """The character at a cursor, its combining class, and the next cursor."""
        at, offsets = cursor >> 32, self.decomposition.offsets
        if at >= stop or source.marks[at] & SKIP:
            return _END, 0, cursor
        code, size = utf8.decode(source.text, at)
        entry, following = self.decomposition.entries.get(code), (at + size) << 32
        if entry != UNCHANGED:
            place = offsets[entry] + (cursor & _WITHIN)
            code, size = utf8.decode(self.decomposition.texts, place)
            following = following if place + size == offsets[entry + 1] else cursor + size
        return code, 0 if self.is_blocked(source, at) else self.properties.get(code) & CLASS, following

    @device
    def put(self, job: Job, out: int, code: int, originals: int, turn: int) -> tuple[int, int]:
        """Writes a character that has so many original parts. Returns the new `out` and `turn`."""
        source = job.source
        origin = utf8.char_start(source.text, turn - 1)
        for k in range(originals):
            while not self.is_original(source, turn << 32):
                turn += utf8.char_size(source.text[turn])
            origin, turn = turn if k == 0 else origin, turn + utf8.char_size(source.text[turn])
        word, size = utf8.encode(code)
        inserted = INSERTED if self.is_decomposed and not originals else 0  # A sort may follow.
        return job.put(out, word, size, (source.marks[origin] & ALIGNMENT) | inserted, origin), turn

    @device
    def is_original(self, source: Stream, cursor: int) -> bool:
        is_inserted = self.is_decomposed != 0 and source.marks[cursor >> 32] & (INSERTED | SKIP) == INSERTED
        return cursor & _WITHIN == 0 and not is_inserted

    @device
    def is_blocked(self, source: Stream, at: int) -> bool:
        return self.is_decomposed != 0 and source.marks[at] & BLOCKED != 0

    @device
    def find_pair(self, first: int, second: int) -> int:
        return self.pairs.find((first << _CODE_BITS) | second) if (first | second) >= 0 else MISSING

    def quick_check(self) -> QuickCheck:
        entries, properties = self.decomposition.entries.expanded(), self.properties.expanded()
        tolerances = np.where(properties > CLASS, 0, np.where(properties, properties, TOP))
        changes, canonical = entries != UNCHANGED, tables.char_map("canonical")
        for code in self.composed.tolist():  # A composite is decomposed only to be composed again.
            parts = canonical.get(code, "")
            if parts and self.decomposition.text_of(entries[code]) == parts and not properties[ord(parts[0])]:
                changes[code] = False
        return build_quick_check(np.where(changes, ALWAYS_CHANGES, tolerances), self.influences.expanded())

    def after_decomposing(self) -> "NormalForm":
        """The rest of its work, for text that `decomposition` has already rewritten."""
        return self._replace(decomposition=build_char_map({}, None), is_decomposed=True)


def build_normal_form(decomposition: dict[int, str] | None, newer: bool) -> NormalForm:
    """NFC or NFKC. With no `decomposition` it only puts marks in order: the last step of NFD and NFKD."""
    pairs = tables.compositions(newer) if decomposition else {}
    properties = np.zeros(CODE_POINTS, np.int32)
    classes = tables.combining_classes(newer)
    properties[list(map(ord, classes))] = list(classes.values())
    influences, composing = properties.copy(), [ord(char) for pair in pairs for char in pair]
    influences[composing] = np.maximum(influences[composing], 1)
    influences[list(decomposition or ())] = TOP
    properties[composing[1::2]] |= _JOINS
    last_parts = {char: pair[1] for pair, char in pairs.items()}
    neighbours = {(ord(last_parts.get(a, a)) << _CODE_BITS) | ord(b) for a, b in map(tuple, pairs)}
    return NormalForm(
        decomposition=build_char_map(decomposition or {}, None),
        properties=build_char_table(properties),
        influences=build_char_table(influences),
        pairs=build_key_index([(ord(pair[0]) << _CODE_BITS) | ord(pair[1]) for pair in pairs]),
        composed=table([ord(char) for char in pairs.values()]),
        neighbours=build_key_index(sorted(neighbours)),
        is_decomposed=not decomposition,
    )
