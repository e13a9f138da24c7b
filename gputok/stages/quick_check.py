"""How a rewriting rule says what it leaves unchanged, so that a back end can just copy most text.

It extends the quick check of Unicode Standard Annex 15. Each character has a tolerance and an
influence, and may change if its tolerance is less than the influence of the one before it. With
combining classes for both, that finds marks that are out of order:

    text         e    ◌́     ◌̣
    tolerance    TOP  230  220     the dot may change, since 220 < 230
    influence    0    230  220

A back end gives the rule each character that may change, from the restart before it to the restart
after. It copies the others, except that it puts ASCII through `ascii_map`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gputok.runtime.language import U8, device
from gputok.stages.stream import ALIGNMENT, START
from gputok.structures.char_table import CharTable, Utf8Table, build_char_table, build_utf8_table
from gputok.structures.tensors import table
from gputok.unicode.charset import CODE_POINTS

ALWAYS_CHANGES, TOP = -1, 255  # The least and the greatest tolerance. Influences are from 0 to TOP.
_INFLUENCE, _TOLERANCE = 8, 16  # A value is `tolerance | influence | what an ASCII byte becomes`.
NEUTRAL = TOP << _TOLERANCE  # The value of a character that neither changes nor changes another.
NO_OPENINGS, OPENINGS_BUT_SPACES, ALL_OPENINGS = range(3)  # Which first characters of pieces may change.
# What a byte tells of the character that it starts: it may change; it needs looking up; it has influence.
CHANGES, SENSITIVE, INFLUENTIAL = 1, 2, 4
# The first code point of each byte that starts a longer character, from 0xC2 on.
_LEAD_STARTS = [
    *range(0x80, 0x800, 0x40),
    0x800,
    *range(0x1000, 0x10001, 0x1000),
    *range(0x40000, 0x110000, 0x40000),
]
_MOSTLY = 0.9  # If this share of a first byte's characters change, none is looked up.


class QuickCheck(NamedTuple):
    values: CharTable
    ascii_map: U8
    ascii_flags: U8
    lead_flags: U8  # By the low seven bits of any other byte.
    char_flags: Utf8Table  # CHANGES or SENSITIVE, where the first byte leaves it open.
    maps_ascii: int  # Whether `ascii_map` changes any byte.
    checks_ascii: int  # Whether any ASCII character may change, apart from that.
    passes_ascii: int  # Whether none does, wherever it stands and however it is marked.
    openings: int
    closings: int  # Whether the last character of each piece may change.
    changing_marks: int  # A character with one of these may change.
    kept_marks: int  # Those that a copied character keeps.


@device
def may_change(before: int, value: int) -> bool:
    """From the values of the character before, and of this one."""
    return (value >> _TOLERANCE) < ((before >> _INFLUENCE) & TOP)


def build_quick_check(
    tolerances: np.ndarray | int = TOP,
    influences: np.ndarray | int = 0,
    replacements: Mapping[int, str] | None = None,
    *,
    openings: int = NO_OPENINGS,
    closings: bool = False,
    changing_marks: int = 0,
    kept_marks: int = ALIGNMENT | START,
) -> QuickCheck:
    """Both arrays are by code point. `replacements` tells what ASCII becomes, whatever stands around it."""
    values = np.zeros(CODE_POINTS, np.int32)
    values |= (tolerances << _TOLERANCE) | (influences << _INFLUENCE)
    for byte in range(0x80):
        text = (replacements or {}).get(byte, chr(byte))
        values[byte] |= (
            ord(text) if len(text) == 1 and text.isascii() else (ALWAYS_CHANGES << _TOLERANCE) | byte
        )
    flags = np.where(values < 0, CHANGES, SENSITIVE * (values < NEUTRAL))
    of_ascii, ascii_flags = values[:0x80], flags[:0x80]
    shares = np.add.reduceat(values < 0, _LEAD_STARTS, dtype=np.int32) / np.diff([*_LEAD_STARTS, CODE_POINTS])
    lead_flags = np.zeros(0x100, np.uint8)
    lead_flags[0xC2:0xF5] = np.where(
        shares >= _MOSTLY, CHANGES, SENSITIVE * (np.minimum.reduceat(values, _LEAD_STARTS) < NEUTRAL)
    )
    return QuickCheck(
        values=build_char_table(values),
        ascii_map=table(of_ascii & 0xFF, np.uint8),
        ascii_flags=table(ascii_flags | INFLUENTIAL * (((of_ascii >> _INFLUENCE) & TOP) > 0), np.uint8),
        lead_flags=table(lead_flags[0x80:], np.uint8),
        char_flags=build_utf8_table(flags),
        maps_ascii=bool((of_ascii & 0xFF != np.arange(0x80)).any()),
        checks_ascii=bool(ascii_flags.any()),
        passes_ascii=not (ascii_flags.any() or openings or closings or changing_marks),
        openings=openings,
        closings=closings,
        changing_marks=changing_marks,
        kept_marks=kept_marks,
    )
