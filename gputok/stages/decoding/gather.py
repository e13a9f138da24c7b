"""Decoding by copying: a table has each id's bytes, for each place that the id can have in a row.

    entry    | where its bytes start in `data`: 32 bits | how many: 24 bits | flags: 8 bits |

Most tokens are whole characters, and are copied as they are. The others are PARTIAL. A PARTIAL token
and those that CONTINUE it make a run, which is the only place where the text can fail to be UTF-8:

    tokens   "caf"   C3    A9    E4 BD   "!"
    runs             └───────┘   └───┘
    text     "caf"   "é"         U+FFFD  "!"
"""

import functools
from typing import NamedTuple

import numpy as np
import torch

from gputok.errors import UnsupportedError
from gputok.limits import IGNORED_ID, MAX_STREAM_BYTES
from gputok.runtime.language import I64, U8, device
from gputok.structures.tensors import byte_table, table

IGNORED = 0x01  # -100, or a cell that is masked.
SPECIAL = 0x02
UNKNOWN = 0x04
PARTIAL = 0x08
CONTINUES = 0x10  # With PARTIAL: it belongs to the run before it, if there is one.
STAYS_FIRST = 0x20  # It has no text at the start of a row, and the next token counts as the first too.
ODD_SIZE = 0x40  # It is empty, or longer than SHORT.
SHORT = 16
_MOST_BYTES = (1 << 24) - 1

# What becomes one U+FFFD where the bytes are not UTF-8.
EACH_FRAGMENT = 0  # As much of a character as is right, as in Python, Rust and the ByteLevel decoder.
EACH_BYTE = 1  # As in sentencepiece.
EACH_TOKEN_OF_RUN = 2  # As in the ByteFallback decoder, where one bad byte spoils the whole run.
_REPLACEMENT, _REPLACEMENT_SIZE = int.from_bytes("\ufffd".encode(), "little"), 3
_ACCEPT, _REJECT = 0, 1


class TokenTable(NamedTuple):
    entries: I64  # For each place: an entry for each id, then one for unknown ids, and one for ignored ones.
    data: U8
    utf8: U8  # [state, byte]: the next state of an automaton that checks UTF-8.
    size: int  # The number of ids.
    # How far on an id's entry is if it is the first of its row, and if it is the last. They add up.
    first_shift: int
    last_shift: int
    replaces: int  # EACH_FRAGMENT, EACH_BYTE or EACH_TOKEN_OF_RUN.


class IdRows(NamedTuple):
    """Row k is the cells from `offsets[k]` up to `offsets[k + 1]`."""

    ids: I64
    offsets: I64
    mask: U8  # If `has_mask`: zero for each cell that is padding.
    has_mask: int
    rows: int
    cells: int


class IdRow(NamedTuple):
    """The cells of a row's first token and of its last."""

    first: int
    last: int


class Sink(NamedTuple):
    """Where text goes. Bytes from `limit` on are counted, but not written."""

    text: U8
    limit: int
    sizes: I64  # If `has_sizes`: the bytes that each cell gave, after a zero.
    has_sizes: int

    @device
    def put(self, out: int, byte: int) -> int:
        if out < self.limit:
            self.text[out] = byte
        return out + 1

    @device
    def set_size(self, at: int, size: int) -> None:
        if self.has_sizes:
            self.sizes[at + 1] = size


@device
def start_of(entry: int) -> int:
    return entry >> 32


@device
def size_of(entry: int) -> int:
    return (entry >> 8) & _MOST_BYTES


