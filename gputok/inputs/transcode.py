"""Writes host rows as UTF-8."""

import numpy as np

from gputok.inputs.rows import ADDRESS, COUNT, ENTRY, UTF8, WIDTH, HostRows
from gputok.runtime.language import I64, U8, Ints, device, host_memory, load_word, local_ints, store_word
from gputok.stages import utf8

_RUN = 16  # Units that make two words of ASCII.


@device
def _narrowed(word: int, width: int) -> int:
    """The low byte of each unit in a word of ASCII units, side by side."""
    if width == 4:
        return (word | word >> 24) & 0xFFFF
    if width == 2:
        word = (word | word >> 8) & 0x0000FFFF0000FFFF
        return (word | word >> 16) & 0xFFFFFFFF
    return word


@device
def _write_units(units: Ints, width: int, count: int, text: U8, out: int) -> int:
    """Returns where the bytes end, or -1 at a lone surrogate. Never writes beyond that end."""
    at, broken, words, sizes = 0, False, local_ints(), local_ints()
    in_word = 8 // width
    ascii_bits = 0x7F0000007F if width == 4 else 0x7F007F007F007F if width == 2 else 0x7F7F7F7F7F7F7F7F
    while at + _RUN + 8 <= count:
        widest = low = high = 0
        for k in range(width):
            first, second = load_word(units, at + k * in_word), load_word(units, at + 8 + k * in_word)
            widest |= first | second
            low |= _narrowed(first, width) << 8 * in_word * k
            high |= _narrowed(second, width) << 8 * in_word * k
        if not widest & ~ascii_bits:
            store_word(text, out, low)
            store_word(text, out + 8, high)
            at, out = at + _RUN, out + _RUN
            continue
        run = min(2 * _RUN, count - 8 - at)
        for k in range(run):  # No step depends on the last, so this loop becomes vectors.
            words[k], sizes[k] = utf8.encode(units[at + k])
            broken |= units[at + k] >> 11 == 0x1B
        for k in range(run):
            store_word(text, out, words[k])
            out += sizes[k]
        at += run
    while at < count:
        word, size = utf8.encode(units[at])
        for k in range(size):
            text[out + k] = word >> 8 * k
        at, out, broken = at + 1, out + size, broken | (units[at] >> 11 == 0x1B)
    return -1 if broken else out


@device
def write_row(table: I64, row: int, text: U8, out: int) -> int:
    """Returns where the row's bytes end, or -1 if it is not Unicode."""
    address, count, width = (
        table[ENTRY * row + ADDRESS],
        table[ENTRY * row + COUNT],
        table[ENTRY * row + WIDTH],
    )
    if width == 4:
        return _write_units(host_memory(address, 4), 4, count, text, out)
    if width == 2:
        return _write_units(host_memory(address, 2), 2, count, text, out)
    data = host_memory(address, 1)
    if width == 1:
        return _write_units(data, 1, count, text, out)
    for k in range(count):
        text[out + k] = data[k]
    return -1 if width == UTF8 and not utf8.is_valid(text, out, out + count, out + count) else out + count


def most_bytes(rows: HostRows, first: int, stop: int) -> int:
    """A bound on the size of a stream of these rows."""
    entries = rows.entries()[first:stop]
    widths = entries[:, WIDTH]
    return int(entries[:, COUNT] @ np.clip(widths + 1, 1, 4)) + len(entries) + 1
