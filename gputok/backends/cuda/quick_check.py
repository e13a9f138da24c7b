"""Makes a rule's quick check on a tile."""

from gputok.backends.cuda.tiles import TILE, byte_of, bytes_with, marks_of
from gputok.runtime.language import (
    EACH_BYTE,
    bytes_equal,
    choose,
    device,
    int32,
    load_word,
    low_bits,
    lowest_bit,
    without_lowest_bit,
    wrapping_mul,
)
from gputok.runtime.warp import load_vector
from gputok.stages import utf8
from gputok.stages.quick_check import NEUTRAL, OPENINGS_BUT_SPACES, TOP, QuickCheck, may_change
from gputok.stages.stream import SKIP, START, Stream

_UNKNOWN = NEUTRAL | (TOP << 8)  # Stands for a character that has not been looked up: it has full influence.


@device
def may_change_in_tile(check: QuickCheck, source: Stream, at: int) -> bool:
    """ASCII takes the first loop. Other characters take the second, as does ASCII that they may change."""
    if at >= source.length():
        return False
    (low, high), (low_marks, high_marks) = load_vector(source.text, at), marks_of(source, at)
    values, skipped = check.values, bytes_with(low_marks, high_marks, SKIP)
    after_skip = at == 0 or (source.marks[at - 1] & SKIP) != 0
    changing, before = 0, NEUTRAL if after_skip else _UNKNOWN
    if not after_skip and source.text[at - 1] < 0x80:
        before = values.values[source.text[at - 1]]
    for k in range(TILE if check.checks_ascii else 0):
        byte = byte_of(low, high, k)
        value = int32(choose(byte < 0x80, values.values[byte & 0x7F], _UNKNOWN))
        changing, before = int32(changing | (may_change(before, value) << k)), value
    wide = bytes_with(low, high, 0x80)
    unsure = changing & ((wide << 1) | 1)
    pending = (unsure | bytes_with(low & (low << 1), high & (high << 1), 0x80)) & ~skipped
    changing, end = changing & ~unsure, -1  # `before` is the value of the character that ends at `end`.
    while pending:
        k, pending = lowest_bit(pending), without_lowest_bit(pending)
        code, size = utf8.decode(source.text, at + k)
        value = values.get(code)
        if k != end and value < NEUTRAL:
            before = _value_before(check, source, at + k)
        changing, before, end = changing | (may_change(before, value) << k), value, k + size
    if check.openings:
        openings = bytes_with(low_marks, high_marks, START) | ((skipped << 1) & 0xFFFF) | after_skip
        if check.openings == OPENINGS_BUT_SPACES:
            openings &= ~bytes_with(bytes_equal(low, 0x20), bytes_equal(high, 0x20), 0x80)
        changing |= openings
    if check.closings:  # A piece's last character starts within four bytes of its end.
        ends = _with_any(low_marks, high_marks, START | SKIP)
        ends |= _with_any(load_word(source.marks, at + TILE), 0, START | SKIP) << TILE
        changing |= (ends >> 1) | (ends >> 2) | (ends >> 3) | (ends >> 4)
    if check.changing_marks:
        changing |= _with_any(low_marks, high_marks, check.changing_marks)
    return (changing & ~skipped & low_bits(TILE)) != 0


@device
def _value_before(check: QuickCheck, source: Stream, at: int) -> int:
    if source.marks[at - 1] & SKIP:
        return NEUTRAL
    return check.values.get(utf8.decode(source.text, utf8.char_start(source.text, at - 1))[0])


@device
def _with_any(low: int, high: int, marks: int) -> int:
    """Bit k says whether byte k of a tile has any of the marks."""
    mask = wrapping_mul(marks, EACH_BYTE)
    return bytes_with(~bytes_equal(low & mask, 0), ~bytes_equal(high & mask, 0), 0x80)
