import itertools

import pytest
import torch

from gputok.backends.chunks import Chunk
from gputok.backends.cpu import collector
from gputok.backends.cpu.collate import CpuCollator
from gputok.backends.request import Frame, Tokens
from tools.checked import CheckedLauncher


@pytest.mark.parametrize("weights", [(1, 1, 1), (1000, 1, 1)], ids=["foreseen", "grows"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_parts_may_come_in_any_order_and_reuse_their_memory(order, weights, monkeypatch):
    monkeypatch.setattr(collector, "_STEP", 1)
    joined = collector.Collector(CpuCollator(CheckedLauncher()), torch.int64, 6, sum(weights))
    ids, words, offsets = (
        torch.empty(3, dtype=torch.int32),
        torch.empty(3, dtype=torch.int32),
        torch.empty(3).long(),
    )
    for index in order:
        ids[:], words[:], offsets[:] = 3 * index + torch.arange(3), index, torch.tensor([0, index, 3])
        tokens = Tokens(ids, offsets, offsets[1:], 2, columns={"word_ids": words})
        joined.add(index, collector.ChunkResult(Chunk(None, 0, 2, weights[index]), tokens, Frame(), 3))
    result = joined.finish()
    assert result.ids.tolist() == list(range(9))
    assert result.offsets.tolist() == [0, 0, 3, 4, 6, 8, 9]
    assert result.columns["word_ids"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
