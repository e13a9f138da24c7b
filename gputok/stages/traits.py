"""A quick way to tell that a rewriting rule would leave some text as it is, or map it byte for byte.

Each character has a `guard` and a `pull`. It is busy if its guard is less than the pull of the
character before it. With Unicode's combining classes for both, that finds marks out of order:

    text     e    ◌́     ◌̣
    guard    TOP  230  220     the dot is busy, since 220 < 230
    pull     0    230  220

A guard of ALWAYS_BUSY is less than any pull. Text with no busy character needs no rule.
"""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import device
from gputok.structures.char_table import CharTable, build_char_table

ALWAYS_BUSY, TOP = -1, 255
_PULL, _GUARD = 8, 16  # A value is `guard << _GUARD | pull << _PULL | what an ASCII byte becomes`.
NEUTRAL = TOP << _GUARD
NONE, UNLESS_SPACE, ALL = range(3)  # Which of the characters that open a piece are busy.


class Traits(NamedTuple):
    values: CharTable
    kept_marks: int  # Those that a character keeps.
    busy_openings: int


@device
def is_busy(before: int, value: int) -> bool:
    return value >> _GUARD < before >> _PULL & TOP


def build_traits(
    guards: np.ndarray,
    pulls: np.ndarray,
    kept_marks: int,
    replacements: dict[int, str] | None = None,
    busy_openings: int = NONE,
) -> Traits | None:
    """`replacements` tells what ASCII becomes. None if spaces are busy, since then nearly all text is."""
    values = guards.astype(np.int32) << _GUARD | pulls << _PULL
    for byte in range(128):
        text = (replacements or {}).get(byte, chr(byte))
        is_mapped = len(text) == 1 and text.isascii()
        values[byte] |= ord(text) if is_mapped else ALWAYS_BUSY << _GUARD
    if values[ord(" ")] < 0:
        return None
    return Traits(build_char_table(values), kept_marks, busy_openings)
