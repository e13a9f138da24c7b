"""Writes host rows as UTF-8."""

import numpy as np

from gputok.inputs.rows import ADDRESS, COUNT, ENTRY, UTF8, WIDTH, HostRows
from gputok.runtime.language import (
    I64,
    LANES,
    U8,
    Ints,
    Lanes,
    count_bits,
    device,
    even_lanes,
    host_memory,
    load_lanes,
    local_ints,
    lowest_bit,
    odd_lanes,
    set_lanes,
    store_lanes,
    store_word,
)
from gputok.stages import utf8

_DENSE = 4  # With more characters than this beyond ASCII, a vector's worth is encoded all alike.


@device
def _low_bytes(units: Ints, width: int, at: int) -> tuple[Lanes, int]:
    """The low bytes of LANES units, and a bit for each unit that is not ASCII."""
    step = LANES // width
    low, high = load_lanes(units, at), load_lanes(units, at) & 0
    if width > 1:
        second = load_lanes(units, at + step)
        low, high = even_lanes(low, second), odd_lanes(low, second)
    if width > 2:
        third, fourth = load_lanes(units, at + 2 * step), load_lanes(units, at + 3 * step)
        later, later_high = even_lanes(third, fourth), odd_lanes(third, fourth)
        low, high = even_lanes(low, later), odd_lanes(low, later) | even_lanes(high, later_high)
    return low, set_lanes((low & 0x80) | high)


@device
def _write_units(units: Ints, width: int, count: int, text: U8, out: int) -> int:
    """Returns where the bytes end, or -1 at a lone surrogate. Never writes beyond that end."""
    at, broken, words, sizes = 0, False, local_ints(), local_ints()
    while at + LANES + 8 <= count:
        low, others = _low_bytes(units, width, at)
        store_lanes(text, out, low)
        if not others:
            at, out = at + LANES, out + LANES
            continue
        if count_bits(others) <= _DENSE:
            at, out = at + lowest_bit(others), out + lowest_bit(others)
            word, size = utf8.encode(units[at])
            store_word(text, out, word)
            at, out, broken = at + 1, out + size, broken | (units[at] >> 11 == 0x1B)
            continue
        run = min(LANES, count - 8 - at)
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
