"""The frame of every stage that changes the text: count, prefix sum, write.

A rule is a NamedTuple of tables with a `glides` table, from `build_glides`, and two methods:

    restarts(source, at)        can work begin at this character, in the middle of a piece?
    rewrite(job, at, stop, out) writes what some text from `at` becomes; returns the new at, out

A tile does everything from its first restart to the next tile's.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, U8, device, load_word, store_word
from gputok.runtime.schedule import Program
from gputok.stages import utf8
from gputok.stages.stream import ALIGNMENT, NOTE_A, OVERFLOW, SKIP, START, STATUS, Stream
from gputok.structures.char_table import CharTable
from gputok.structures.tensors import table

INSERTED = NOTE_A  # On each character but the first of what one character or key became.
SLOW = 0  # In a shortcut table: this byte needs the rule's full attention.
ASCII_KEPT = {byte: chr(byte) for byte in range(128)}


class Job(NamedTuple):
    source: Stream
    target: Stream
    limit: int  # Output from here on is counted, but not written.

    @device
    def put(self, out: int, word: int, size: int, mark: int, origin: int) -> int:
        """Writes up to eight bytes, aligned with the source byte at `origin`."""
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
    def put_char(self, out: int, at: int, mark: int, origin: int) -> int:
        """Copies a character of the source."""
        word, size = utf8.char_word(self.source.text, at)
        return self.put(out, word, size, mark, origin)

    @device
    def put_text(self, out: int, text: U8, start: int, stop: int, mark: int, origin: int) -> int:
        """Writes characters that all stand for one of the source."""
        while start < stop:
            word, size = utf8.char_word(text, start)
            out = self.put(out, word, size, mark, origin)
            start, mark = start + size, mark & ~START | INSERTED
        return out

    @device
    def inherited(self, at: int) -> int:
        return self.source.marks[at] & (ALIGNMENT | START)

    @device
    def hurry(self, shortcuts: I64, at: int, stop: int, out: int) -> tuple[int, int]:
        """Rewrites unmarked bytes for as long as each has a shortcut: `bytes << 8 | size`."""
        source, target = self.source, self.target
        stop = at if target.aligned else min(stop, at + (self.limit - out - 8 >> 2))
        while at < stop:
            shortcut = shortcuts[source.text[at]]
            if shortcut == SLOW or source.marks[at]:
                break
            store_word(target.text, out, shortcut >> 8)
            store_word(target.marks, out, 0)
            at, out = at + 1, out + (shortcut & 0xFF)
        while utf8.is_continuation(source.text[at]):  # It ran out of room within a character.
            at, out = at - 1, out - 1
        return at, out

    @device
    def copy_calm(self, busy: CharTable, at: int, stop: int, out: int) -> tuple[int, int]:
        """Copies unmarked characters for as long as their value in `busy` is 0."""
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
        """Copies unmarked ASCII, a word at a time, but not the last character of such a run."""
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


def build_shortcuts(replacements: dict[int, str], kept_leads: Iterable[int] = ()) -> torch.Tensor:
    """The table for `Job.hurry`: from ASCII, and the first bytes of characters that never change."""
    shortcuts = [SLOW] * 256
    for byte in (*range(0x80, 0xC0), *kept_leads):
        shortcuts[byte] = byte << 8 | 1
    for byte, text in replacements.items():
        if len(text) == 1:
            shortcuts[byte] = int.from_bytes(text.encode(), "little") << 8 | len(text.encode())
    return table(shortcuts, np.int64)


def build_glides(replacements: Mapping[int, str]) -> torch.Tensor:
    """What each ASCII byte becomes among others like it, if that is one ASCII byte; otherwise 0."""
    texts = (replacements.get(byte, "") for byte in range(128))
    return table([ord(text) if len(text) == 1 and text.isascii() else 0 for text in texts], np.uint8)


def leads_without(busy: np.ndarray) -> list[int]:
    """The first bytes that start no character with a nonzero value in `busy`."""
    starts = [
        *range(0x80, 0x800, 0x40),
        0x800,
        *range(0x1000, 0x10001, 0x1000),
        *range(0x40000, 0x110000, 0x40000),
    ]
    return (0xC2 + np.flatnonzero(~np.logical_or.reduceat(busy, starts))).tolist()


@device
def next_restart(rule: Any, source: Stream, at: int, stop: int) -> int:
    while at < stop and not source.marks[at] & SKIP and not source.opens_piece(at):
        if not utf8.is_continuation(source.text[at]) and rule.restarts(source, at):
            break
        at += 1
    return at


@device
def run_rule(rule: Any, job: Job, at: int, end: int, out: int) -> tuple[int, int]:
    """From one restart to another."""
    source = job.source
    while at < end:
        if source.marks[at] & SKIP:
            at, out = at + 1, job.put(out, source.text[at], 1, source.marks[at], at)
        else:
            at, out = rule.rewrite(job, at, end, out)
    return at, out


@device
def finish(target: Stream, size: int) -> None:
    target.size[0] = size
    if size > target.capacity:
        target.state[STATUS] = OVERFLOW


@Kernel
def rewrite(
    item: int, rule: Any, source: Stream, target: Stream, sums: I64, counts: I64, counting: int
) -> None:
    length = source.length()
    start, stop = source.bounds(item)
    at = next_restart(rule, source, start, stop)
    end = next_restart(rule, source, stop, length) if at < stop else at
    out, limit = (0, 0) if counting else (sums[item] - counts[item], min(target.capacity, sums[item]))
    out = run_rule(rule, Job(source, target, limit), at, end, out)[1]
    if counting:
        counts[item] = out
    elif start < stop == length:
        finish(target, out)


def add_rewrite(program: Program, rule: Any, source: Stream, target: Stream) -> None:
    sums, counts = (program.shared(name, source.tiles, torch.int64) for name in ("sums", "counts"))
    program.add(rewrite, source.tiles, rule, source, target, sums, counts, True)
    program.add_prefix_sum(counts, sums)
    program.add(rewrite, source.tiles, rule, source, target, sums, counts, False)
