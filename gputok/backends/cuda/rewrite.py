"""Runs a rewriting rule on CUDA, in two launches: one counts the output, and one writes it.

A thread takes four bytes, so that a warp's reads and writes each fall within a line or two of
memory. It does everything from the first restart among them to the next thread's.
"""

from typing import Any, NamedTuple

from gputok.backends.cuda.state import PEAK
from gputok.backends.cuda.sums import Sums
from gputok.backends.cuda.tiles import THREADS
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, device
from gputok.runtime.warp import WARP, warp_prefix
from gputok.stages.rewrite import next_restart, run_rule
from gputok.stages.stream import Stream
from gputok.structures.char_table import CharTable

SHARE = 4  # Bytes for each thread.


class ByteJob(NamedTuple):
    """A `Job` that never writes a byte too many, since the next is another thread's."""

    source: Stream
    target: Stream
    limit: int

    @device
    def put(self, out: int, word: int, size: int, mark: int, origin: int) -> int:
        target = self.target
        if self.limit and out + size <= self.limit:
            for k in range(4):
                if k >= size:
                    break
                target.text[out + k], target.marks[out + k] = word >> 8 * k, mark if k == 0 else 0
            for at in range(out, out + size if target.aligned else out):
                target.origin[at] = self.source.origin[origin]
        return out + size

    # A fast path that only some lanes take would make a warp slower, so there are none.

    @device
    def take_shortcuts(self, shortcuts: I64, at: int, stop: int, out: int) -> tuple[int, int]:
        return at, out

    @device
    def copy_unchanged(self, busy: CharTable, at: int, stop: int, out: int) -> tuple[int, int]:
        return at, out

    @device
    def copy_ascii(self, at: int, stop: int, out: int) -> tuple[int, int]:
        return at, out


@device
def _rewrite_share(item: int, rule: Any, job: ByteJob, out: int) -> int:
    length = job.source.length()
    stop = min((item + 1) * SHARE, length)
    at = next_restart(rule, job.source, item * SHARE, stop)
    end = next_restart(rule, job.source, stop, length) if at < stop else at
    return run_rule(rule, job, at, end, out)[1]


@Kernel
def count_rewrite(item: int, rule: Any, source: Stream, sums: Sums, starts: I32) -> None:
    """Leaves in `starts` where each thread's output starts within its block's."""
    if (item & -THREADS) * SHARE >= source.length():
        return
    size = min(_rewrite_share(item, rule, ByteJob(source, source, 0), 0), source.capacity + 1)
    through = warp_prefix(size, item & WARP - 1)
    starts[item] = sums.add(item, through) + through - size


@Kernel
def write_rewrite(item: int, rule: Any, source: Stream, target: Stream, sums: Sums, starts: I32) -> None:
    length = source.length()
    if item == 0 and length == 0:
        target.set_length(0)
    if (item & -THREADS) * SHARE >= length:
        return
    start = sums.before_block(item) + (starts[item] & 0xFFFFFFFF)
    end = _rewrite_share(item, rule, ByteJob(source, target, target.capacity), start)
    if item == (length - 1) // SHARE:
        target.state[PEAK] = max(target.state[PEAK], end)
        target.set_length(end)
