"""Start-up: loading a tokenizer.json and encoding one string, each time in a new process."""

import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks.data import tokenizer_bytes
from benchmarks.report import Table

TOKENIZERS = {
    "gpt2": "gpt2/tokenizer.json",
    "bert": "bert-base-uncased/tokenizer.json",
    "gemma3": "gemma3/tokenizer.json.gz",
}
ROUNDS = 2

_TIMED = """
import sys, time, {library}
start = time.perf_counter()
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
            no_tables = _run("gputok", file, GPUTOK_CACHE=cache, GPUTOK_CACHE_MB="0")
            later = min(_run("gputok", file, GPUTOK_CACHE=cache) for _ in range(ROUNDS))
            peer = min(_run("tokenizers", file) for _ in range(ROUNDS))
        if not first[1] == no_tables[1] == later[1] == peer[1]:
            raise AssertionError(f"The ids differ for {name}.")
        rows.append(
            {
                "tokenizer": name,
                "empty cache": first[0],
                "kernels cached": no_tables[0],
                "all cached": later[0],
                f"tokenizers {metadata.version('tokenizers')}": peer[0],
            }
        )
    return Table("Seconds to load a tokenizer and encode one string in a new process, after imports", rows)
