"""Runs a rewriting rule on CUDA, in two launches: one counts the output, and one writes it.

A warp takes strips of 128 bytes. Most rules change little, so the first launch surveys the text
with the rule's traits, and a strip in which nothing is busy is just copied. In any other strip a
lane takes four bytes, so that the warp's accesses fall within a line or two of memory, and does
everything from the first restart among them to the next lane's.
"""

from typing import Any, NamedTuple

from gputok.backends.cuda.state import LONG_RUN, PEAK
from gputok.backends.cuda.sums import Sums
from gputok.backends.cuda.survey import STRIP
from gputok.backends.cuda.tiles import THREADS, WARPS
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, device
from gputok.runtime.warp import WARP, load_vector, relaxed, shuffle, store_vector, warp_prefix
from gputok.stages.rewrite import next_restart, run_rule
from gputok.stages.stream import Stream
from gputok.structures.char_table import CharTable

SHARE = STRIP // WARP  # Bytes for each lane.
_NOT_COPIED = -1


class Strips(NamedTuple):
    """What the first launch tells the second."""

    # [strip, 2]: where its output starts within its block's; and `start << 32 | stop` of the bytes
    # to copy, or _NOT_COPIED.
    notes: I64
    starts: I32  # [strip, lane]: where a lane's output starts within its strip's.
    per_warp: int  # Four, or one where the stream is too short to fill the device.
    longest_run: int  # A lane gives up if so many bytes have no restart. The stream's capacity means never.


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
                target.text[out + k], target.marks[out + k] = word >> (8 * k), mark if k == 0 else 0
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
def _rewrite_share(share: int, rule: Any, job: ByteJob, out: int, longest_run: int) -> int:
    """Returns the end of the output. A lane that gives up returns one that overflows the stream."""
    source = job.source
    stop = min((share + 1) * SHARE, source.length())
    at = next_restart(rule, source, share * SHARE, stop)
    end = next_restart(rule, source, stop, min(stop + longest_run, source.length())) if at < stop else at
    if end == stop + longest_run:
        relaxed(source.state)[LONG_RUN] = 1
        return source.capacity + 1
    return run_rule(rule, job, at, end, out)[1]


@Kernel
def count_rewrite(item: int, rule: Any, survey: Any, source: Stream, strips: Strips, sums: Sums) -> None:
    if item // THREADS * WARPS * strips.per_warp * STRIP >= source.length():
        return
    first, lane = item // WARP * strips.per_warp, item & (WARP - 1)
    quiet, border = survey.quiet_strips(rule, source, first * STRIP, strips.per_warp, lane)
    next_border, total, before = shuffle(border, lane + 1), 0, 0
    for k in range(strips.per_warp):
        before = total if lane == k else before
        if (quiet >> k) & 1:
            total += shuffle(next_border - border, k)
            continue
        share = (first + k) * WARP + lane
        size = _rewrite_share(share, rule, ByteJob(source, source, 0), 0, strips.longest_run)
        size = min(size, source.capacity + 1)
        through = warp_prefix(size, lane)
        strips.starts[share], total = through - size, total + shuffle(through, WARP - 1)
    before += sums.add(item, total)
    if lane < strips.per_warp:
        copied = (border << 32) | next_border if (quiet >> lane) & 1 else _NOT_COPIED
        store_vector(strips.notes, 2 * (first + lane), before, copied)


@Kernel
def write_rewrite(
    item: int, rule: Any, survey: Any, source: Stream, target: Stream, strips: Strips, sums: Sums
) -> None:
    length, block, block_bytes = source.length(), item // THREADS, WARPS * strips.per_warp * STRIP
    if item == 0 and length == 0:
        target.set_length(0)
    if block * block_bytes >= length:
        return
    base, first, lane = sums.before_block(item), item // WARP * strips.per_warp, item & (WARP - 1)
    if (item & (THREADS - 1)) == 0 and (block + 1) * block_bytes >= length:
        target.state[PEAK] = max(target.state[PEAK], base + sums.blocks[block])
        target.set_length(base + sums.blocks[block])
    if base + sums.blocks[block] > target.capacity:
        return
    for strip in range(first, first + strips.per_warp):
        out, copied = load_vector(strips.notes, 2 * strip)
        if copied == _NOT_COPIED:
            share = strip * WARP + lane
            job = ByteJob(source, target, target.capacity)
            _rewrite_share(share, rule, job, base + out + strips.starts[share], strips.longest_run)
        else:
            survey.copy(source, copied >> 32, copied & 0xFFFFFFFF, target, base + out, lane)
