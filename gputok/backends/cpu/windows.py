"""Merges a very long piece a window at a time, so that the work stays in the cache.

    first window     | aa | ab | ba | b…
    second window              | ba | bb | a …          it starts at the last token that was kept

Tokens are what merging the whole would give, if every two neighbours are what merging those two
alone would give: no merge can then be the first to cross a boundary. Neighbours within one window
always are. So the result is exact if each window begins with the token that it overlaps.
"""

from gputok.models.merging import Merges
from gputok.models.model import Scratch
from gputok.runtime.language import device

WINDOW = 4096  # Symbols.
_MARGIN = 384  # Tokens that end so near a window's end may be shaped by it, and are not kept.
FAILED = -1


@device
def merge_in_windows(merges: Merges, window: Scratch, scratch: Scratch, base: int, count: int) -> int:
    """Like `Merges.merge_long`. If two windows disagree, it gives FAILED, and the symbols are lost."""
    at = out = overlap_end = 0
    while True:
        stop = min(at + WINDOW, count)
        for k in range(at, stop):
            window.push(k - at, scratch.ids[base + k], k + 1)
        kept = merges.merge_long(window, 0, stop - at)
        if at and window.ends[0] != overlap_end:
            return FAILED
        if stop < count:
            kept -= 1
            while kept and window.ends[kept] > stop - _MARGIN:
                kept -= 1
            if kept == 0:
                return FAILED
            overlap_end = window.ends[kept]
        for k in range(kept):
            scratch.push(base + out + k, window.ids[k], scratch.ends[base + window.ends[k] - 1])
        at, out = window.ends[kept - 1], out + kept
        if stop == count:
            return out
