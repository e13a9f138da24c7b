"""The tokenizers and corpora that are measured, read from the data folder."""

import functools
import gzip
import json
import random
import sysconfig
from pathlib import Path

from gputok.files import atomic_writer
from gputok.runtime import cache

TOKENIZERS = {
    "gpt2": "gpt2/tokenizer.json",
    "llama3": "llama3/tokenizer.json.gz",
    "qwen3": "qwen3/tokenizer.json.gz",
    "deepseek-v3": "deepseek-v3/tokenizer.json.gz",
    "o200k": "o200k_base/o200k_base.tiktoken",
    "gemma3": "gemma3/tokenizer.json.gz",
    "llama2": "llama2/tokenizer.model",
    "bert": "bert-base-uncased/tokenizer.json",
    "xlm-r": "xlm-roberta-base/tokenizer.json",
    "t5": "t5-small/tokenizer.json",
    "t5.model": "t5-small/spiece.model",
}
_ON_THE_HUB = {"xlm-r": "FacebookAI/xlm-roberta-base"}  # Downloaded, if the data folder lacks them.
CORPORA = ("english", "python", "c", "multilingual", "chat")
_C_HEADERS, _C_BYTES = Path("/usr/include"), 12 * 10**6


def tokenizer_path(data: Path, name: str) -> Path:
    path = data / "tokenizers" / TOKENIZERS.get(name, name)
    if name in _ON_THE_HUB and not path.exists():
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(_ON_THE_HUB[name], path.name))
    return path


@functools.cache
def tokenizer_bytes(data: Path, name: str) -> bytes:
    """A rank file comes as a tokenizer.json, since most peers read nothing else."""
    path = tokenizer_path(data, name)
    if path.suffix == ".tiktoken":
        return _ranks_as_json(path)
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def _ranks_as_json(path: Path) -> bytes:
    converted = cache.folder() / "benchmarks" / f"{path.stem}.json"
    if not converted.exists():
        from transformers.convert_slow_tokenizer import TikTokenConverter

        pattern = json.loads(path.with_name("encoding.json").read_bytes())["pat_str"]
        converted.parent.mkdir(parents=True, exist_ok=True)
        with atomic_writer(converted) as file:
            file.write(TikTokenConverter(str(path), pattern).converted().to_str().encode())
    return converted.read_bytes()


def _python_sources() -> list[Path]:
    root, left_out = Path(sysconfig.get_path("stdlib")), {"test", "tests", "site-packages"}
    return [path for path in sorted(root.rglob("*.py")) if left_out.isdisjoint(path.relative_to(root).parts)]


def _c_sources() -> list[Path]:
    """A random choice of the system's headers, without the few huge ones that programs generate."""
    paths = sorted(path for path in _C_HEADERS.rglob("*.h") if not path.is_symlink())
    random.Random(0).shuffle(paths)
    chosen, total = [], 0
    for path in paths:
        if total < _C_BYTES and (size := path.stat().st_size) < _C_BYTES // 50:
            chosen.append(path)
            total += size
    return chosen


@functools.cache
def _shuffled(data: Path, name: str) -> list[bytes]:
    if sources := {"python": _python_sources, "c": _c_sources}.get(name):
        texts = [path.read_bytes().decode(errors="replace") for path in sources()]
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
