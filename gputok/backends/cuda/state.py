"""The words that describe a run, in device memory. The host reads them back at most once."""

from gputok.stages.stream import EXTENTS

SIZE_CLASSES = 9  # Of missed pieces: up to 8 bytes, up to 16, ... up to 1,024, and longer.

(
    MODE,  # How special tokens are treated.
    ROWS,
    PEAK,  # The longest that the stream was, or would have been if it had fitted.
    TOTAL,  # Tokens. This word and those after it start at zero.
    LONGEST,  # Tokens in the longest row.
    ARENA_USED,  # Cells that long pieces have asked for.
    ARENA_USED_AGAIN,  # The same, by the kernel that encodes some pieces a second time.
    LONG_RUN,  # Set if a rewrite gave up: see stages/long_runs.py.
    LAGS,  # Set if origins lag: see `ByGrapheme`.
    MISSES,  # The length of each size class's queue.
) = range(EXTENTS + 1, EXTENTS + 11)
STATE_WORDS = MISSES + SIZE_CLASSES
