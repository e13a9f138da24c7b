"""Finds the strips of a stream that a rewriting rule has no need to see, and copies them.

A strip's own text runs from the first restart in it, which is its border, to the next strip's. It is
quiet if no character of that text is busy.
"""

from typing import Any, NamedTuple

from gputok.backends.cuda.tiles import TILE, byte_of, bytes_with, marks_of
from gputok.runtime.language import bytes_equal, choose, device, int32, lowest_bit, without_lowest_bit
from gputok.runtime.warp import WARP, ballot, load_vector
from gputok.stages import utf8
from gputok.stages.rewrite import next_restart
from gputok.stages.stream import SKIP, START, Stream
from gputok.stages.traits import NEUTRAL, UNLESS_SPACE, Traits, is_busy

STRIP = 128
_TILES = STRIP // TILE


class NoSurvey(NamedTuple):
    """For a rule that changes most text, and for an aligned run."""

    unused: int = 0

    @device
    def quiet_strips(self, rule: Any, source: Stream, at: int, count: int, lane: int) -> tuple[int, int]:
        return 0, 0

    @device
    def copy(self, source: Stream, start: int, stop: int, target: Stream, out: int, lane: int) -> None:
        pass


class Survey(NamedTuple):
    traits: Traits

    @device
    def quiet_strips(self, rule: Any, source: Stream, at: int, count: int, lane: int) -> tuple[int, int]:
        """A bit for each quiet one of `count` strips from `at` on. Lane k also gets strip k's border."""
        length = source.length()
        busy = ballot(lane < count * _TILES and self.has_busy_char(source, at + lane * TILE))
        edge = border = min(at + lane * STRIP, length)
        is_sure = True
        if lane <= count:
            border = next_restart(rule, source, edge, min(edge + TILE, length))
            # Before the border, this tile's characters belong to the strip before.
            has_chars = border > edge and utf8.char_start(source.text, border - 1) >= edge
            is_sure = not has_chars or (
                lane < count and border < edge + TILE and not (busy >> (lane * _TILES)) & 1
            )
        sure = ballot(is_sure)
        is_quiet = lane < count and ((busy >> (lane * _TILES)) & ~(-1 << _TILES)) == 0
        return ballot(is_quiet) & sure & (sure >> 1), border

    @device
    def has_busy_char(self, source: Stream, at: int) -> bool:
        """ASCII takes the first loop, in which other characters count as neutral. They take the second."""
        if at >= source.length():
            return False
        (low, high), (low_marks, high_marks) = load_vector(source.text, at), marks_of(source, at)
        values, skipped = self.traits.values, bytes_with(low_marks, high_marks, SKIP)
        after_skip = at == 0 or (source.marks[at - 1] & SKIP) != 0
        carried = NEUTRAL
        if not after_skip:
            carried = values.get(utf8.decode(source.text, utf8.char_start(source.text, at - 1))[0])
        busy, before = 0, carried
        for k in range(TILE):
            byte = byte_of(low, high, k)
            value = int32(choose(byte < 0x80, values.values[byte & 0x7F], NEUTRAL))
            busy, before = int32(busy | (is_busy(before, value) << k)), value
        if self.traits.busy_openings:
            openings = bytes_with(low_marks, high_marks, START) | ((skipped << 1) & 0xFFFF) | after_skip
            if self.traits.busy_openings == UNLESS_SPACE:
                openings &= ~bytes_with(bytes_equal(low, 0x20), bytes_equal(high, 0x20), 0x80)
            busy |= openings
        leads = bytes_with(low & (low << 1), high & (high << 1), 0x80) & ~skipped
        while leads:
            k, leads = lowest_bit(leads), without_lowest_bit(leads)
            if k and byte_of(low, high, k - 1) < 0x80:
                carried = values.values[byte_of(low, high, k - 1)]
            value = values.get(utf8.decode(source.text, at + k)[0])
            busy, carried = busy | (is_busy(carried, value) << k), value
        return (busy & ~skipped) != 0

    @device
    def copy(self, source: Stream, start: int, stop: int, target: Stream, out: int, lane: int) -> None:
        at, shift = int32(start + lane), int32(out - start)
        while at < int32(stop):
            byte, mark = source.text[at], source.marks[at]
            mapped, is_text = self.traits.values.values[byte & 0x7F], (mark & SKIP) == 0
            target.text[int32(at + shift)] = choose(is_text & (byte < 0x80), mapped, byte)
            target.marks[int32(at + shift)] = choose(is_text, mark & self.traits.kept_marks, mark)
            at = int32(at + WARP)
