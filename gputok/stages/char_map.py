"""Replaces each character by some text, and may put a prefix before each piece."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, U8, device, load_word, low_bits
from gputok.spec import Prepend
from gputok.stages import utf8
from gputok.stages.quick_check import (
    ALL_OPENINGS,
    ALWAYS_CHANGES,
    NO_OPENINGS,
    OPENINGS_BUT_SPACES,
    TOP,
    QuickCheck,
    build_quick_check,
)
from gputok.stages.rewrite import Job, put_text
from gputok.stages.stream import ORIGIN, SKIP, START, Stream
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.tensors import byte_table, ends_of, table
from gputok.unicode.charset import CODE_POINTS

UNCHANGED = 0  # Entry 0 is the prefix, which no character maps to.


class CharMap(NamedTuple):
    entries: CharTable
    offsets: I32  # Entry k is texts[offsets[k] : offsets[k + 1]].
    texts: U8
    unless_present: int
    first_only: int

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        return True

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        source = job.source
        prefixed = self.offsets[1] > 0 and source.opens_piece(at)
        while at < stop and not source.marks[at] & SKIP:
            code, size = utf8.decode(source.text, at)
            entry, mark = self.entries.get(code), source.inherited(at)
            if (prefixed or mark & START) and self.wants_prefix(source, at, entry):
                out = put_text(job, out, self.texts, 0, self.offsets[1], mark, at)
                mark &= ~START
            if entry == UNCHANGED:
                out = job.put(out, load_word(source.text, at), size, mark, at)
            else:
                start, end = self.offsets[entry], self.offsets[entry + 1]
                out = put_text(job, out, self.texts, start, end, mark, at)
            at, prefixed = at + size, False
        return at, out

    @device
    def wants_prefix(self, source: Stream, at: int, entry: int) -> bool:
        size = self.offsets[1]
        if size == 0 or (self.first_only and not source.marks[at] & ORIGIN):
            return False
        first = load_word(self.texts, self.offsets[entry]) if entry else load_word(source.text, at)
        return not self.unless_present or (first ^ load_word(self.texts, 0)) & low_bits(8 * size) != 0

    def text_of(self, entry: int) -> str:
        return self.texts.numpy()[slice(*self.offsets.numpy()[entry : entry + 2])].tobytes().decode()

    def quick_check(self) -> QuickCheck:
        entries, prefix = self.entries.expanded(), self.text_of(0)
        replacements = {byte: self.text_of(entry) for byte, entry in enumerate(entries[:0x80]) if entry}
        openings = ALL_OPENINGS if prefix else NO_OPENINGS
        if self.unless_present and prefix == " " == replacements.get(ord(" "), " "):
            openings = OPENINGS_BUT_SPACES
        tolerances = np.where(entries == UNCHANGED, TOP, ALWAYS_CHANGES)
        tolerances[:0x80] = TOP
        return build_quick_check(tolerances, replacements=replacements, openings=openings)


def build_char_map(mapping: Mapping[int, str], prefix: Prepend | None) -> CharMap:
    """With a prefix, no character may map to nothing; `unless_present` needs a one-character one."""
    prefix = prefix or Prepend("")
    distinct = {text: entry for entry, text in enumerate(dict.fromkeys(mapping.values()), 1)}
    entries = np.full(CODE_POINTS, UNCHANGED, np.int32)
    entries[list(mapping)] = [distinct[text] for text in mapping.values()]
    texts = [text.encode() for text in (prefix.text, *distinct)]
    return CharMap(
        entries=build_char_table(entries),
        offsets=table(ends_of([len(text) for text in texts])),
        texts=byte_table(b"".join(texts)),
        unless_present=prefix.unless_present,
        first_only=prefix.first_only,
    )


def compose_maps(first: Mapping[int, str], second: Mapping[int, str]) -> dict[int, str]:
    return {**second, **{code: text.translate(second) for code, text in first.items()}}


def map_growth(mapping: Mapping[int, str]) -> float:
    """The most that one byte can become."""
    ratios = (len(text.encode()) / len(chr(code).encode()) for code, text in mapping.items() if text)
    return max(max(ratios, default=1), 1)
