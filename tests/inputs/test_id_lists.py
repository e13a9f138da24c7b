import numpy as np
import pytest

from gputok.inputs.id_lists import read_id_lists
from tests import trained


def test_lists_of_plain_integers_are_read_in_place():
    rows = [[], [0, 5, -100, -1, 257, (1 << 30) - 1], list(range(1000, 1100)), []]
    ids, offsets = read_id_lists(rows)
    assert (ids.tolist(), offsets.tolist()) == ([index for row in rows for index in row], [0, 0, 6, 106, 106])
    assert [part.tolist() for part in read_id_lists([])] == [[], [0]]


@pytest.mark.parametrize(
    "rows", [[[1 << 30]], [[1, True]], [[1.0]], [[None]], [(1,)], ([1],), [1], [[np.int64(1)]]]
)
def test_anything_else_is_left_to_python(rows):
    assert read_id_lists(rows) is None


def test_a_batch_that_is_left_to_python_decodes_alike():
    tok = trained.load("gpt2")
    assert tok.batch_decode([[np.int64(70), 71], (72,)]) == tok.batch_decode([[70, 71], [72]])
