"""Runs the benchmarks, prints their tables, and saves the results and a chart."""

import argparse
import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.compare import Comparison
from benchmarks.data import TOKENIZERS
from benchmarks.report import Table, save
from gputok.runtime import cache

# Each section's function, and what it takes after the data folder. A section's module is imported only
# when it runs, since a machine that only times its GPU may lack the peers.
_TOKENIZERS = object()
SECTIONS = {
    "throughput": (),
    "latency": (),
    "positions": ("positions.positions",),
    "kernels": ("kernels.kernel_times", _TOKENIZERS, ["english", "multilingual"]),
    "serial": ("kernels.serial_shares", ["gpt2", "qwen3"]),
    "calls": ("calls.single_calls",),
    "scaling": ("calls.scaling", _TOKENIZERS),
    "chat": ("chat.chat",),
    "batches": ("batches.batches",),
    "decoding": ("decoding.decoding",),
    "serving": ("serving.serving",),
    "transformers": ("accelerated.accelerated",),
    "startup": ("startup.startup",),
    "imports": ("startup.imports",),
    "training": ("training.training",),
    "loader": ("streams.loader",),
    "feeding": ("feeding.feeding",),
    "corpus": ("streams.corpora",),
    "chat-corpus": ("batches.chat_corpus",),
    "estimates": ("gpu.estimates", _TOKENIZERS),
    "decoding-estimates": ("decoding_model.decoding_estimates",),
    "gpu": ("gpu.on_device", _TOKENIZERS),
}


def tokenizers_1() -> Path:
    """It needs a folder of its own, since transformers pins 0.23."""
    folder = cache.folder() / "tokenizers-1.0"
    if not folder.exists():
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--target",
            folder,
            "tokenizers==1.0.*",
        ]
        subprocess.run(install, check=True)
    return folder


def measure(section: str, options: argparse.Namespace) -> dict[str, Table]:
    data, names = options.data, options.tokenizers
    if section in ("throughput", "latency"):
        with contextlib.closing(
            Comparison(data, options.threads, options.rounds, tokenizers_1())
        ) as comparison:
            return {section: getattr(comparison, section)(names)}
    if section == "gpu" and not torch.cuda.is_available():
        print("There is no GPU, so there are no GPU times.\n")
        return {}
    place, *arguments = SECTIONS[section]
    module, function = place.split(".")
    measure = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    tables = measure(data, *(names if each is _TOKENIZERS else each for each in arguments))
    return {section: tables} if isinstance(tables, Table) else tables


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds tokenizers/ and corpus/")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--tokenizers", nargs="+", choices=TOKENIZERS, default=list(TOKENIZERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    os.environ |= {"RAYON_NUM_THREADS": str(options.threads), "GPUTOK_REQUIRE_CUDA": "1"}
    torch.set_num_threads(options.threads)
    for section in options.only:
        tables = measure(section, options)
        save(options.out, options.threads, tables)
        print(*(table.markdown() for table in tables.values()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
