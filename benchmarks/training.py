"""Training BPE, beside gigabpe, rustbpe and tokenizers.

Every trainer gets a new process, and the lines of the same file to split with GPT-2's pattern. The
clock runs from after its imports until it has its result, which for gputok is a loaded tokenizer.
Memory is read from Linux's /proc. Imports are local, so that no peer's process holds torch.
"""

import hashlib
import importlib.util
import json
import os
import re
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

CORPORA = "english", "python", "multilingual", "chat"
Training = Callable[[Path, int], Any]  # From a file and a vocabulary size to a result.
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", newline="\n") as file:
        yield from file


def _gputok() -> tuple[Training, Callable[[Any], Any]]:
    import gputok

    empty = {"pre_tokenizer": _BYTE_LEVEL, "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}
    like = gputok.Tokenizer.from_bytes(json.dumps(empty).encode(), "cpu")
    return (
        lambda path, size: gputok.train(_lines(path), size, like=like, show_progress=False),
        lambda tok: json.loads(tok._source.data)["model"]["merges"],
    )


def _gigabpe() -> tuple[Training, Callable[[Any], Any]]:
    import gigabpe

    return lambda path, size: gigabpe.train_bpe(
        [str(path)], size, pretokenizer="bytelevel"
    ), lambda made: made[1]


def _rustbpe() -> tuple[Training, Callable[[Any], Any]]:
    import rustbpe

    def train(path: Path, size: int) -> None:
        rustbpe.Tokenizer().train_from_iterator(_lines(path), size, pattern=_GPT2_PATTERN)

    return train, lambda _: []  # It numbers bytes in another order, so it breaks ties differently.


def _tokenizers() -> tuple[Training, Callable[[Any], Any]]:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    def train(path: Path, size: int) -> Tokenizer:
        tok, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        tok.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tok.train(
            [str(path)], trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
        )
        return tok

    return train, lambda tok: json.loads(tok.to_str())["model"]["merges"]


# Each imports its library, and gives a way to train and a way to list the result's merges.
TRAINERS = {"gputok": _gputok, "gigabpe": _gigabpe, "rustbpe": _rustbpe, "tokenizers": _tokenizers}


def _memory(name: str) -> float:
    """A figure of this process, in MB."""
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _measured(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    before, clock, cpu = _memory("VmRSS"), time.perf_counter(), time.process_time()
    result = work()
    times = {"seconds": time.perf_counter() - clock, "CPU seconds": time.process_time() - cpu}
    return result, times | {"MB added": _memory("VmHWM") - before, "MB with imports": _memory("VmHWM")}


def _train_once(name: str, path: str, size: str) -> dict[str, Any]:
    train, merges_of = TRAINERS[name]()
    result, figures = _measured(lambda: train(Path(path), int(size)))
    # gigabpe's alphabet has only the bytes that occur, which leaves room for more merges at the end.
    merges = merges_of(result)[: int(size) - 256]
    return figures | {"merges": merges and hashlib.sha256(json.dumps(merges).encode()).hexdigest()}


def _train_superwords(data: str, size: str, superwords_from: str) -> dict[str, Any]:
    from benchmarks.data import corpus, megabytes
    from gputok import train  # This imports torch, which must not count as training.

    unseen, texts = corpus(Path(data), "english")
    tok, figures = _measured(lambda: train(texts, int(size), superwords_from=int(superwords_from) or None))
    tokens = len(tok.encode_batch(unseen).ids)
    return {
        "text, MB": megabytes(texts),
        "seconds": figures["seconds"],
        "memory for each byte": figures["MB added"] / megabytes(texts),
        "unseen tokens": tokens,
        "bytes a token": megabytes(unseen) * 1e6 / tokens,
    }


def _in_new_process(function: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    code = (
        f"import json, sys, benchmarks.training as t; print(json.dumps(t.{function.__name__}(*sys.argv[1:])))"
    )
    command, environment = (
        [sys.executable, "-c", code, *map(str, arguments)],
        {"TOKENIZERS_PARALLELISM": "true"},
    )
    return dict(json.loads(subprocess.check_output(command, env=os.environ | environment)))


def _write_copies(path: Path, texts: list[str], copies: int) -> None:
    """Each copy has its Latin letters shifted along the alphabet, so that it brings new words."""
    data, letters = "\n".join(texts).encode(), string.ascii_lowercase.encode()
    with path.open("wb") as file:
        for shift in range(copies):
            file.write(data.translate(bytes.maketrans(letters, letters[shift:] + letters[:shift])))


def plain_rows(data: Path, folder: Path) -> list[dict[str, Any]]:
    from benchmarks.data import corpus

    texts = [text for name in CORPORA for part in corpus(data, name) for text in part]
    small, once, tenfold = (folder / name for name in ("small.txt", "once.txt", "tenfold.txt"))
    for path, chosen, copies in ((small, texts[:20], 1), (once, texts, 1), (tenfold, texts, 10)):
        _write_copies(path, chosen, copies)
    _in_new_process(_train_once, "gputok", small, 300)  # Compiles the kernels.
    fastest, rows = ["gputok", "gigabpe"], []
    for path, size, names in (
        (once, 32_000, list(TRAINERS)),
        (tenfold, 32_000, fastest),
        (once, 200_000, fastest),
    ):
        runs = {
            name: _in_new_process(_train_once, name, path, size)
            for name in names
            if importlib.util.find_spec(name)
        }
        job, ours = {"text, MB": path.stat().st_size / 1e6, "tokens": size}, runs["gputok"]["merges"]
        for name, run in runs.items():
            merges = run.pop("merges")
            verdict = "" if name == "gputok" or not merges else "same" if merges == ours else "different"
            rows.append(job | {"trainer": name} | run | {"merges": verdict})
    return rows


def superword_rows(data: Path) -> list[dict[str, Any]]:
    _in_new_process(_train_superwords, data, 400, 300)  # Compiles the kernels.
    plain, superwords = (_in_new_process(_train_superwords, data, 16_000, start) for start in (0, 12_000))
    saving = f"{1 - superwords['unseen tokens'] / plain['unseen tokens']:.1%}"
    return [
        {"model": "BPE"} | plain,
        {"model": "SuperBPE from 12,000"} | superwords | {"fewer tokens": saving},
    ]


def training(data: Path) -> dict[str, Any]:
    from benchmarks.report import Table  # It imports torch, which the peers' processes must not.

    # A new cache, or a second run would find the trained tokenizers' tables already built.
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, GPUTOK_CACHE=f"{folder}/cache"):
        return {
            "training": Table("Training byte-level BPE", plain_rows(data, Path(folder))),
            "superwords": Table("16,000 tokens from English", superword_rows(data)),
        }
