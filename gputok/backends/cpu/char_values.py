"""Reads a character table back, for the tables that the CPU derives from others."""

import numpy as np

from gputok.structures.char_table import CharTable
from gputok.unicode.charset import CODE_POINTS


def values_of(chars: CharTable) -> np.ndarray:
    """A new array of every code point's value."""
    size = CODE_POINTS // len(chars.blocks)
    return chars.values.numpy().reshape(-1, size)[chars.blocks.numpy() // size].ravel()
