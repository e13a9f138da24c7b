"""What the CUDA back end costs: estimated anywhere, and timed where there is a GPU."""

import functools
from pathlib import Path

import torch

from benchmarks import gpu_model
from benchmarks.calls import load, medians
from benchmarks.data import corpus, long_runs, megabytes, tokenizer_bytes
from benchmarks.report import Table
from gputok import Text
from tools.simulated_gpu import simulated

FIXED = {"padding": "max_length", "max_length": 128}
_CORPORA = ("english", "python", "multilingual")
_LONG_RUN = 1 << 16


def estimates(data: Path, names) -> dict[str, Table]:
    """From the real PTX, run in the simulator."""
    rows, runs, messages = [], [], corpus(data, "chat")[1][:64]
    for name in names:
        content = tokenizer_bytes(data, name)
        tok = load(data, name)
        found = {
            text: gpu_model.measure(tok, content, messages + corpus(data, text)[1]).figures
            for text in _CORPORA
        }
        if not all(figures["exact"] for figures in found.values()):
            raise SystemExit(f"The PTX gave wrong ids for {name}: {found}")
        rows.append(
            {
                "tokenizer": name,
                **{f"{text}, GB/s": figures["gb_per_s"] for text, figures in found.items()},
                "64 messages, µs": found["english"]["batch_us"],
                "launches": found["english"]["launches"],
                "scratch bytes a byte": max(figures["scratch_per_byte"] for figures in found.values()),
            }
        )
        twin = simulated(tok, check_races=False)
        runs.append(
            {"tokenizer": name, **{k: _one_run(twin, text) for k, text in long_runs(_LONG_RUN).items()}}
        )
    return {
        "estimates": Table("ESTIMATES for an H100, from the simulator", rows),
        "long runs": Table("ESTIMATED milliseconds for 64 KiB with no word boundary", runs),
    }


def _one_run(twin, text: str) -> float:
    costs, _ = gpu_model.costs_of(twin, functools.partial(twin.encode_batch, "so " + text))
    return 1e3 * sum(cost.estimate().seconds for cost in costs)


def on_device(data: Path, names) -> dict[str, Table]:
    """The GPU's piece table does not learn, so repeating a text is fair here."""
    rows, kernels = [], []
    messages = corpus(data, "chat")[1][:64]
    batch = Text.from_strings(messages).to("cuda")
    for name in names:
        tok, row = load(data, name, "cuda"), {"tokenizer": name}
        encode = functools.partial(tok.encode_batch, dtype=torch.int32)
        for text in _CORPORA:
            texts = corpus(data, text)[1]
            texts *= round(gpu_model.LARGE / 1e6 / megabytes(texts))
            resident, size = Text.from_strings(texts).to("cuda"), megabytes(texts) / 1e3
            if not torch.equal(encode(resident).ids.cpu(), tok.to("cpu").encode_batch(texts).ids.int()):
                raise SystemExit(f"The GPU gave other ids than the CPU for {name} on {text}.")
            row[f"{text}, GB/s"] = size / _seconds(encode, resident)
            if text == "english":
                row["english from strings, GB/s"] = size / _seconds(encode, texts)
                kernels.append({"tokenizer": name, **_kernel_times(encode, resident)})
        row["64 messages, µs"] = 1e6 * _seconds(tok, batch, **FIXED)
        row["from strings, µs"] = 1e6 * _seconds(tok, messages, **FIXED)
        rows.append(row)
    device = torch.cuda.get_device_name()
    return {
        "gpu": Table(f"Measured on {device}", rows),
        "gpu kernels": Table(f"Microseconds in each kernel for 64 MB of English, on {device}", kernels),
    }


def _seconds(function, *arguments, **options) -> float:
    return medians(lambda: (function(*arguments, **options), torch.cuda.synchronize()), rounds=9)[0]


def _kernel_times(encode, text: Text) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        encode(text)
        torch.cuda.synchronize()
    return {row.key[:24]: row.device_time_total for row in profile.key_averages() if row.device_time_total}
