"""A process that times one peer, so that no two share a heap, a thread pool or a version."""

import gc
import hashlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import corpus, megabytes
from benchmarks.peers import PEERS, THREADS

# Task: the corpus, the rows in a batch, and the tokens that each is cut to.
BATCHES = {"64 chat messages": ("chat", 64, 128), "256 documents to 512": ("english", 256, 512)}


def digest(ids: Any) -> str:
    return hashlib.sha256(np.asarray(ids, np.int64).tobytes()).hexdigest()


def measure(peer_name: str, data: Path, tokenizer: str, task: str) -> dict[str, Any]:
    """Loads afresh, warms up on a quarter of a corpus, and times the rest once."""
    peer = PEERS[peer_name][0](data, tokenizer)
    name, rows, longest = BATCHES.get(task, (task, 0, 0))
    warm, texts = corpus(data, name)
    gc.collect()
    if not rows:
        size = megabytes(texts)
        peer.encode(warm)
        start = time.perf_counter()
        result = peer.encode(texts)
        return {"value": size / (time.perf_counter() - start), "ids": digest(peer.flatten(result))}
    for first in range(0, len(warm), rows):
        peer.pad(warm[first : first + rows], longest)
    seconds, kept = [], []
    for first in range(0, min(len(texts) - rows + 1, 300 * rows), rows):
        batch = texts[first : first + rows]
        start = time.perf_counter()
        ids, mask = peer.pad(batch, longest)
        seconds.append(time.perf_counter() - start)
        kept.append(ids.cpu().numpy()[mask.cpu().numpy() == 1])
    return {"value": 1e6 * statistics.median(seconds), "ids": digest(np.concatenate(kept))}


class Worker:
    def __init__(self, peer: str, data: Path, threads: int, packages: Path | None = None) -> None:
        paths = os.pathsep.join(filter(None, (str(packages or ""), os.environ.get("PYTHONPATH"))))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", peer, str(data)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ
            | {"RAYON_NUM_THREADS": str(threads), "PYTHONPATH": paths, "GPUTOK_REQUIRE_CUDA": "1"},
        )

    def measure(self, tokenizer: str, task: str) -> dict[str, Any]:
        print(json.dumps([tokenizer, task]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or '{"error": "the process died"}')

    def close(self) -> None:
        self.process.communicate()


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    for line in sys.stdin:
        try:
            answer = measure(sys.argv[1], Path(sys.argv[2]), *json.loads(line))
        except Exception as error:
            answer = {"error": repr(error)}
        print(json.dumps(answer), flush=True)
