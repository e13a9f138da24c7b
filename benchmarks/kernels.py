"""Where the time goes on the CPU: each kernel's share."""

import functools
import statistics
import time
from array import array
from collections import Counter
from pathlib import Path

import torch

from benchmarks.data import corpus, megabytes, tokenizer_bytes
from benchmarks.report import Table
from gputok import Tokenizer
from gputok.backends.cpu.backend import CpuBackend
from gputok.backends.program import Launcher
from gputok.collate.encoder import Encoder
from gputok.runtime.signature import flatten
from gputok.structures.tensors import CPU


class TimedLauncher(Launcher):
    """Runs a program a kernel at a time, and adds up the time of each."""

    def __init__(self) -> None:
        self.seconds, self._flags = Counter(), []

    def link(self, steps, scratch, again):
        once, flag = torch.zeros(1, dtype=torch.int64), again.numpy().data
        self._flags.append(once)  # The chains hold only its address.
        alone = [(_label(*step), Launcher().link([step], scratch, once)) for step in steps]

        def run():
            while True:
                for name, kernel in alone:
                    start = time.perf_counter()
                    kernel()
                    self.seconds[name] += time.perf_counter() - start
                if not flag[0]:
                    return

        return run


def _label(kernel, arguments) -> str:
    """A rewrite is named for its rule."""
    return type(arguments[0]).__name__ if kernel.name.startswith("rewrite") else kernel.name


def kernel_seconds(tok: Tokenizer, warm: list[str], texts: list[str]) -> dict[str, float]:
    """With caches that know only `warm`. torch must be set to one thread."""
    twin, launcher = tok.to(CPU), TimedLauncher()
    twin._encoder = Encoder(CpuBackend(tok._encoder.backend.pipeline, launcher), CPU)
    twin.encode_batch(warm, add_special_tokens=False, dtype=torch.int32)
    launcher.seconds.clear()
    start = time.perf_counter()
    twin.encode_batch(texts, add_special_tokens=False, dtype=torch.int32)
    return {**launcher.seconds, "the rest": time.perf_counter() - start - launcher.seconds.total()}


def kernel_times(data: Path, tokenizers, corpora) -> Table:
    threads, rows = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for name in tokenizers:
        tok = Tokenizer.from_bytes(tokenizer_bytes(data, name), CPU)
        for text in corpora:
            warm, texts = corpus(data, text)
            size = megabytes(texts)
            costs = {stage: 1e3 * spent / size for stage, spent in kernel_seconds(tok, warm, texts).items()}
            stages = ", ".join(f"{stage} {cost:.2f}" for stage, cost in costs.items())
            rows.append({"tokenizer": name, "text": text, "all": sum(costs.values()), "kernels": stages})
    torch.set_num_threads(threads)
    return Table("Nanoseconds for each byte, on one thread", rows)


class ParallelLauncher(Launcher):
    """Adds up the time in the native calls that any number of threads can make at once."""

    seconds = 0.0

    def _timed(self, call, *arguments):
        start = time.perf_counter()
        call(*arguments)
        self.seconds += time.perf_counter() - start

    def link(self, steps, scratch, again):
        return functools.partial(self._timed, super().link(steps, scratch, again))

    def launch(self, kernel, items, *arguments):
        words = [0, items, 0, 0, 0]
        call = kernel.on_host(flatten(arguments, words)).call
        self._timed(call, array("q", words).tobytes())


def serial_shares(data: Path, names) -> Table:
    """The text repeats, so the caches know it all, and the share is as large as it gets."""
    threads, rows = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for name in names:
        tok, launcher = Tokenizer.from_bytes(tokenizer_bytes(data, name), CPU), ParallelLauncher()
        tok._encoder = Encoder(CpuBackend(tok._encoder.backend.pipeline, launcher), CPU)
        rows.append({"tokenizer": name})
        for text in ("english", "python", "multilingual", "chat"):
            once, shares = corpus(data, text)[1], []
            texts = once * round(64 / megabytes(once))
            for _ in range(3):
                launcher.seconds, start = 0.0, time.perf_counter()
                result = tok.encode_batch(texts, add_special_tokens=False, dtype=torch.int32)
                shares.append(100 * (1 - launcher.seconds / (time.perf_counter() - start)))
                del result
            rows[-1][text] = statistics.median(shares)
    torch.set_num_threads(threads)
    return Table("Percent of a call on 64 MB that is serial or holds the GIL", rows)
