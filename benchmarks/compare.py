"""Throughput and batch latency, beside the peers."""

import statistics
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks.data import CORPORA
from benchmarks.peers import PEERS
from benchmarks.report import Table
from benchmarks.worker import BATCHES, Worker

Cells = dict[tuple[str, str], dict[str, float]]  # (tokenizer, task) to each peer's median.
_HOPELESS = 4  # A peer this many times behind the best other is timed in the first round only.


class Comparison:
    def __init__(self, data: Path, threads: int, rounds: int, tokenizers_1: Path | None) -> None:
        self.rounds = rounds
        absent = {"tokenizers 1.0": not tokenizers_1, "gputok CUDA": not torch.cuda.is_available()}
        self.workers = {
            peer: Worker(peer, data, threads, tokenizers_1 if peer == "tokenizers 1.0" else None)
            for peer in PEERS
            if not absent.get(peer)
        }

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def cell(self, tokenizer: str, task: str) -> dict[str, float]:
        """Peers take turns. One whose ids differ from the reference's is timed, and named."""
        peers = [peer for peer in self.workers if tokenizer in PEERS[peer][1]]
        values: dict[str, list[float]] = {}
        expected, sign = None, -1 if task in BATCHES else 1
        for _ in range(self.rounds):
            for peer in peers:
                answer = self.workers[peer].measure(tokenizer, task)
                expected = expected or answer.get("ids")
                if problem := answer.get("error") or (
                    answer["ids"] != expected and "other ids than the reference"
                ):
                    if peer.startswith("gputok"):
                        raise SystemExit(f"{peer} on {tokenizer}, {task}: {problem}")
                    print(f"{peer} on {tokenizer}, {task}: {problem}", file=sys.stderr)
                if "value" in answer:
                    values.setdefault(peer, []).append(answer["value"])
            speeds = {peer: found[0] ** sign for peer, found in values.items()}
            best = max((speed for peer, speed in speeds.items() if not peer.startswith("gputok")), default=0)
            peers = [p for p, speed in speeds.items() if p.startswith("gputok") or speed * _HOPELESS > best]
        return {peer: statistics.median(found) for peer, found in values.items()}

    def throughput(self, tokenizers: Iterable[str]) -> Table:
        cells = {(name, task): self.cell(name, task) for name in tokenizers for task in CORPORA}
        return _table("From list[str] to ids, MB/s", cells, higher_is_better=True)

    def latency(self, tokenizers: Iterable[str]) -> Table:
        cells = {(name, task): self.cell(name, task) for name in tokenizers for task in BATCHES}
        return _table("From list[str] to padded int64 tensors, µs a batch", cells, higher_is_better=False)


def _table(title: str, cells: Cells, higher_is_better: bool) -> Table:
    rows = []
    for (tokenizer, task), values in cells.items():
        ours = {peer: value for peer, value in values.items() if peer.startswith("gputok")}
        others = sorted(
            (item for item in values.items() if item[0] not in ours),
            key=lambda item: item[1],
            reverse=higher_is_better,
        )
        (best, value), rest = others[0], others[1:]
        rows.append(
            {"tokenizer": tokenizer, "text": task, **ours, "best peer": value, "which": best}
            | {"ratio": (ours["gputok"] / value) ** (1 if higher_is_better else -1)}
            | {"others": ", ".join(f"{peer} {figure:.0f}" for peer, figure in rest)}
        )
    ratios = [row["ratio"] for row in rows]
    return Table(
        title,
        rows,
        f"Ratio: least {min(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}.",
    )
