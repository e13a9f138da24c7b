"""`PackedDataset`, and the held-out sets that go into it."""

import math
import pickle
import socket
import subprocess
import sys

import pytest
import torch

from gputok import CorpusDataset, GputokError, PackedLoader
from gputok.loader import PackedDataset
from tests.loader import trainer_script
from tests.loader.helpers import listed, logits_apart, split_at_eos, tiny_model


@pytest.mark.parametrize("packing", ["split", "whole"])
@pytest.mark.parametrize("seq_len", [7, 64, 3000])
def test_the_rows_are_the_loaders_that_have_a_label(packing, seq_len, small_windows, tok, corpus, chats):
    options = {"seed": 3, "packing": packing, "weights": [1, 4]}
    batches = listed(PackedLoader([corpus, chats], tok, 1, seq_len, drop_last=False, **options))
    rows = [{name: row for name, (row,) in batch.items()} for batch in batches]
    expected = [row for row in rows if max(row["labels"]) >= 0]
    dataset = pickle.loads(pickle.dumps(PackedDataset([corpus, chats], tok, seq_len, **options)))
    assert len(dataset) == len(expected) <= len(rows) - (seq_len < 100)
    chosen = [*range(0, len(expected), len(expected) // 200 + 1), -1][::-1]
    assert listed(dataset[k] for k in chosen) == [expected[k] for k in chosen]


def test_what_is_no_corpus_is_refused(tok, texts):
    with pytest.raises(GputokError, match="must be a CorpusDataset"):
        PackedDataset(texts, tok, 16)


def documents(corpus):
    return [tuple(ids.tolist()) for ids in corpus]


def test_a_split_has_each_document_on_one_side(tok, chats):
    rest, held_out = pickle.loads(pickle.dumps(chats.split(0.2, seed=1)))
    sides = *rest.split(0.5), held_out
    assert [len(side) for side in sides] == [78, 78, 39]
    assert sorted(ids for side in sides for ids in documents(side)) == sorted(documents(chats))
    assert documents(held_out) == documents(chats.split(0.2, 1)[1]) != documents(chats.split(0.2)[1])
    for side in sides:
        labels = torch.cat([side.labels(k) for k in range(len(side))])
        assert side.manifest["tokens"] == len(labels)


def test_a_side_goes_wherever_a_corpus_does(small_windows, tok, corpus):
    rest, held_out = corpus.split(0.1)
    for side, windows in zip((rest, held_out), CorpusDataset(corpus._folder, seq_len=50).split(0.1)):
        assert split_at_eos(PackedLoader(side, tok, 2, 32, drop_last=False)) == documents(side)
        assert sorted(split_at_eos(PackedLoader(side, tok, 2, 32, seed=0, drop_last=False))) == sorted(
            documents(side)
        )
        assert torch.cat(list(windows)).equal(torch.cat(list(side))[: len(windows) * 50])
    with pytest.raises(GputokError, match="another corpus"):
        PackedLoader(rest, tok, 2, 32).load_state_dict(
            PackedLoader(corpus.split(0.1, 1)[0], tok, 2, 32).state_dict()
        )


@pytest.mark.parametrize("fraction", [0, 1, 10, "0.1", math.nan])
def test_a_fraction_is_between_0_and_1(fraction, corpus):
    with pytest.raises(GputokError, match="between 0 and 1"):
        corpus.split(fraction)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_trainer_keeps_documents_apart(has_tokenizer, tok, corpus, tmp_path):
    """With a tokenizer, its default collator is one that adds an attention mask."""
    pytest.importorskip("accelerate")
    trainer = trainer_script.trainer(
        tiny_model(tok),
        tok,
        corpus,
        tmp_path,
        processing_class=tok.as_transformers() if has_tokenizer else None,
    )
    batch = next(iter(trainer.get_eval_dataloader()))
    assert batch["position_ids"].eq(0).sum() > len(batch["position_ids"])
    torch.testing.assert_close(
        trainer.model(**batch).logits, logits_apart(trainer.model, batch), atol=1e-4, rtol=0
    )


def test_a_trainer_learns_and_resumes_exactly(tok, chats, tmp_path):
    pytest.importorskip("accelerate")
    first, resumed = (trainer_script.trainer(tiny_model(tok), tok, chats, tmp_path) for _ in range(2))
    before = first.evaluate()["eval_loss"]
    first.train()
    assert all(math.isfinite(entry["loss"]) for entry in first.state.log_history if "loss" in entry)
    assert first.evaluate()["eval_loss"] < before
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    torch.testing.assert_close(resumed.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="the script names Linux's loopback interface")
@pytest.mark.slow
def test_two_processes_train_evaluate_and_resume(tok, chats, tmp_path):
    pytest.importorskip("accelerate")
    tok.save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    command = sys.executable, "-m", "torch.distributed.run", *options, "-m", trainer_script.__name__
    subprocess.run([*command, tmp_path, chats._folder], check=True, timeout=300)
    (before, after, resumed), other = (torch.load(tmp_path / f"losses {rank}.pt") for rank in range(2))
    assert resumed == after < before
    assert other == [before, after, resumed]
