"""A training run as a user would write it: `training_script.py FOLDER STEPS`, under torchrun."""

import os
import sys
from itertools import islice
from pathlib import Path

import torch
from torch import distributed

import gputok

ROWS, SEQ_LEN = 4, 64  # Of each step, on all the ranks together.


def train(folder, steps):
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    tok, corpus = gputok.Tokenizer.from_pretrained(folder, "cpu"), gputok.CorpusDataset(folder / "shards")
    loader = gputok.PackedLoader(corpus, tok, ROWS // ranks, SEQ_LEN, rank, ranks, seed=0)
    model = torch.nn.Embedding.from_pretrained(torch.zeros(len(tok), len(tok)), freeze=False)
    if (checkpoint := folder / "checkpoint.pt").exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])

    shared, seen = torch.nn.parallel.DistributedDataParallel(model), []
    for batch in islice(loader, steps):
        logits = shared(batch.input_ids)[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.labels[:, 1:].flatten())
        loss.backward()
        model.weight.data -= 100 * model.weight.grad
        model.zero_grad()
        seen.append((batch.input_ids.tolist(), loss.item()))

    torch.save(seen, folder / f"rank {rank} of {ranks}.pt")
    if rank == 0:
        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    train(Path(sys.argv[1]), int(sys.argv[2]))
