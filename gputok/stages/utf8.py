"""UTF-8 in kernels. Only the functions that check may be given bytes that have not been validated."""

from gputok.runtime.language import EACH_BYTE, U8, device, load_word, low_bits, shift_right, wrapping_add

_LOW_HALVES = 0x0F * EACH_BYTE


@device
def is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@device
def char_size(lead: int) -> int:
    return 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)


@device
def char_start(text: U8, at: int) -> int:
    """Where the character that holds `text[at]` starts."""
    while is_continuation(text[at]):
        at -= 1
    return at


@device
def char_word(text: U8, at: int) -> tuple[int, int]:
    """A character's bytes as a word, and their number."""
    word = load_word(text, at)
    size = char_size(word & 0xFF)
    return word & low_bits(8 * size), size


@device
def decode(text: U8, at: int) -> tuple[int, int]:
    """A character's code point and size."""
    word = load_word(text, at)
    lead = word & 0xFF
    if lead < 0x80:
        return lead, 1
    size = char_size(lead)
    tail = (word << 4 & 0x3F000) | (word >> 10 & 0xFC0) | (word >> 24 & 0x3F)
    return ((lead & 0x7F >> size) << 18 | tail) >> 24 - 6 * size, size


@device
def encode(code: int) -> tuple[int, int]:
    """A code point's bytes as a word, and their number."""
    size = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    groups = code >> 18 | (code >> 4 & 0x3F00) | (code << 10 & 0x3F0000) | (code & 0x3F) << 24
    word = (groups | 0x80808080) >> 32 - 8 * size | (0xF00 >> size & 0xF0)
    return (code if size == 1 else word), size


@device
def valid_size(data: U8, at: int, stop: int) -> int:
    """The size of the well-formed character at `at` that ends by `stop`, or 0."""
    lead = data[at]
    size = char_size(lead)
    if lead < 0x80:
        return 1
    if lead < 0xC2 or lead > 0xF4 or at + size > stop:
        return 0
    low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    well_formed = (data[at + 1] >= low) & (data[at + 1] <= high)
    well_formed &= is_continuation(data[at + size - 1]) & is_continuation(data[at + (size + 1 >> 1)])
    return size * well_formed


@device
def is_valid(data: U8, at: int, until: int, stop: int) -> bool:
    """Whether the characters that start in [at, until) are well formed and end by `stop`."""
    while at < until:
        if at + 8 <= stop and load_word(data, at) & ~0x7F7F7F7F7F7F7F7F == 0:
            at += 8
            continue
        size = valid_size(data, at, stop)
        if size == 0:
            return False
        at += size
    return True


@device
def faults_in_word(before: int, word: int) -> int:
    """Checks eight bytes at once, given the eight before. Returns zero if each may stand where it does.

    Each test leaves its answer for a byte in that byte's top bit, so `word << 1` asks about bit 6.
    """
    one_back, two_back = word << 8 | shift_right(before, 56), word << 16 | shift_right(before, 48)
    three_back = word << 24 | shift_right(before, 40)
    after_lead = one_back & one_back << 1
    is_due = after_lead | _has_top_bits(two_back, 3) | _has_top_bits(three_back, 4)
    faults = is_due ^ word & ~(word << 1)
    faults |= _has_top_bits(word, 2) & _are_zero(word & 0x3E * EACH_BYTE)  # C0 and C1.
    faults |= _has_top_bits(word, 4) & wrapping_add(word & _LOW_HALVES, 0x7B * EACH_BYTE)  # F5 and above.
    # After E0 and F0 the next byte may not be low, and after ED and F4 it may not be high.
    lead, is_a0_up, is_90_up = one_back & 0x3F * EACH_BYTE, word << 2, word << 2 | word << 3
    narrow = _are_zero(lead ^ 0x20 * EACH_BYTE) & ~is_a0_up | _are_zero(lead ^ 0x2D * EACH_BYTE) & is_a0_up
    narrow |= _are_zero(lead ^ 0x30 * EACH_BYTE) & ~is_90_up | _are_zero(lead ^ 0x34 * EACH_BYTE) & is_90_up
    return (faults | after_lead & narrow) & ~(0x7F * EACH_BYTE)


@device
def _has_top_bits(word: int, count: int) -> int:
    found = word
    for bit in range(1, count):
        found &= word << bit
    return found


@device
def _are_zero(word: int) -> int:
    """For bytes below 0x80."""
    return ~wrapping_add(word, 0x7F * EACH_BYTE)
