"""`PackedLoader` on shards."""

import json
import pickle
import shutil
from itertools import cycle, islice

import pytest
import torch

from gputok import CorpusDataset, GputokError, PackedLoader, Tokenizer
from gputok.loader import mixture
from tests import trained
from tests.loader.helpers import corpus_of, listed, spans
from tests.test_promises import FIXTURES


@pytest.fixture(params=["split", "whole", "padded", "mixed", "texts"])
def make(request, small_windows, tok, texts, corpus, chats):
    """Makes a loader of each kind, from its batch size, rank and world size."""
    source, options = {
        "split": (corpus, {"seed": 1}),
        "whole": (chats, {"seed": 1, "packing": "whole"}),
        "padded": (chats, {"packing": "whole", "drop_last": False}),
        "mixed": ([corpus, chats], {"seed": 1, "weights": [1, 2]}),
        "texts": (texts, {"packing": "whole", "drop_last": False}),
    }[request.param]
    return lambda batch_size, *ranks: PackedLoader(source, tok, batch_size, 96, *ranks, **options)


def joined(ranks):
    """Each step's batches as one."""
    steps = zip(*map(listed, ranks), strict=True)
    return [{name: [row for batch in step for row in batch[name]] for name in step[0]} for step in steps]


@pytest.mark.parametrize(("more_tokens", "dtype"), [(0, torch.int32), (70_000, torch.int64)])
def test_shards_give_the_batches_of_their_texts(more_tokens, dtype, small_windows, tok, texts, tmp_path):
    tok, texts = (
        tok.with_tokens([f"<{k}§>" for k in range(more_tokens)]),
        [*texts, "", "<69999§>", *texts[:9]],
    )
    loaders = (
        PackedLoader(source, tok, 3, 17, 1, 2, dtype=dtype)
        for source in (corpus_of(texts, tok, tmp_path), texts)
    )
    found, expected = map(list, loaders)
    assert len(found) > 50
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [tensor.dtype for tensor in found[0].values()] == [dtype, torch.int64, dtype]


