"""Runs the benchmarks, prints their tables, and saves the results and a chart."""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import calls, feeding, gpu, serving, startup, streams, training
from benchmarks.compare import Comparison
from benchmarks.data import TOKENIZERS
from benchmarks.kernels import kernel_times
from benchmarks.report import Table, save
from gputok.runtime import cache

SECTIONS = (
    "throughput",
    "latency",
    "calls",
    "serving",
    "startup",
    "transformers",
    "scaling",
    "kernels",
    "training",
    "estimates",
    "loader",
    "feeding",
    "corpus",
    "gpu",
)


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
    if section == "training":
        return training.training(data)
    if section == "transformers":
        # Imported here, since a machine that only times its GPU may lack these peers.
        from benchmarks.accelerated import accelerated

        return {section: accelerated(data)}
    if section == "estimates":
        return gpu.estimates(data, names)
    if section == "gpu":
        if not torch.cuda.is_available():
            print("There is no GPU, so there are no GPU times.\n")
            return {}
        return gpu.on_device(data, names)
    tables = {
        "calls": lambda: calls.single_calls(data),
        "serving": lambda: serving.serving(data),
        "startup": lambda: startup.startup(data),
        "scaling": lambda: calls.scaling(data, names),
        "kernels": lambda: kernel_times(data, names, ["english", "multilingual"]),
        "loader": lambda: streams.loader(data),
        "feeding": lambda: feeding.feeding(data),
        "corpus": lambda: streams.corpora(data),
    }
    return {section: tables[section]()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds tokenizers/ and corpus/")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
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
