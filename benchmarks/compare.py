"""Throughput and batch latency, beside the peers."""

import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.data import CORPORA
from benchmarks.peers import PEERS
from benchmarks.report import Table
from benchmarks.worker import BATCHES, PeerError, Worker

_HOPELESS = 2  # A peer this many times behind the best other, in every task, is timed in one round only.
# These take seconds for a corpus, and learn little from it, so they get only this much of each.
_SHARES = {"tokenizers 0.23": 1 / 16, "tiktoken": 1 / 4}


@dataclass
class Cell:
    """One task with one tokenizer."""

    sign: int  # 1 if a higher value is better, otherwise -1.
    values: dict[str, list[float]] = field(default_factory=dict)  # By peer and round.
    wrong: set[str] = field(default_factory=set)  # Peers whose ids are not the reference's.

    def median(self, peer: str) -> float:
        return statistics.median(self.values[peer])

    def lead(self, peer: str, other: str) -> float:
        return (self.median(peer) / self.median(other)) ** self.sign

    def others(self) -> list[str]:
        """The peers, fastest first."""
        peers = (peer for peer in self.values if not _is_ours(peer))
        return sorted(peers, key=lambda peer: -self.sign * self.median(peer))

    def best(self) -> str:
        return next(peer for peer in self.others() if peer not in self.wrong)

    def is_contested_by(self, peer: str) -> bool:
        return peer in self.values and peer not in self.wrong and self.lead(self.best(), peer) < _HOPELESS


def _is_ours(peer: str) -> bool:
    return peer.startswith("gputok")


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

    def throughput(self, tokenizers: Iterable[str]) -> Table:
        return self._table("From list[str] to ids, MB/s", tokenizers, CORPORA, 1)

    def latency(self, tokenizers: Iterable[str]) -> Table:
        return self._table("From list[str] to padded int64 tensors, µs a batch", tokenizers, BATCHES, -1)

    def _table(self, title: str, tokenizers: Iterable[str], tasks: Iterable[str], sign: int) -> Table:
        rows = [
            {"tokenizer": name, "text": task, **columns_of(cell)}
            for name in tokenizers
            for task, cell in self._cells(name, tasks, sign).items()
        ]
        ratios = [row["ratio"] for row in rows]
        mean = statistics.geometric_mean(ratios)
        return Table(title, rows, f"Ratio: least {min(ratios):.2f}, geometric mean {mean:.2f}.")

    def _cells(self, tokenizer: str, tasks: Iterable[str], sign: int) -> dict[str, Cell]:
        """In each round every peer loads the tokenizer afresh, and then they take turns at each task."""
        cells = {task: Cell(sign) for task in tasks}
        peers = [peer for peer in self.workers if tokenizer in PEERS[peer][1]]
        reference = peers[0]
        for number in range(self.rounds):
            peers = [peer for peer in peers if self._ask(peer, "load", tokenizer) is not PeerError]
            for task, cell in cells.items():
                checksums = {}
                for peer in peers:
                    if (answer := self._ask(peer, "measure", task, _SHARES.get(peer, 1))) is not PeerError:
                        cell.values.setdefault(peer, []).append(answer[0])
                        checksums[peer] = answer[1]
                if number == 0:
                    cell.wrong = self._wrong_peers(reference, tokenizer, task, checksums)
            peers = [p for p in peers if _is_ours(p) or any(c.is_contested_by(p) for c in cells.values())]
        return cells

    def _ask(self, peer: str, *question: Any) -> Any:
        """The answer, or PeerError if another library fails."""
        try:
            return self.workers[peer].ask(*question)
        except PeerError as error:
            if _is_ours(peer):
                raise
            print(f"{peer} failed to {question[0]} {question[1]}: {error}", file=sys.stderr)
            return PeerError

    def _wrong_peers(
        self, reference: str, tokenizer: str, task: str, checksums: dict[str, list[int]]
    ) -> set[str]:
        """Where a peer's row differs from gputok's, the reference decides."""
        wrong = set()
        for peer, found in checksums.items():
            row = next((k for k, (a, b) in enumerate(zip(found, checksums["gputok"])) if a != b), None)
            if row is None:
                continue
            if (
                _is_ours(peer)
                or self.workers[reference].ask("checksum_of", task, row) != checksums["gputok"][row]
            ):
                raise SystemExit(f"gputok has wrong ids for {tokenizer} in row {row} of {task}.")
            wrong.add(peer)
        return wrong


def columns_of(cell: Cell) -> dict[str, Any]:
    best = cell.best()
    others = (
        f"{peer} {cell.median(peer):.0f}" + " (wrong ids)" * (peer in cell.wrong)
        for peer in cell.others()
        if peer != best
    )
    return {
        **{peer: cell.median(peer) for peer in cell.values if _is_ours(peer)},
        "best peer": cell.median(best),
        "which": best,
        "ratio": cell.lead("gputok", best),
        "others": ", ".join(others),
    }
