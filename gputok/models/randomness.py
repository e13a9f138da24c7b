"""Random numbers for a model that samples its tokens.

A piece's numbers depend only on the call's seed and on where in the batch the piece starts, so
every back end, and every division of the work, gives the same tokens.
"""

from gputok.runtime.language import I64, device, shift_right, wrapping_mul
from gputok.stages.stream import Stream

# The words of a run's settings: how random it is, as a multiple of 1 / ONE; its seed; and the place
# of its stream in the batch.
STRENGTH, SEED, FIRST_BYTE, RANDOM_WORDS = range(4)
ONE = 1 << 32


@device
def scramble(state: int) -> int:
    """The next state of a random generator; also a good hash."""
    state = wrapping_mul(state ^ shift_right(state, 31) ^ 0x1B03738712FAD5C9, 0x5851F42D4C957F2D)
    return wrapping_mul(state ^ shift_right(state, 29), 0x2545F4914F6CDD1D)


@device
def first_state(settings: I64, stream: Stream, start: int) -> int:
    """The generator's state for the piece at `start` of a stream with origins."""
    return scramble(settings[SEED] ^ scramble(settings[FIRST_BYTE] + stream.origin[start]))


def random_settings(strength: float, seed: int, first_byte: int) -> list[int]:
    return [int(strength * ONE), seed, first_byte]
