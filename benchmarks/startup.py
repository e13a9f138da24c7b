"""Start-up: loading a tokenizer.json and encoding one string, each time in a new process."""

import os
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from benchmarks.data import tokenizer_bytes
from benchmarks.report import Table

TOKENIZERS = {
    "gpt2": "gpt2/tokenizer.json",
    "qwen3": "qwen3/tokenizer.json.gz",
    "bert": "bert-base-uncased/tokenizer.json",
    "gemma3": "gemma3/tokenizer.json.gz",
}
ROUNDS = 3

_TIMED = """
import sys, time, torch
start = time.perf_counter()
import {library}
ids = {library}.Tokenizer.from_file(sys.argv[1]{device}).encode("Hello, world!")
print(time.perf_counter() - start, *getattr(ids, "ids", ids))
"""


def _run(library: str, file: Path, **environment: str) -> tuple[float, list[str]]:
    """The seconds, and the ids."""
    script = _TIMED.format(library=library, device=', "cpu"' if library == "gputok" else "")
    command = [sys.executable, "-c", script, file]
    seconds, *ids = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    ).stdout.split()
    return float(seconds), ids


def startup(data: Path) -> Table:
    rows = []
    for name, path in TOKENIZERS.items():
        with tempfile.TemporaryDirectory() as folder:
            file, cache = Path(folder, "tokenizer.json"), str(Path(folder, "cache"))
            file.write_bytes(tokenizer_bytes(data, path))
            first = _run("gputok", file, GPUTOK_CACHE=cache)
            later = _run("gputok", file, GPUTOK_CACHE=cache)
            peer = _run("tokenizers", file)
        if not first[1] == later[1] == peer[1]:
            raise AssertionError(f"The ids differ for {name}.")
        rows.append(
            {
                "tokenizer": name,
                "empty cache": first[0],
                "all cached": later[0],
                f"tokenizers {metadata.version('tokenizers')}": peer[0],
            }
        )
    return Table("Seconds to import, load a tokenizer and encode one string, after importing torch", rows)


def _command_seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "gputok", *arguments], capture_output=True)
    return time.perf_counter() - start


def _import_seconds(statement: str) -> float:
    script = (
        f"import time, torch; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    )
    return float(subprocess.check_output([sys.executable, "-c", script]))


def imports(data: Path) -> Table:
    rows = [
        {"what": f"`gputok {line}`", "seconds": min(_command_seconds(*line.split()) for _ in range(ROUNDS))}
        for line in ("--help", "corpus --help", "corpus --no-such-flag")
    ]
    for statement in ("import gputok", "from gputok import Tokenizer"):
        rows.append({"what": f"`{statement}`, after torch", "seconds": _import_seconds(statement)})
    return Table("Help, a usage error and imports", rows)


if __name__ == "__main__":
    print(*(each(Path(sys.argv[1])).markdown() for each in (imports, startup)), sep="\n\n")
