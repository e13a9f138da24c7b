"""`PackedLoader` on shards."""

import hashlib
import json
import pickle
import shutil
from itertools import cycle, islice

import pytest
import torch

from gputok import CorpusDataset, GputokError, PackedLoader, Tokenizer
from gputok.loader import mixture
from tests import trained
from tests.loader.helpers import corpus_of, listed, logits_apart, spans, tiny_model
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
    assert [tensor.dtype for tensor in islice(found[0].values(), 3)] == [dtype, torch.int64, dtype]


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


def test_an_epoch_with_no_batch_says_why(tok, texts, chats, tmp_path):
    empty = PackedLoader(corpus_of([], tok, tmp_path), tok, 2, 8, seed=0, packing="whole", drop_last=False)
    used_up = PackedLoader(iter(texts), tok, 2, 64)
    assert (len(empty), len(list(used_up)) > 0) == (0, True)
    for loader, message in [
        (empty, "no documents"),
        (PackedLoader(chats, tok, 64, 2048), "131,072 tokens of one step.*drop_last=False"),
        (used_up, "used up"),
    ]:
        with pytest.raises(GputokError, match=f"Epoch 0 has no batch.*{message}"):
            list(loader)


def test_too_many_cells_are_refused_at_once(tok, corpus):
    for packing in ("split", "whole"):
        with pytest.raises(GputokError, match="2,147,483,648 cells"):
            PackedLoader(corpus, tok, 1 << 16, 1 << 16, packing=packing)


def test_folders_are_opened_and_not_tokenized(tok, corpus, chats):
    expected = listed(PackedLoader([corpus, chats], tok, 4, 64))
    assert listed(PackedLoader([str(corpus._folder), str(chats._folder)], tok, 4, 64)) == expected
    assert listed(PackedLoader((corpus._folder, chats), tok, 4, 64)) == expected
    assert listed(PackedLoader(str(corpus._folder), tok, 4, 64)) == listed(PackedLoader(corpus, tok, 4, 64))


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("packing", ["split", "whole"])
def test_a_plain_call_of_the_model_keeps_documents_apart(kind, packing, tok, corpus):
    model, batch = tiny_model(tok, kind), next(iter(PackedLoader(corpus, tok, 2, 128, packing=packing)))
    assert batch.position_ids.eq(0).sum() > 3
    torch.testing.assert_close(model(**batch.to("cpu")).logits, logits_apart(model, batch), atol=1e-4, rtol=0)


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
    for message, change in [("newer", {"version": 4}), ("window must be", {"window": -1})]:
        with pytest.raises(GputokError, match=message):
            PackedLoader(**settings).load_state_dict(state | change)


def test_arguments_that_cannot_apply_are_refused(tok, texts, corpus):
    for message, source, options in [
        ("need a CorpusDataset", texts, {"seed": 0}),
        ("tokenized already", corpus, {"max_length": 8}),
        ("'split' or 'whole'", corpus, {"packing": "best"}),
        ("each must be a CorpusDataset", [corpus, texts], {}),
        ("names of files or folders", [__file__, FIXTURES.as_posix()], {}),
        ("names of files or folders", iter([str(corpus._folder)]), {}),
        ("no such file", [str(corpus._folder), "misspelt"], {}),
    ]:
        with pytest.raises(GputokError, match=message):
            list(PackedLoader(source, tok, 2, 8, **options))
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


def test_the_size_of_a_window_is_part_of_the_format(tmp_path):
    """A state is a window's key and a count of tokens, so with other windows it would resume elsewhere.

    The values are those of format 2. Each case is decided by another of the limits on a window.
    """
    tok = Tokenizer.from_pretrained(FIXTURES / "v1/sentencepiece", "cpu")
    short = [f"the word {k} " + "of " * (k % 7) for k in range(40_000)]
    long = [f"{k} " + "of the people " * 90 for k in range(2000)]
    shards = corpus_of(short, tok, tmp_path, shard_bytes=1 << 28)
    for source, seq_len, keys, digest in [
        (shards, 64, [0, 1, 2, 3, 4], "ae04e9f3ddb4"),
        (shards, 512, [0, 1, 2], "8c56a4457e9b"),
        (short, 64, [0, 16384, 32768], "61ab3847daf0"),
        (short, 1024, [0, 32768], "267d9e12b440"),
        (long, 64, [0, 830, 1660], "4b732d012b95"),
        (long, 1536, [0, 1245], "3b2d4aced02f"),
    ]:
        loader = PackedLoader(source, tok, 16, seq_len, seed=0 if source is shards else None, packing="whole")
        seen, ids = set(), hashlib.sha256()
        for batch in loader:
            seen.add(loader.state_dict()["window" if source is shards else "documents"])
            ids.update(batch.input_ids.numpy())
        assert (sorted(seen), ids.hexdigest()[:12]) == (keys, digest)


def test_format_3_opens():
    """Which documents a split holds out is part of it."""
    tok = Tokenizer.from_pretrained(FIXTURES / "v1/sentencepiece", "cpu")
    expected = json.loads((FIXTURES / "v3/corpus.json").read_bytes())
    corpus = CorpusDataset(FIXTURES / "v3/corpus", verify=True)
    assert tok.batch_decode([corpus.labels(k) for k in range(len(corpus))]) == expected["answers"]
    rest, held_out = corpus.split(0.25, seed=5)
    assert [list(held_out.source(k)) for k in range(len(held_out))] == expected["held out"]
    for source, name in ((rest, "loader"), ([f"the word {k}" for k in range(40)], "stream")):
        loader = PackedLoader(source, tok, 2, 8)
        loader.load_state_dict(expected[name]["state"])
        assert listed(islice(loader, 1)) == [expected[name]["next batch"]]
