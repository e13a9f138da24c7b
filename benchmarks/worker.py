"""A process that times one peer, so that no two share a heap, a thread pool or a version."""

import gc
import json
import os
import statistics
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.data import corpus, megabytes
from benchmarks.peers import PEERS, THREADS

# Task: the corpus, the rows in a batch, and the tokens that each is cut to.
BATCHES = {"64 chat messages": ("chat", 64, 128), "256 documents to 512": ("english", 256, 512)}
_MOST_BATCHES = 300


def checksum(ids: Any) -> int:
    return zlib.crc32(np.asarray(ids, np.int64).tobytes())


class Timer:
    """What a worker's process can be asked."""

    def __init__(self, peer: str, data: Path) -> None:
        self._load, self._data = PEERS[peer][0], data

    def load(self, tokenizer: str) -> None:
        self._peer = self._load(self._data, tokenizer)

    def measure(self, task: str, share: float) -> tuple[float, list[int]]:
        """Warms up on a quarter of a corpus and times the rest once, or the first `share` of both.

        Returns MB/s, or µs for a batch, and a checksum for each row.
        """
        name, rows, longest = BATCHES.get(task, (task, 0, 0))
        warm, texts = (part[: max(int(share * len(part)), rows)] for part in corpus(self._data, name))
        gc.collect()
        if rows:
            return self._time_batches(warm, texts[: _MOST_BATCHES * rows], rows, longest)
        size = megabytes(texts)
        self._peer.encode(warm)
        start = time.perf_counter()
        result = self._peer.encode(texts)
        return size / (time.perf_counter() - start), list(map(checksum, self._peer.rows(result)))

    def _time_batches(
        self, warm: list[str], texts: list[str], rows: int, longest: int
    ) -> tuple[float, list[int]]:
        for first in range(0, len(warm), rows):
            self._peer.pad(warm[first : first + rows], longest)
        seconds, checksums = [], []
        for first in range(0, len(texts) - rows + 1, rows):
            batch = texts[first : first + rows]
            start = time.perf_counter()
            ids, mask = self._peer.pad(batch, longest)
            seconds.append(time.perf_counter() - start)
            checksums += [
                checksum(row[kept == 1]) for row, kept in zip(ids.cpu().numpy(), mask.cpu().numpy())
            ]
        return 1e6 * statistics.median(seconds), checksums

    def checksum_of(self, task: str, row: int) -> int:
        name, _, longest = BATCHES.get(task, (task, 0, None))
        text = corpus(self._data, name)[1][row]
        return checksum(self._peer.rows(self._peer.encode([text]))[0][:longest])


class PeerError(Exception):
    """A peer raised, or its process died."""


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

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the process's `Timer`."""
        print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)
        error, result = json.loads(self.process.stdout.readline() or '["the process died", null]')
        if error:
            raise PeerError(error)
        return result

    def close(self) -> None:
        self.process.communicate()


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    timer = Timer(sys.argv[1], Path(sys.argv[2]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = None, getattr(timer, method)(*arguments)
        except Exception as error:
            answer = repr(error), None
        print(json.dumps(answer), flush=True)