class Gather(NamedTuple):
    """Rows of ids with their table."""

    table: TokenTable
    rows: IdRows
    skipped: int  # The flags of the entries that count as not being there.

    @device
    def _index(self, at: int) -> int:
        """Of a cell's entry in the middle of a row."""
        token, size = self.rows.ids[at], self.table.size
        if self.rows.has_mask and not self.rows.mask[at]:
            return size + 1
        return token if 0 <= token < size else size + (token == IGNORED_ID)

    @device
    def inner_entry(self, at: int) -> int:
        return self.table.entries[self._index(at)]

    @device
    def entry(self, row: IdRow, at: int) -> int:
        table = self.table
        shift = (table.first_shift if at <= row.first else 0) + (table.last_shift if at == row.last else 0)
        return table.entries[self._index(at) + shift]

    @device
    def can_be_first(self, at: int) -> bool:
        return (
            self.table.entries[self._index(at) + self.table.first_shift] & (self.skipped | STAYS_FIRST) == 0
        )

    @device
    def can_be_last(self, at: int) -> bool:
        return self.inner_entry(at) & self.skipped == 0

    @device
    def opens_run(self, row: IdRow, at: int, entry: int) -> bool:
        """For a PARTIAL token."""
        if entry & CONTINUES:
            for before in range(at - 1, row.first - 1, -1):
                entry = self.entry(row, before)
                if not entry & self.skipped:
                    return entry & PARTIAL == 0
        return True

    @device
    def next_in_run(self, row: IdRow, at: int) -> tuple[int, int]:
        """The cell and the entry of the token that continues this one. The entry is 0 if there is none."""
        while at < row.last:
            at += 1
            entry = self.entry(row, at)
            if not entry & self.skipped:
                return at, (entry if entry & CONTINUES else 0)
        return at + 1, 0

    @device
    def is_valid_run(self, row: IdRow, at: int, entry: int) -> bool:
        table, state = self.table, _ACCEPT
        while entry:
            for k in range(start_of(entry), start_of(entry) + size_of(entry)):
                state = table.utf8[(state << 8) | table.data[k]]
            at, entry = self.next_in_run(row, at)
        return state == _ACCEPT

    @device
    def write_run(self, row: IdRow, at: int, entry: int, sink: Sink, out: int) -> tuple[int, int]:
        """Writes a run with its faults replaced. Returns the cell after it, and the end of its text.

        Tokens that share a faulty fragment share the bytes of its U+FFFD, so that each has some text.
        """
        table, is_valid, done, size = self.table, True, 0, 0
        is_spoilt = table.replaces == EACH_TOKEN_OF_RUN and not self.is_valid_run(row, at, entry)
        while entry:
            before = out
            for k in range(1 if is_spoilt else size_of(entry)):
                if done == size:
                    size, is_valid = (1, False) if is_spoilt else self._char_at(row, at, entry, k)
                    done = 0
                done += 1
                if is_valid:
                    out = sink.put(out, table.data[start_of(entry) + k])
                    continue
                for byte in range(done - 1, _REPLACEMENT_SIZE if done == size else done):
                    out = sink.put(out, _REPLACEMENT >> (8 * byte))
            sink.set_size(at, out - before)
            at, entry = self.next_in_run(row, at)
        return at, out

    @device
    def _char_at(self, row: IdRow, at: int, entry: int, k: int) -> tuple[int, bool]:
        """From a token's byte k on: the size of a character, and True; or of a fault, and False."""
        table, state, size = self.table, _ACCEPT, 0
        while entry:
            if k == size_of(entry):
                (at, entry), k = self.next_in_run(row, at), 0
                continue
            state = table.utf8[(state << 8) | table.data[start_of(entry) + k]]
            if state == _REJECT:
                break
            k, size = k + 1, size + 1
            if state == _ACCEPT:
                return size, True
        return (max(size, 1) if table.replaces == EACH_FRAGMENT else 1), False


class Spelling(NamedTuple):
    """The bytes of every id in one place, end to end."""

    data: np.ndarray
    sizes: np.ndarray
    flags: np.ndarray


def build_token_table(places: list[Spelling], has_first: bool, replaces: int) -> TokenTable:
    """`places` are those that differ, in the order: inner, first, last, and first and last at once."""
    size = len(places[0].sizes)
    sizes = np.concatenate([np.append(place.sizes, [0, 0]) for place in places])
    flags = np.concatenate([np.append(place.flags, [UNKNOWN, IGNORED]) for place in places])
    if sizes.max() > _MOST_BYTES or sizes.sum() > MAX_STREAM_BYTES:
        raise UnsupportedError("The decoder makes a token longer than 16 MiB, or all longer than 2 GiB.")
    flags |= ODD_SIZE * ((sizes == 0) | (sizes > SHORT))
    return TokenTable(
        entries=table(((sizes.cumsum() - sizes) << 32) | (sizes << 8) | flags, np.int64),
        data=byte_table(b"".join(place.data.tobytes() for place in places) + bytes(SHORT)),
        utf8=_utf8_automaton(),
        size=size,
        first_shift=(size + 2) * has_first,
        last_shift=(size + 2) * (1 + has_first) * (len(places) > 1 + has_first),
        replaces=replaces,
    )


@functools.cache
def _utf8_automaton() -> torch.Tensor:
    """The standard's table of well-formed sequences. A state says which bytes may come next."""
    one_more, two_more, three_more, after_e0, after_ed, after_f0, after_f4 = range(2, 9)
    states = np.full((9, 256), _REJECT)
    for state, low, high, following in (
        (_ACCEPT, 0x00, 0x7F, _ACCEPT),
        (_ACCEPT, 0xC2, 0xDF, one_more),
        (_ACCEPT, 0xE1, 0xEF, two_more),
        (_ACCEPT, 0xF1, 0xF3, three_more),
        (_ACCEPT, 0xE0, 0xE0, after_e0),
        (_ACCEPT, 0xED, 0xED, after_ed),
        (_ACCEPT, 0xF0, 0xF0, after_f0),
        (_ACCEPT, 0xF4, 0xF4, after_f4),
        (one_more, 0x80, 0xBF, _ACCEPT),
        (two_more, 0x80, 0xBF, one_more),
        (three_more, 0x80, 0xBF, two_more),
        (after_e0, 0xA0, 0xBF, one_more),
        (after_ed, 0x80, 0x9F, one_more),
        (after_f0, 0x90, 0xBF, two_more),
        (after_f4, 0x80, 0x8F, two_more),
    ):
        states[state, low : high + 1] = following
    return table(states, np.uint8)
