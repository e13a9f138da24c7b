import itertools

import numpy as np
import pytest
import torch

from gputok.backends.cpu import collector


@pytest.mark.parametrize("step", [4, 1 << 24])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_parts_may_come_in_any_order_and_reuse_their_memory(order, step, monkeypatch):
    monkeypatch.setattr(collector, "_STEP", step)
    joined, ids, starts = collector.Collector(torch.int64, 6), np.empty(3, np.int32), np.empty(2, np.int64)
    for index in order:
        ids[:], starts[:] = 3 * index + np.arange(3), [0, index]
        joined.add(index, collector.Part(ids, starts, None, 1 / 3))
    result = joined.finish()
    assert result.ids.tolist() == list(range(9))
    assert result.offsets.tolist() == [0, 0, 3, 4, 6, 8, 9]
