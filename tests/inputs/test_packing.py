import random

import numpy as np
import pytest

from gputok.inputs.packing import _PART_WEIGHT, pack_rows
from gputok.inputs.rows import rows_of_strings


@pytest.mark.parametrize("kind", [str, np.str_])  # A subclass comes as UTF-8.
@pytest.mark.parametrize("shift", range(-2, 3))
def test_rows_that_end_near_the_end_of_a_part_or_span_several(kind, shift):
    rng = random.Random(shift)
    sizes = [_PART_WEIGHT + shift - 1, 0, 0, 5, 2 * _PART_WEIGHT - 9, 1, 0, _PART_WEIGHT // 2, 0]
    texts = [kind((rng.choice(["ab", "aé", "中a", "🙂é"]) * size)[:size]) for size in sizes]
    for first, stop in ((0, len(texts)), (1, 6), (3, 3)):
        data, offsets = pack_rows(rows_of_strings(texts), first=first, stop=stop)
        encoded = [text.encode() for text in texts[first:stop]]
        assert data.numpy().tobytes() == b"".join(encoded)
        assert offsets.tolist() == np.cumsum([0, *map(len, encoded)]).tolist()


def test_a_lone_surrogate_in_a_later_part():
    assert pack_rows(rows_of_strings(["a" * 2 * _PART_WEIGHT + "\udc00"])) is None
