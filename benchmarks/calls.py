"""Single calls: short strings, truncation and long runs."""

import functools
import statistics
import time
from pathlib import Path

import tokenizers
import torch

from benchmarks.data import corpus, long_runs, tokenizer_bytes
from benchmarks.report import Table
from gputok import Tokenizer


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(*works, rounds: int = 5) -> list[float]:
    """They take turns."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def load(data: Path, name: str, device: str = "cpu") -> Tokenizer:
    return Tokenizer.from_bytes(tokenizer_bytes(data, name), device)


def single_calls(data: Path) -> Table:
    rows = [row for name in ("gpt2", "bert", "t5") for row in _single_calls(data, name)]
    return Table("Single calls", rows)


def _single_calls(data: Path, name: str):
    from transformers import PreTrainedTokenizerFast

    tok, reference = (load(data, name), tokenizers.Tokenizer.from_str(tokenizer_bytes(data, name).decode()))
    wrapped = PreTrainedTokenizerFast(tokenizer_object=reference)

    def row(task, ours, theirs, against):
        return {
            "tokenizer": name,
            "task": task,
            "gputok": ours,
            "other": theirs,
            "against": against,
            "ratio": theirs / ours,
        }

    messages = corpus(data, "chat")[1]
    ours, theirs = iter(messages), iter(messages)
    times = medians(lambda: tok(next(ours)), lambda: wrapped(next(theirs), return_tensors="pt"), rounds=3000)
    yield row("one short string to tensors, µs", *(1e6 * t for t in times), "transformers")

    warm, texts = corpus(data, "english")
    tok.encode_batch(warm)
    whole = "\n".join(texts)
    cut, full = (iter([whole[at : at + 10**6] for at in range(0, 9 * 10**6, 10**6)]) for _ in range(2))
    times = medians(lambda: tok(next(cut), max_length=128), lambda: tok(next(full)), rounds=9)
    yield row("1 MB cut to 128 tokens, ms", *(1e3 * t for t in times), "gputok, not cut")


def scaling(data: Path, names) -> Table:
    rows, small, large = [], long_runs(300_000), long_runs(3_000_000)
    for name in names:
        tok, row = load(data, name), {"tokenizer": name}
        encode = functools.partial(tok.encode_batch, dtype=torch.int32)
        for kind in small:
            one, ten = medians(
                *(functools.partial(encode, texts[kind]) for texts in (small, large)), rounds=9
            )
            row[kind] = f"{1e3 * ten:.0f} ({ten / one:.1f})"
        rows.append(row)
    return Table("One text with no word boundary: milliseconds for 3 MB (times those for 300 kB)", rows)
