"""Runs a rewriting rule on CUDA, in two launches: one counts the output, and one writes it.

A warp takes strips of 128 bytes. A strip's own text runs from the first restart in it, which is its
border, to the next strip's. Most rules change little, so the first launch makes the rule's quick check,
and a strip in which nothing may change is just copied. In any other strip a lane takes four bytes, so
that the warp's accesses fall within a line or two of memory, and does everything from the first
restart among them to the next lane's.
"""

from typing import NamedTuple

from gputok.backends.cuda.quick_check import may_change_in_tile
from gputok.backends.cuda.state import LAGS, LONG_RUN, PEAK
from gputok.backends.cuda.sums import Sums
from gputok.backends.cuda.tiles import THREADS, TILE, WARPS
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, choose, device, int32, low_bits
from gputok.runtime.warp import WARP, ballot, load_vector, relaxed, shuffle, store_vector, warp_prefix
from gputok.stages import utf8
from gputok.stages.quick_check import CHANGES, QuickCheck
from gputok.stages.rewrite import Rule, next_restart, run_rule
from gputok.stages.stream import SKIP, Stream

STRIP = 128
SHARE = STRIP // WARP  # Bytes for each lane.
LONG_RUN_BYTES = 1 << 11  # With no restart. Beyond this, a second run costs less than waiting for one lane.
_TILES = STRIP // TILE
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
            if target.has_origins:
                place = self.source.origin[origin]
                for k in range(4):
                    if k >= size:
                        break
                    target.origin[out + k] = place
        return out + size

    @device
    def note_lag(self) -> None:
        relaxed(self.source.state)[LAGS] = 1


@device
def _unchanged_strips(
    rule: Rule, check: QuickCheck, source: Stream, at: int, count: int, lane: int
) -> tuple[int, int]:
    """A bit for each of `count` strips from `at` on that can be copied. Lane k also gets strip k's border."""
    length = source.length()
    if check.ascii_flags[0x20] & CHANGES:  # If spaces change, so does nearly every strip.
        return 0, 0
    changing = ballot(lane < count * _TILES and may_change_in_tile(check, source, at + lane * TILE))
    own = (changing >> min(lane * _TILES, WARP)) & low_bits(_TILES)
    edge = border = min(at + lane * STRIP, length)
    is_sure = True
    if lane <= count:
        border = next_restart(rule, source, edge, min(edge + TILE, length))
        # Before the border, this tile's characters belong to the strip before.
        has_chars = border > edge and utf8.char_start(source.text, border - 1) >= edge
        is_sure = not has_chars or (lane < count and border < edge + TILE and not own & 1)
    sure = ballot(is_sure)
    return ballot(lane < count and own == 0) & sure & (sure >> 1), border


@device
def _copy(check: QuickCheck, source: Stream, start: int, stop: int, target: Stream, out: int) -> None:
    """Copies every 32nd byte."""
    at, shift = int32(start), int32(out - start)
    while at < int32(stop):
        byte, mark = source.text[at], source.marks[at]
        mapped, is_text = check.ascii_map[byte & 0x7F], (mark & SKIP) == 0
        target.text[int32(at + shift)] = choose(is_text & (byte < 0x80), mapped, byte)
        target.marks[int32(at + shift)] = choose(is_text, mark & check.kept_marks, mark)
        at = int32(at + WARP)
    at = int32(start if target.has_origins else stop)
    while at < int32(stop):
        target.origin[int32(at + shift)], at = source.origin[at], int32(at + WARP)


@device
def _rewrite_share(share: int, rule: Rule, job: ByteJob, out: int, longest_run: int) -> int:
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
def count_rewrite(
    item: int, rule: Rule, check: QuickCheck, source: Stream, strips: Strips, sums: Sums
) -> None:
    if item // THREADS * WARPS * strips.per_warp * STRIP >= source.length():
        return
    first, lane = item // WARP * strips.per_warp, item & (WARP - 1)
    unchanged, border = _unchanged_strips(rule, check, source, first * STRIP, strips.per_warp, lane)
    next_border, total, before = shuffle(border, lane + 1), 0, 0
    for k in range(strips.per_warp):
        before = total if lane == k else before
        if (unchanged >> k) & 1:
            total += shuffle(next_border - border, k)
            continue
        share = (first + k) * WARP + lane
        size = _rewrite_share(share, rule, ByteJob(source, source, 0), 0, strips.longest_run)
        size = min(size, source.capacity + 1)
        through = warp_prefix(size, lane)
        strips.starts[share], total = through - size, total + shuffle(through, WARP - 1)
    before += sums.add(item, total)
    if lane < strips.per_warp:
        copied = (border << 32) | next_border if (unchanged >> lane) & 1 else _NOT_COPIED
        store_vector(strips.notes, 2 * (first + lane), before, copied)


@Kernel
def write_rewrite(
    item: int, rule: Rule, check: QuickCheck, source: Stream, target: Stream, strips: Strips, sums: Sums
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
            _copy(check, source, (copied >> 32) + lane, copied & 0xFFFFFFFF, target, base + out + lane)
