"""Where the time goes: each kernel's share, on the CPU and on a GPU."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from gputok.engine.engine import Engine
from gputok.runtime.schedule import CudaSchedule, Schedule

from benchmarks.data import corpus, megabytes, tokenizer_bytes
from benchmarks.report import Table
from gputok import Tokenizer
from gputok.collate.encoder import Encoder


def label(kernel_name: str, signature_or_arguments) -> str:
    """A rewrite is named for its rule."""
    first = signature_or_arguments[0]
    return (
        (first[0] if type(first) is tuple else type(first)).__name__
        if kernel_name.startswith("rewrite")
        else kernel_name
    )


def on_schedule(tok: Tokenizer, schedule: Schedule) -> Tokenizer:
    """A twin of a tokenizer that runs on an instrumented schedule."""
    twin, engine = tok.to(schedule.device), tok._encoder.engine
    twin._encoder = Encoder(Engine(engine.spec, schedule, engine.host_pipeline), schedule.device)
    return twin


class _Timing:
    def bind(self, kernel, items, arguments):
        return self.bind_tensor_op(label(kernel.name, arguments), super().bind(kernel, items, arguments))

    def bind_tensor_op(self, name, operation):
        wait = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None

        def timed():
            wait()
            start = time.perf_counter()
            operation()
            wait()
            self.seconds[name] += time.perf_counter() - start

        return timed


@dataclass(frozen=True)
class TimedHost(_Timing, Schedule):
    seconds: Counter = field(default_factory=Counter, compare=False)


@dataclass(frozen=True)
class TimedCuda(_Timing, CudaSchedule):
    seconds: Counter = field(default_factory=Counter, compare=False)


def kernel_times(data: Path, tokenizers, corpora, device: str = "cpu") -> Table:
    threads, rows = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for name in tokenizers:
        tok = Tokenizer.from_bytes(tokenizer_bytes(data, name), device)
        for text in corpora:
            schedule = TimedCuda(tok.device) if device == "cuda" else TimedHost()
            timed, (warm, texts) = on_schedule(tok, schedule), corpus(data, text)
            timed.encode_batch(warm, add_special_tokens=False, dtype=torch.int32)
            schedule.seconds.clear()
            start = time.perf_counter()
            timed.encode_batch(texts, add_special_tokens=False, dtype=torch.int32)
            total, size = time.perf_counter() - start, megabytes(texts)
            shares = {**schedule.seconds, "the rest": total - schedule.seconds.total()}
            stages = ", ".join(f"{stage} {1e3 * seconds / size:.2f}" for stage, seconds in shares.items())
            rows.append({"tokenizer": name, "text": text, "all": 1e3 * total / size, "kernels": stages})
    torch.set_num_threads(threads)
    return Table(f"Nanoseconds for each byte, on {'the GPU' if device == 'cuda' else 'one thread'}", rows)