def test_a_steps_rows_depend_only_on_their_number(make):
    expected = listed(make(6))
    assert len(expected) > 10
    for ranks in (2, 3, 6):
        assert joined(make(6 // ranks, rank, ranks) for rank in range(ranks)) == expected


def test_a_state_resumes_on_any_number_of_ranks(make):
    (whole := make(6)).set_epoch(2)
    state, found = whole.state_dict(), []
    for ranks, steps in cycle([(2, 0), (3, 1), (1, 2), (6, 7)]):
        loaders = [make(6 // ranks, rank, ranks) for rank in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(state)
            loader.set_epoch(2)
        found += (batches := joined(islice(loader, steps) for loader in loaders))
        (stored,) = {json.dumps(loader.state_dict()) for loader in loaders}
        assert len(stored) < 500
        state = json.loads(stored)
        if len(batches) < steps:
            break
    assert found == listed(whole)
    assert state == whole.state_dict()


def test_the_length_is_the_number_of_batches(make, request):
    loader = make(2, 1, 2)
    if "texts" in request.node.name:
        with pytest.raises(TypeError, match="no length"):
            len(loader)
    else:
        assert len(loader) == sum(1 for _ in loader)


def test_resuming_late_plans_no_earlier_window(small_windows, tok, corpus, monkeypatch):
    first, second = (PackedLoader(corpus, tok, 2, 16, seed=0) for _ in range(2))
    listed(islice(first, len(first) - 2))
    second.load_state_dict(first.state_dict())
    planned, interleave = [], mixture._interleave
    monkeypatch.setattr(mixture, "_interleave", lambda parts: planned.append(parts) or interleave(parts))
    assert (len(listed(second)), len(planned)) == (2, 1)


def test_a_state_at_the_end_of_an_epoch_goes_on_with_the_next(tok, corpus):
    first, second = (PackedLoader(corpus, tok, 4, 64, seed=0) for _ in range(2))
    epoch_0 = listed(first)
    second.load_state_dict(first.state_dict())
    assert listed(second) == []
    for loader in (first, second):
        loader.set_epoch(1)
    assert listed(second) == listed(first) != epoch_0


def test_labels_survive_cuts_between_rows(small_windows, tok, chats):
    batches = list(PackedLoader(chats, tok, 2, 50))
    labels, positions = (torch.cat([b[name].ravel() for b in batches]) for name in ("labels", "position_ids"))
    stored = torch.cat([chats.labels(k) for k in range(len(chats))])[: len(labels)]
    assert labels.equal(stored.masked_fill(positions == 0, -100))
    assert 0.2 < labels.ge(0).float().mean() < 0.8


def test_nothing_is_dropped_on_request(tok, corpus):
    found = [index for ids, _ in spans(PackedLoader(corpus, tok, 7, 33, drop_last=False)) for index in ids]
    assert found == torch.cat(list(corpus)).tolist()


def test_an_empty_corpus_has_no_batches(tok, tmp_path):
    loader = PackedLoader(corpus_of([], tok, tmp_path), tok, 2, 8, seed=0, packing="whole", drop_last=False)
    assert (len(loader), list(loader)) == (0, [])


def test_a_loader_pickles_and_its_folder_may_move(tok, corpus, tmp_path):
    first = PackedLoader(corpus, tok, 4, 64, seed=0)
    start = listed(islice(first, 3))
    moved = PackedLoader(
        CorpusDataset(shutil.copytree(corpus._folder, tmp_path / "moved")), tok, 4, 64, seed=0
    )
    moved.load_state_dict(first.state_dict())
    assert start + listed(pickle.loads(pickle.dumps(moved))) == listed(first)


def test_the_state_of_another_run_is_refused(tok, texts, corpus, chats):
    settings = {"texts": corpus, "tok": tok, "batch_size": 2, "seq_len": 16, "seed": 0}
    state = PackedLoader(**settings).state_dict()
    for name, change in [
        ("seed", {"seed": 1}),
        ("corpus", {"texts": chats}),
        ("corpus", {"texts": texts, "seed": None}),
        ("packing", {"packing": "whole"}),
        (r"batch_size \* world_size", {"world_size": 2}),
    ]:
        with pytest.raises(GputokError, match=f"another {name}"):
            PackedLoader(**settings | change).load_state_dict(state)
    for message, change in [("newer", {"version": 3}), ("window must be", {"window": -1})]:
        with pytest.raises(GputokError, match=message):
            PackedLoader(**settings).load_state_dict(state | change)


def test_arguments_that_cannot_apply_are_refused(tok, texts, corpus):
    for message, source, options in [
        ("need a CorpusDataset", texts, {"seed": 0}),
        ("tokenized already", corpus, {"max_length": 8}),
        ("'split' or 'whole'", corpus, {"packing": "best"}),
        ("each must be a CorpusDataset", [corpus, texts], {}),
    ]:
        with pytest.raises(GputokError, match=message):
            PackedLoader(source, tok, 2, 8, **options)
    with pytest.raises(GputokError, match="another tokenizer"):
        PackedLoader(corpus, trained.load("spm bpe"), 2, 8)


def test_format_2_opens():
    """The order of shuffling, mixing and packing is part of it."""
    tok = Tokenizer.from_pretrained(FIXTURES / "v1/sentencepiece", "cpu")
    texts, chats = (CorpusDataset(FIXTURES / name, verify=True) for name in ("v1/corpus", "v2/corpus"))
    expected = json.loads((FIXTURES / "v2/expected.json").read_bytes())
    assert tok.batch_decode([chats.labels(k) for k in range(len(chats))]) == expected["answers"]
    loader = PackedLoader([texts, chats], tok, 2, 48, seed=7, weights=[1, 3], packing="whole")
    loader.load_state_dict(json.loads((FIXTURES / "v2/loader.json").read_bytes()))
    assert listed(islice(loader, 1)) == [expected["next batch"]]
