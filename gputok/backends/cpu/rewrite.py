"""Runs a rewriting rule on the CPU. The rule gets only what may change, and vectors copy the rest.

text        T  h  e  ␣  c  a  f  e  ◌́  ␣  i  s  ␣  o  p  e  n
may change                          ^
            copied···············rule··copied·················
"""

from typing import NamedTuple

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    LANES,
    U8,
    block_between,
    block_has,
    device,
    load_lanes,
    low_bits,
    lowest_bit,
    outlined,
    pick,
    set_lanes,
    shift_right,
    store_lanes,
    store_word,
    translate,
    without_lowest_bit,
)
from gputok.stages import utf8
from gputok.stages.quick_check import (
    CHANGES,
    INFLUENTIAL,
    OPENINGS_BUT_SPACES,
    SENSITIVE,
    QuickCheck,
    may_change,
)
from gputok.stages.rewrite import Rule, is_restart, next_restart, run_rule
from gputok.stages.stream import EXTENTS, SKIP, START, Stream

LAGS = EXTENTS + 1  # A word of a run's state: set if the origins of some piece lag behind.
_ORIGINS_AT_ONCE = LANES // 4


class WordJob(NamedTuple):
    """A `Job` that stores whole words, and lets the next store overwrite what was too much."""

    source: Stream
    target: Stream
    limit: int

    @device
    def put(self, out: int, word: int, size: int, mark: int, origin: int) -> int:
        target = self.target
        if out <= self.limit:  # What goes beyond that lands in the buffers' slack.
            store_word(target.text, out, word)
            store_word(target.marks, out, mark)
            if target.has_origins:
                twice = self.source.origin[origin] * 0x1_0000_0001
                store_word(target.origin, out, twice)
                store_word(target.origin, out + 2, twice)
        return out + size

    @device
    def note_lag(self) -> None:
        self.source.state[LAGS] = 1


@device
def _flags(table: U8, text: U8, block: int, top_bit: int) -> tuple[int, int, int]:
    """Masks of CHANGES, SENSITIVE and INFLUENTIAL in a block, from a table by each byte's low seven bits."""
    changes = sensitive = influential = 0
    for lane in range(0, BLOCK, LANES):
        flags = translate(table, load_lanes(text, block + lane) & (0xFF ^ top_bit))
        changes |= set_lanes(flags & CHANGES) << lane
        sensitive |= set_lanes(flags & SENSITIVE) << lane
        influential |= set_lanes(flags & INFLUENTIAL) << lane
    return changes, sensitive, influential


@device
def _changes_in(check: QuickCheck, source: Stream, block: int) -> int:
    """A bit for the first byte of each character in a block that may change."""
    text, marks = source.text, source.marks
    others, skipped = block_has(text, block, 0x80), block_has(marks, block, SKIP)
    is_text = ~skipped & low_bits(source.length() - block)
    openings = block_has(marks, block, START) | (skipped << 1) | (marks[max(block - 1, 0)] & SKIP != 0)
    changes = block_has(marks, block, check.changing_marks)
    candidates = 0  # These may change after some characters, so the one before is looked up.
    if check.checks_ascii:
        certain, sensitive, influential = _flags(check.ascii_flags, text, block, 0)
        changes, candidates = changes | certain, sensitive & (((influential | others) << 1) | 1)
    if others & is_text:
        certain, sensitive, _ = _flags(check.lead_flags, text, block, 0x80)
        changes, sensitive = changes | (certain & others), sensitive & others & is_text
        while sensitive:
            lane, sensitive = lowest_bit(sensitive), without_lowest_bit(sensitive)
            flags = check.char_flags.at(text, block + lane)
            changes, candidates = (
                changes | ((flags & CHANGES) << lane),
                candidates | ((flags // SENSITIVE) << lane),
            )
    candidates &= is_text & ~changes & ~openings
    while candidates:
        lane, candidates = lowest_bit(candidates), without_lowest_bit(candidates)
        before = check.values.get(utf8.decode(text, utf8.char_start(text, block + lane - 1))[0])
        changes |= int(may_change(before, check.values.get(utf8.decode(text, block + lane)[0]))) << lane
    if check.openings:
        spaces = block_between(text, block, 0x20, 0x20) if check.openings == OPENINGS_BUT_SPACES else 0
        changes |= openings & ~spaces
    if check.closings:  # Here the bit is on a character's last byte, which serves as well.
        ends = block_has(marks, block, SKIP | START)
        changes |= shift_right(ends, 1) | ((marks[block + BLOCK] & (SKIP | START) != 0) << (BLOCK - 1))
    return changes & is_text


@outlined
def _copy(check: QuickCheck, source: Stream, at: int, stop: int, target: Stream, out: int) -> int:
    """Returns where the copy ends. It writes nothing if that is beyond the target's capacity."""
    shift = out - at
    while at < stop and stop + shift <= target.capacity:
        text, marks = load_lanes(source.text, at), load_lanes(source.marks, at)
        if check.maps_ascii:
            text = pick((marks & SKIP) | (text & 0x80), text, translate(check.ascii_map, text))
        store_lanes(target.text, at + shift, text)
        store_lanes(target.marks, at + shift, pick(marks & SKIP, marks, marks & check.kept_marks))
        if target.has_origins:
            for k in range(0, LANES, _ORIGINS_AT_ONCE):
                store_lanes(target.origin, at + shift + k, load_lanes(source.origin, at + k))
        at += LANES
    return stop + shift


@Kernel
def rewrite_stream(
    item: int, rule: Rule, check: QuickCheck, source: Stream, target: Stream, in_place: int
) -> None:
    """With `in_place`, only the text from the first change on goes to `target`, and is then copied back."""
    job, length, done, out = WordJob(source, target, target.capacity), source.length(), 0, 0
    first = 0 if not in_place else length  # Where the text that is rewritten starts.
    for block in range(0, length, BLOCK):
        if (done >= block + BLOCK) | (check.passes_ascii and not block_has(source.text, block, 0x80)):
            continue
        changes = _changes_in(check, source, block) & ~low_bits(done - block)
        while changes:
            start = block + lowest_bit(changes)
            unchanged = ~(changes | block_between(source.text, block, 0x80, 0xBF)) & ~low_bits(start - block)
            stop = next_restart(rule, source, max(block + lowest_bit(unchanged), start + 1), length)
            while start > done and not is_restart(rule, source, start):
                start -= 1
            if start < first:
                first = done = out = start
            out = _copy(check, source, done, start, target, out)
            done, out = run_rule(rule, job, start, stop, out)
            changes &= ~low_bits(done - block)
    if not in_place:
        target.set_length(_copy(check, source, done, length, target, out))
    elif first < length:
        end = _copy(check, source, done, length, target, out)
        source.set_length(_copy(check, target, first, end, source, first))
