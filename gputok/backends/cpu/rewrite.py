"""Runs a rewriting rule on the CPU: straight into the target, with plain ASCII 32 bytes at a time.

    text    T  h  e  ␣  c  a  f  c3 a9 ␣  i  s  ␣  o  p  e  n
            vectors···········rule··········vectors············

A byte is plain if it is unmarked and has an entry in the rule's `ascii_map`. So is a space that starts
a piece, if the rule does nothing about that. The vectors start and stop between two plain bytes, so
the rule sees both sides of whatever it is given.
"""

from typing import Any, NamedTuple

import numpy as np

from gputok.backends.cpu.program import Program
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    I64,
    LANES,
    U8,
    device,
    load_lanes,
    load_word,
    low_bits,
    lowest_bit,
    outlined,
    pick,
    set_lanes,
    store_lanes,
    store_word,
    translate,
    without_lowest_bit,
)
from gputok.stages import utf8
from gputok.stages.char_map import CharMap
from gputok.stages.rewrite import SLOW, next_restart, run_rule
from gputok.stages.stream import START, Stream
from gputok.stages.traits import ALL
from gputok.structures.char_table import CharTable
from gputok.structures.tensors import table

_WORTHWHILE = 16  # Plain bytes in a row.
_TRIAL = 16  # Shortcuts are taken a byte at a time until so many suggest a long run.


class Unchanged(NamedTuple):
    """1 for each byte whose shortcut is the byte itself."""

    ascii: U8
    others: U8  # By the low seven bits.

    @device
    def lanes(self, source: Stream, at: int) -> int:
        """A bit for each such byte that has no mark."""
        text = load_lanes(source.text, at)
        same = translate(self.ascii, text)
        if set_lanes(text & 0x80):
            same = pick(text & 0x80, translate(self.others, text & 0x7F), same)
        return set_lanes(same) & ~set_lanes(load_lanes(source.marks, at))


class WordJob(NamedTuple):
    """A `Job` that stores whole words, and lets the next store overwrite what was too much."""

    source: Stream
    target: Stream
    limit: int
    unchanged: Unchanged

    @device
    def put(self, out: int, word: int, size: int, mark: int, origin: int) -> int:
        target = self.target
        if out + 8 <= self.limit:
            store_word(target.text, out, word)
            store_word(target.marks, out, mark)
        else:
            for k in range(min(size, self.limit - out)):
                target.text[out + k], target.marks[out + k] = word >> 8 * k, mark >> 8 * k
        if target.aligned:
            for at in range(out, min(out + size, self.limit)):
                target.origin[at] = self.source.origin[origin]
        return out + size

    @device
    def take_shortcuts(self, shortcuts: I64, at: int, stop: int, out: int) -> tuple[int, int]:
        source, target = self.source, self.target
        stop = at if target.aligned else min(stop, at + (self.limit - out - 8 >> 2))
        trial_end = at + _TRIAL
        while at < stop:
            shortcut = shortcuts[source.text[at]]
            if shortcut == SLOW or source.marks[at]:
                break
            store_word(target.text, out, shortcut >> 8)
            store_word(target.marks, out, 0)
            at, out = at + 1, out + (shortcut & 0xFF)
            if at == trial_end:
                at, out = self.take_many_shortcuts(shortcuts, at, stop, out)
        while utf8.is_continuation(source.text[at]):  # It ran out of room within a character.
            at, out = at - 1, out - 1
        return at, out

    @outlined
    def take_many_shortcuts(self, shortcuts: I64, at: int, stop: int, out: int) -> tuple[int, int]:
        """Goes from one byte that changes to the next, and copies those between as a vector."""
        source, target = self.source, self.target
        while at + BLOCK <= stop:
            same = self.unchanged.lanes(source, at) | self.unchanged.lanes(source, at + LANES) << LANES
            block, visits = at, ~same | 1 << LANES - 1 | -1 << BLOCK - 1  # No step is longer than a vector.
            while visits:
                store_lanes(target.text, out, load_lanes(source.text, at))
                store_lanes(target.marks, out, 0)
                following, visits = block + lowest_bit(visits), without_lowest_bit(visits)
                at, out = following, out + following - at
                shortcut = shortcuts[source.text[at]]
                if shortcut == SLOW or source.marks[at]:
                    return at, out
                store_word(target.text, out, shortcut >> 8)
                store_word(target.marks, out, 0)
                at, out = at + 1, out + (shortcut & 0xFF)
        return at, out

    @device
    def copy_unchanged(self, busy: CharTable, at: int, stop: int, out: int) -> tuple[int, int]:
        source, target = self.source, self.target
        stop = at if target.aligned else min(stop, at + self.limit - out - 8)
        while at < stop:
            code, size = utf8.decode(source.text, at)
            if source.marks[at] or busy.get(code):
                break
            store_word(target.text, out, load_word(source.text, at))
            store_word(target.marks, out, 0)
            at, out = at + size, out + size
        return at, out

    @device
    def copy_ascii(self, at: int, stop: int, out: int) -> tuple[int, int]:
        source, target = self.source, self.target
        stop = at if target.aligned else min(stop, at + self.limit - out)
        while at + 8 <= stop:
            ahead = load_word(source.text, at + 1) | source.text[at]
            if ahead & ~0x7F7F7F7F7F7F7F7F or load_word(source.marks, at):
                break
            store_word(target.text, out, load_word(source.text, at))
            store_word(target.marks, out, 0)
            at, out = at + 8, out + 8
        return at, out


