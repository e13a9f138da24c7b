"""The check of eight bytes at once, against Python's decoder."""

import itertools

import numpy as np
import torch

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import load_word
from gputok.stages import utf8

EDGES = [
    0x00,
    0x7F,
    0x80,
    0x8F,
    0x90,
    0x9F,
    0xA0,
    0xBF,
    0xC0,
    0xC1,
    0xC2,
    0xDF,
    0xE0,
    0xE1,
    0xED,
    0xEF,
    0xF0,
    0xF3,
    0xF4,
    0xF5,
    0xFF,
]


@Kernel
def check_rows(item, rows, count, verdicts):
    for row in range(count):
        low, high = load_word(rows, 16 * row), load_word(rows, 16 * row + 8)
        verdicts[row] = utf8.faults_in_word(0, low) | utf8.faults_in_word(low, high) == 0


def test_every_four_bytes_that_matter_at_each_place():
    cases = list(map(bytes, itertools.product(EDGES, repeat=4)))
    expected = [case.decode(errors="ignore").encode() == case for case in cases]
    assert 100 < sum(expected) < len(cases) // 2
    for place in range(9):
        rows, verdicts = np.zeros((len(cases), 16), np.uint8), torch.empty(len(cases), dtype=torch.uint8)
        rows[:, place : place + 4] = np.frombuffer(b"".join(cases), np.uint8).reshape(-1, 4)
        check_rows(torch.from_numpy(rows), len(cases), verdicts)
        assert [case for case, ours, right in zip(cases, verdicts.tolist(), expected) if ours != right] == []
