"""Unicode normalisation for only the stretches of a text that it may change, which are few.

    text    c  a  f  e  ◌́  ␣  n  o  i  r          side stream    ROW  e  ◌́  ROW
                     ^^^^

This is the quick check of Unicode Standard Annex 15. A character is in doubt if the rules might
replace it or join it to the one before, or if it is a mark that is out of order. Its stretch
reaches, on both sides, to characters that have no kind at all. One kernel gathers the stretches
into a side stream, the usual rules rewrite that, and another kernel splices the results back.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok.backends.cpu.program import Program
from gputok.backends.cpu.rewrite import add_rewrite
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    I32,
    LANES,
    U8,
    device,
    load_lanes,
    low_bits,
    lowest_bit,
    outlined,
    set_lanes,
    store_lanes,
    translate,
    without_lowest_bit,
)
from gputok.stages import utf8
from gputok.stages.canonical import Compose, Reorder
from gputok.stages.char_map import CharMap
from gputok.stages.rewrite import leads_without
from gputok.stages.stream import ROW, ROW_BYTE, SKIP, Stream, new_stream
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.tensors import table
from gputok.unicode.tables import char_map

_CLASS = 0xFF  # The bits of a kind that hold the combining class. Any higher bit means doubt.
_REPLACED = 0x200


class QuickCheck(NamedTuple):
    kinds: CharTable  # 0 for all of ASCII.
    leads: U8  # By a first byte's low seven bits: whether it starts any character that has a kind.

    @device
    def kind_at(self, stream: Stream, at: int) -> int:
        return 0 if stream.marks[at] & SKIP else self.kinds.get(utf8.decode(stream.text, at)[0])

    @outlined
    def next_doubt(self, stream: Stream, at: int, length: int) -> int:
        """The first character in doubt from `at` on, or `length`."""
        last_end = last_kind = 0
        for block in range(at, length, LANES):
            text = load_lanes(stream.text, block)
            if not set_lanes(text & 0x80):
                continue
            leads = set_lanes(text & 0x80) & set_lanes(translate(self.leads, text & 0x7F))
            leads &= ~set_lanes(load_lanes(stream.marks, block) & SKIP) & low_bits(length - block)
            while leads:
                at, leads = block + lowest_bit(leads), without_lowest_bit(leads)
                code, size = utf8.decode(stream.text, at)
                kind = self.kinds.get(code)
                if (kind > _CLASS) | ((kind != 0) & (kind < last_kind) & (at == last_end)):
                    return at
                last_end, last_kind = at + size, kind
        return length


@outlined
def _copy(source: Stream, start: int, stop: int, target: Stream, out: int) -> int:
    """Returns where the copy ends. It writes nothing if that is beyond the target's capacity."""
    if out + stop - start <= target.capacity:
        at = start
        while at < stop:
            store_lanes(target.text, out + at - start, load_lanes(source.text, at))
            store_lanes(target.marks, out + at - start, load_lanes(source.marks, at))
            at += LANES
    return out + stop - start


@Kernel
def gather_doubts(item: int, check: QuickCheck, stream: Stream, side: Stream, bounds: I32) -> None:
    """Makes each stretch a row of `side`, and lists its start and end in `bounds`."""
    end = out = listed = 0
    while out < side.capacity:
        side.text[out], side.marks[out] = ROW_BYTE, ROW
        start = end = check.next_doubt(stream, end, stream.length())
        if start == stream.length():
            break
        while check.kind_at(stream, end):
            end += utf8.char_size(stream.text[end])
        while check.kind_at(stream, start) and not stream.marks[start - 1] & SKIP:
            start = utf8.char_start(stream.text, start - 1)
        bounds[listed], bounds[listed + 1] = start, end
        listed, out = listed + 2, _copy(stream, start, end, side, out + 1)
    side.set_length(out + 1)


@Kernel
def splice_doubts(item: int, side: Stream, bounds: I32, saved: Stream, stream: Stream) -> None:
    """Puts each row of `side` in the place of its stretch. The text from the first on waits in `saved`."""
    length = stream.length()
    if side.length() <= 1:  # There were no stretches, or else the run has failed.
        stream.size[0] = length * side.length()
        return
    at = out = bounds[0]
    _copy(stream, at, length, saved, at)
    row = listed = 0
    while row + 1 < side.length():
        row_end = row + 1
        while not side.marks[row_end] & SKIP:
            row_end += 1
        out = _copy(saved, at, bounds[listed], stream, out)
        out = _copy(side, row + 1, row_end, stream, out)
        at, listed, row = bounds[listed + 1], listed + 2, row_end
    stream.set_length(_copy(saved, at, length, stream, out))


class CheckedRules(NamedTuple):
    """Rewriting rules that leave alone whatever passes the check."""

    check: QuickCheck
    rules: tuple[Any, ...]

    def add_to(self, program: Program, stream: Stream) -> None:
        """They rewrite the stream in place."""
        side, spare = (new_stream(program.buffer, stream.capacity, stream.state, False) for _ in range(2))
        bounds = program.buffer(stream.capacity + 2, torch.int32)
        program.add(gather_doubts, self.check, stream, side, bounds)
        for rule in self.rules:
            add_rewrite(program, rule, side, spare)
            side, spare = spare, side
        program.add(splice_doubts, side, bounds, spare, stream)


def checked_rules(stages: Sequence[Any]) -> CheckedRules | None:
    """The first stages, if they are NFC or NFKC, or put marks in order."""
    if list(map(type, stages[:3])) == [CharMap, Reorder, Compose]:
        check = _composition_check(stages[0], stages[2])
        return check and CheckedRules(check, tuple(stages[:3]))
    return CheckedRules(_order_check(stages[0]), (stages[0],)) if isinstance(stages[0], Reorder) else None


@functools.lru_cache(maxsize=8)
def _order_check(reorder: Reorder) -> QuickCheck:
    return _build_check(reorder.properties.expanded() & _CLASS)


@functools.lru_cache(maxsize=8)
def _composition_check(decompose: CharMap, compose: Compose) -> QuickCheck | None:
    """None if an earlier step, fused with the decomposition, adds a prefix or changes ASCII."""
    entries, kinds = decompose.entries.expanded(), compose.properties.expanded()
    offsets, texts = decompose.offsets.tolist(), decompose.texts.numpy().tobytes()
    if offsets[1] or entries[:0x80].any():
        return None
    # A composite comes back as it was, if it is only decomposed and its parts join nothing before it.
    composites = compose.composed.numpy()
    for code, entry in zip(composites.tolist(), entries[composites].tolist()):
        parts = char_map("canonical").get(code, chr(code))
        if texts[offsets[entry] : offsets[entry + 1]] == parts.encode() and not kinds[ord(parts[0])]:
            entries[code] = 0
    kinds[entries != 0] |= _REPLACED
    return _build_check(kinds)


def _build_check(kinds: np.ndarray) -> QuickCheck:
    leads = np.zeros(0x100, bool)
    leads[0xC2:0xF5] = True
    leads[leads_without(kinds != 0)] = False
    return QuickCheck(build_char_table(kinds), table(leads[0x80:], np.uint8))