class PlainRuns(NamedTuple):
    ascii_map: U8
    space_marks: U8  # One byte: the marks that stop a space from being plain.

    @device
    def lanes(self, changed: Any, source: Stream, at: int) -> int:
        """A bit for each plain byte. `changed` is the text, put through `ascii_map`."""
        text, marks = load_lanes(source.text, at), load_lanes(source.marks, at)
        not_space = pick(text, text & ~0x20, 1)
        return set_lanes(changed) & ~set_lanes(pick(not_space, marks, marks & self.space_marks[0]))

    @device
    def find(self, source: Stream, at: int, length: int) -> int:
        while at < length:
            plain = self.lanes(translate(self.ascii_map, load_lanes(source.text, at)), source, at)
            for step in (1, 2, 4, _WORTHWHILE // 2):
                plain &= plain >> step
            if plain:
                return at + lowest_bit(plain)
            at += LANES - _WORTHWHILE + 1
        return length

    @device
    def rewrite(self, job: WordJob, at: int, out: int) -> tuple[int, int]:
        """It stops at the last ROW byte, if not before."""
        source, target = job.source, job.target
        if not self.lanes(translate(self.ascii_map, load_lanes(source.text, at - 1)), source, at - 1) & 1:
            return at, out
        while out + LANES <= job.limit:
            changed = translate(self.ascii_map, load_lanes(source.text, at))
            store_lanes(target.text, out, changed)
            store_lanes(target.marks, out, load_lanes(source.marks, at))
            plain = self.lanes(changed, source, at)
            if plain != low_bits(LANES):
                size = max(lowest_bit(~plain) - 1, 0)
                return at + size, out + size
            at, out = at + LANES - 1, out + LANES - 1
        return at, out


@Kernel
def rewrite_stream(
    item: int, rule: Any, runs: PlainRuns, unchanged: Unchanged, source: Stream, target: Stream
) -> None:
    job, length, at, out = WordJob(source, target, target.capacity, unchanged), source.length(), 0, 0
    while at < length:
        plain = length if source.aligned else runs.find(source, at, length)
        at, out = run_rule(rule, job, at, next_restart(rule, source, min(plain + 1, length), length), out)
        if at < length:
            at, out = runs.rewrite(job, at, out)
    target.set_length(out)


def add_rewrite(program: Program, rule: Any, source: Stream, target: Stream) -> None:
    same = np.zeros(0x100, bool)
    if hasattr(rule, "shortcuts"):
        same = rule.shortcuts.numpy() == np.arange(0x100) << 8 | 1
    unchanged = Unchanged(table(same[:0x80], np.uint8), table(same[0x80:], np.uint8))
    ignores_starts = isinstance(rule, CharMap) and rule.busy_openings() != ALL
    runs = PlainRuns(rule.ascii_map, table([0xFF ^ START * ignores_starts], np.uint8))
    program.add(rewrite_stream, rule, runs, unchanged, source, target)
