"""`PackedLoader` on a stream of strings."""

import json
import threading
from itertools import cycle, islice

import pytest
import torch

from gputok import GputokError, PackedLoader
from gputok.loader import texts as text_source
from tests import trained
from tests.helpers import on
from tests.loader.helpers import corpus_of, listed
from tests.texts import sentences

TEXTS = sentences(400)


@pytest.fixture
def tok(monkeypatch):
    monkeypatch.setattr(text_source, "_WINDOW_TEXTS", 7)
    return trained.load("gpt2", eos_token="</s>")


def test_batches_are_the_documents_end_to_end(tok, backend):
    stream = [(k, index) for text in TEXTS for k, index in enumerate([*tok.encode(text), 2])]
    ranks = [listed(PackedLoader(iter(TEXTS), on(backend, tok), 2, 16, rank, 3)) for rank in range(3)]
    assert [len(batches) for batches in ranks] == [len(stream) // 96] * 3
    rows = [row for step in zip(*ranks) for batch in step for row in zip(*batch.values())]
    for number, (ids, labels, positions) in enumerate(rows):
        part = stream[16 * number : 16 * number + 16]
        assert ids == [index for _, index in part]
        assert positions == [min(k, column) for column, (k, _) in enumerate(part)]
        assert labels == [index if position else -100 for index, position in zip(ids, positions)]


class Counting:
    """A source with a state of its own."""

    at = read = 0

    def __iter__(self):
        while self.at < len(TEXTS):
            self.at, self.read = self.at + 1, self.read + 1
            yield TEXTS[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("source", [lambda: TEXTS, Counting])
@pytest.mark.parametrize("shape", [(2, 8), (4, 128)])
def test_stopping_and_resuming_changes_nothing(tok, source, shape):
    expected, found, state = listed(PackedLoader(TEXTS, tok, *shape)), [], None
    for count in cycle([0, 1, 3, 40]):
        resumed = PackedLoader(texts := source(), tok, *shape)
        if state:
            resumed.load_state_dict(json.loads(state))
        batches = listed(islice(resumed, count))
        found, state = found + batches, json.dumps(resumed.state_dict())
        if len(batches) < count:
            break
    assert found == expected
    assert json.loads(state)["batches"] == len(expected)
    assert getattr(texts, "read", 0) < len(TEXTS)


def test_a_source_resumes_early_in_its_second_epoch(tok):
    class Epochs(Counting):
        def __iter__(self):
            for _ in range(len(TEXTS) - self.at % len(TEXTS)):
                self.at += 1
                yield f"{(self.at - 1) // len(TEXTS)} {TEXTS[(self.at - 1) % len(TEXTS)]}"

    first, resumed = PackedLoader(Epochs(), tok, 1, 2), PackedLoader(Epochs(), tok, 1, 2)
    listed(first)
    next(batches := iter(first))
    resumed.load_state_dict(first.state_dict())
    assert listed(resumed) == listed(batches)


def test_a_table_is_not_taken_for_its_column_names(tok):
    with pytest.raises(GputokError, match="not dict"):
        PackedLoader({"text": TEXTS}, tok, 2, 8)


def test_a_datasets_stream_resumes(tok):
    Dataset = pytest.importorskip("datasets").Dataset

    class Texts:
        def __init__(self):
            self.rows = Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(num_shards=3)
            self.state_dict, self.load_state_dict = self.rows.state_dict, self.rows.load_state_dict

        def __iter__(self):
            return (row["text"] for row in self.rows)

    first, second = PackedLoader(Texts(), tok, 2, 64), PackedLoader(Texts(), tok, 2, 64)
    start = listed(islice(first, 9))
    second.load_state_dict(first.state_dict())
    assert start + listed(second) == listed(PackedLoader(TEXTS, tok, 2, 64))


def test_another_tokenizer_or_shape_is_refused(tok):
    state = PackedLoader(TEXTS, tok, 2, 16).state_dict()
    for other, name in (
        (PackedLoader(TEXTS, tok, 2, 8), "seq_len"),
        (PackedLoader(TEXTS, trained.load("spm bpe"), 2, 16), "tokenizer"),
    ):
        with pytest.raises(GputokError, match=f"another {name}"):
            other.load_state_dict(state)


def test_errors_surface_and_threads_end(tok):
    with pytest.raises(TypeError, match="Document 400 is NoneType"):
        list(PackedLoader([*TEXTS, None], tok, 2, 16))
    assert next(iter(PackedLoader(cycle(TEXTS), tok, 2, 16))).input_ids.shape == (2, 16)
    assert "gputok-ahead" not in [thread.name for thread in threading.enumerate()]


def train_one_rank(rank, tok, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(len(tok), 2)), []
    for batch in PackedLoader(TEXTS, tok, 2, 32, rank, 2):
        model(batch.input_ids).sum().backward()
        seen.append(batch.input_ids)
    torch.save(torch.stack(seen), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_share_the_data_and_stop_together(tok, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_one_rank, (tok, tmp_path), nprocs=2)
    together = torch.stack([torch.load(tmp_path / f"{rank}.pt") for rank in range(2)], dim=1).ravel()
    everything = tok.encode_batch(TEXTS, add_eos=True).ids
    assert torch.equal(together, everything[: len(everything) // 128 * 128])


def test_a_state_resumes_on_another_number_of_ranks(tok):
    first, second = PackedLoader(TEXTS, tok, 2, 16, 1, 2), PackedLoader(TEXTS, tok, 4, 16)
    listed(islice(first, 11))
    second.load_state_dict(first.state_dict())
    assert listed(second) == listed(PackedLoader(TEXTS, tok, 4, 16))[11:]


def test_a_source_is_told_the_epoch(tok):
    class Rotating(list):
        def set_epoch(self, epoch):
            self[:] = TEXTS[epoch:] + TEXTS[:epoch]

    first, second = (PackedLoader(Rotating(TEXTS), tok, 2, 16) for _ in range(2))
    first.set_epoch(3)
    start = listed(islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert start + listed(second) == listed(PackedLoader(TEXTS[3:] + TEXTS[:3], tok, 2, 16))


def test_special_tokens_in_documents_are_text_unless_matching_is_asked_for(tok):
    def ends(texts, **options):
        return sum(int(b.input_ids.eq(2).sum()) for b in PackedLoader(texts, tok, 1, 1, **options))

    few, most = ["a", "b</s>c", "d"], ["a</s>", "b</s>c", "d"]
    assert (ends(few), ends(few, split_special_tokens=False)) == (3, 4)
    with pytest.raises(
        GputokError, match=r"2 of the first 3 documents .* such as </s>.*split_special_tokens"
    ):
        ends(most)
    assert (ends(most, split_special_tokens=True), ends(most, split_special_tokens=False)) == (3, 5)


@pytest.mark.parametrize("version", [2, 3])
def test_a_resumed_stream_keeps_its_setting_for_special_tokens(version, tok):
    texts = [f"<s>{text}" for text in TEXTS[:40]]
    first, second = (
        PackedLoader(texts, tok, 2, 16, split_special_tokens=False),
        PackedLoader(texts, tok, 2, 16),
    )
    next(batches := iter(first))
    state = first.state_dict() | {"version": version}
    if version == 2:  # Matching was the default, and was not stored.
        del state["split_special_tokens"]
    second.load_state_dict(state)
    assert listed(second) == listed(batches)
    with pytest.raises(GputokError, match="another split_special_tokens"):
        PackedLoader(texts, tok, 2, 16, split_special_tokens=True).load_state_dict(state)


def test_shards_and_batches_are_made_on_a_gpu(fake_gpu, tok, tmp_path):
    texts = [" ".join(TEXTS)] * 2
    on_gpu, expected = tok.to("cuda"), listed(PackedLoader(texts, tok, 2, 512))
    for source in (texts, corpus_of(texts, on_gpu, tmp_path, shard_bytes=1 << 20)):
        batches = list(PackedLoader(source, on_gpu, 2, 512))
        assert (batches[0].input_ids.device.type, listed(b.to("cpu") for b in batches)) == ("cuda", expected)
