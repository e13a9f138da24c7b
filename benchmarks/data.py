"""The tokenizers and corpora that are measured, read from the data folder."""

import functools
import gzip
import json
import random
import sysconfig
from pathlib import Path

TOKENIZERS = {
    "gpt2": "gpt2/tokenizer.json",
    "llama3": "llama3/tokenizer.json.gz",
    "llama2": "llama2/tokenizer.model",
    "bert": "bert-base-uncased/tokenizer.json",
    "t5": "t5-small/tokenizer.json",
    "t5.model": "t5-small/spiece.model",
}
CORPORA = ("english", "code", "multilingual", "chat")


@functools.cache
def tokenizer_bytes(data: Path, name: str) -> bytes:
    path = data / "tokenizers" / TOKENIZERS.get(name, name)
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@functools.cache
def _shuffled(data: Path, name: str) -> list[bytes]:
    if name == "code":
        root = Path(sysconfig.get_path("stdlib"))
        paths = (
            p
            for p in sorted(root.rglob("*.py"))
            if not {"test", "tests", "site-packages"} & {*p.relative_to(root).parts}
        )
        texts = [path.read_bytes().decode(errors="replace") for path in paths]
    else:
        lines = gzip.decompress((data / "corpus" / f"{name}.jsonl.gz").read_bytes()).splitlines()
        texts = [json.loads(line)["text"] for line in lines]
    random.Random(0).shuffle(texts)
    return [text.encode() for text in texts]


def corpus(data: Path, name: str) -> tuple[list[str], list[str]]:
    """A quarter to warm up on and three quarters to time, as strings that nothing has seen."""
    texts = [text.decode() for text in _shuffled(data, name)]
    return texts[: len(texts) // 4], texts[len(texts) // 4 :]


def megabytes(texts: list[str]) -> float:
    return sum(len(text.encode()) for text in texts) / 1e6


def long_runs(size: int) -> dict[str, str]:
    """Texts of about `size` bytes that have no word boundary."""
    pick = random.Random(0).choices
    return {
        "one letter": "a" * size,
        "spaces": " " * size,
        "digits": "".join(pick("0123456789", k=size)),
        "marks": "a" + "\u0301\u0323" * (size // 4),
        "Han": "".join(pick([chr(code) for code in range(0x4E00, 0x5600)], k=size // 3)),
        "DNA": "".join(pick("ACGT", k=size)),
    }
