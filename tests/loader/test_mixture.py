from collections import Counter

import numpy as np
import pytest
import torch

from gputok import GputokError, PackedLoader
from tests.loader.helpers import corpus_of, split_at_eos


@pytest.fixture(scope="module")
def short(tok, tmp_path_factory):
    return corpus_of([f"#{number}" for number in range(300)], tok, tmp_path_factory.mktemp("short"))


def documents(corpus):
    return [tuple(ids.tolist()) for ids in corpus]


def test_weights_are_shares_of_the_tokens_all_through_the_epoch(small_windows, tok, corpus, short):
    drawn = split_at_eos(PackedLoader([corpus, short], tok, 2, 64, seed=0, weights=[3, 1], drop_last=False))
    shorts, times = set(documents(short)), Counter(drawn)
    for part in (drawn[: len(drawn) // 2], drawn[len(drawn) // 2 :]):
        share = sum(len(ids) for ids in part if ids in shorts) / sum(map(len, part))
        assert share == pytest.approx(0.25, abs=0.02)
    assert {times[ids] for ids in documents(corpus)} == {1}
    assert {times[ids] for ids in shorts} == {1, 2}


def test_without_weights_each_document_comes_once_and_with_none_never(small_windows, tok, corpus, short):
    def drawn(weights):
        return sorted(
            split_at_eos(PackedLoader([corpus, short], tok, 2, 64, weights=weights, drop_last=False))
        )

    assert drawn(None) == sorted(documents(corpus) + documents(short))
    assert drawn([0, 0.1]) == sorted(documents(short))


def test_a_state_holds_to_the_proportions_of_its_weights(tok, corpus, short):
    first, same, other = (
        PackedLoader([corpus, short], tok, 2, 64, weights=w) for w in ([7, 3], [0.7, 0.3], [1, 1])
    )
    next(batches := iter(first))
    same.load_state_dict(first.state_dict())
    assert next(iter(same)).input_ids.equal(next(batches).input_ids)
    with pytest.raises(GputokError, match="another mix of weights"):
        other.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "weights",
    [
        {1: 0.3, 0: 0.7},
        torch.tensor([0.7, 0.3]),
        torch.tensor([7, 3]),
        np.array([0.7, 0.3]),
        [*torch.tensor([0.7, 0.3])],
    ],
)
def test_weights_in_any_container(weights, tok, corpus, short):
    given, plain = (PackedLoader([corpus, short], tok, 2, 64, weights=w) for w in (weights, [7, 3]))
    assert given.state_dict() == plain.state_dict()


@pytest.mark.parametrize(
    "weights",
    [
        {1: 1, 2: 1},
        {0.7, 0.3},
        torch.ones(2, 2),
        torch.tensor(1),
        [1],
        [0, 0],
        [1, -1],
        [1, float("nan")],
        "12",
        3,
        [1, 1e-30],
    ],
)
def test_bad_weights(weights, tok, corpus, short):
    with pytest.raises(GputokError, match="weights"):
        PackedLoader([corpus, short], tok, 2, 8, weights=weights)
