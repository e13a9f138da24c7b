"""What every stage that changes the text has in common.

Such a stage is a rule: a NamedTuple of tables with an `ascii_map`, from `build_ascii_map`, and two
methods.

    restarts(source, at)        can work begin at this character, in the middle of a piece?
    rewrite(job, at, stop, out) writes what some text from `at` becomes; returns the new at, out

A back end may divide the text at any restarts, and give each part to another thread. A rule that
changes little may also have `traits()`, by which a back end can tell what it would leave alone.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from gputok.runtime.language import I64, U8, device
from gputok.stages import utf8
from gputok.stages.stream import NOTE_A, SKIP, START, Stream
from gputok.structures.char_table import CharTable
from gputok.structures.tensors import table

INSERTED = NOTE_A  # On each character but the first of what one character or key became.
SLOW = 0  # In a shortcut table: this byte needs the rule's full attention.
ASCII_KEPT = {byte: chr(byte) for byte in range(128)}


class Job(Protocol):
    """What a rule writes with. Each back end has its own.

    The last three methods are fast paths. Each goes as far as it likes, perhaps nowhere, and
    returns the new `at` and `out`.
    """

    @property
    def source(self) -> Stream: ...

    @property
    def target(self) -> Stream: ...

    @property
    def limit(self) -> int:
        """Output from here on is counted, but not written."""

    def put(self, out: int, word: int, size: int, mark: int, origin: int) -> int:
        """Writes up to four bytes, aligned with the source's byte at `origin`. Returns their end."""

    def take_shortcuts(self, shortcuts: I64, at: int, stop: int, out: int) -> tuple[int, int]:
        """Rewrites unmarked bytes for as long as each has a shortcut: `bytes << 8 | size`."""

    def copy_unchanged(self, busy: CharTable, at: int, stop: int, out: int) -> tuple[int, int]:
        """Copies unmarked characters for as long as their value in `busy` is 0."""

    def copy_ascii(self, at: int, stop: int, out: int) -> tuple[int, int]:
        """Copies unmarked ASCII, but not the last character of such a run."""


@device
def put_char(job: Job, out: int, at: int, mark: int, origin: int) -> int:
    """Copies a character of the source."""
    word, size = utf8.char_word(job.source.text, at)
    return job.put(out, word, size, mark, origin)


@device
def put_text(job: Job, out: int, text: U8, start: int, stop: int, mark: int, origin: int) -> int:
    """Writes characters that all stand for one of the source."""
    if out >= job.limit:
        return out + stop - start
    while start < stop:
        word, size = utf8.char_word(text, start)
        out = job.put(out, word, size, mark, origin)
        start, mark = start + size, mark & ~START | INSERTED
    return out


def build_shortcuts(replacements: dict[int, str], kept_leads: Iterable[int] = ()) -> torch.Tensor:
    """The table for `Job.take_shortcuts`: from ASCII, and the first bytes of characters that never change."""
    shortcuts = [SLOW] * 256
    for byte in (*range(0x80, 0xC0), *kept_leads):
        shortcuts[byte] = byte << 8 | 1
    for byte, text in replacements.items():
        if len(text) == 1:
            shortcuts[byte] = int.from_bytes(text.encode(), "little") << 8 | len(text.encode())
    return table(shortcuts, np.int64)


def build_ascii_map(replacements: Mapping[int, str]) -> torch.Tensor:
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
