"""A transformers tokenizer: untouched, accelerated by gputok, and patched by fastokens."""

import contextlib
import gzip
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import fastokens
import torch
import transformers

import gputok
from benchmarks.data import corpus
from benchmarks.report import Table

FOLDERS = {
    "gpt2": "gpt2",
    "bert": "bert-base-uncased",
    "t5": "t5-small",
    "qwen3": "qwen3",
    "gemma3": "gemma3",
}
ROUNDS = 3
ROUND_CHARACTERS = 500_000
SHORT_CALLS = 2000


def load_three(data: Path, name: str) -> dict[str, Any]:
    """A tokenizer that fastokens refuses is left out."""
    with tempfile.TemporaryDirectory() as folder:
        for path in (data / "tokenizers" / name).iterdir():
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            Path(folder, path.name.removesuffix(".gz")).write_bytes(content)

        def load() -> Any:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            return tokenizer

        loaded = {"untouched": load(), "gputok": gputok.accelerate(load())}
        with contextlib.redirect_stdout(sys.stderr):  # It prints a line.
            fastokens.patch_transformers()
        try:
            return loaded | {"fastokens": load()}
        except ValueError:
            return loaded
        finally:
            fastokens.unpatch_transformers()


def document_batches(documents: list[str]) -> Iterator[list[str]]:
    """Batches of about `ROUND_CHARACTERS`. No document is in two, so no cache has seen one before."""
    batch: list[str] = []
    for document in documents:
        batch.append(document)
        if sum(map(len, batch)) >= ROUND_CHARACTERS:
            yield batch
            batch = []


def to_lists(tokenizer: Any, texts: Any) -> Any:
    return tokenizer(texts)["input_ids"]


def to_tensors(tokenizer: Any, texts: list[str]) -> Any:
    return tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")["input_ids"]


def to_whole_tensors(tokenizer: Any, texts: list[str]) -> Any:
    return tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]


def to_word_ids(tokenizer: Any, texts: list[str]) -> Any:
    """fastokens has none."""
    with contextlib.suppress(NotImplementedError):
        return list(map(tokenizer(texts).word_ids, range(len(texts))))


def to_offsets(tokenizer: Any, texts: list[str]) -> Any:
    with contextlib.suppress(NotImplementedError):
        return tokenizer(texts, return_offsets_mapping=True)["offset_mapping"]


def dataset_of(texts: Iterable[str]) -> datasets.Dataset:
    return datasets.Dataset.from_dict({"text": list(texts)})


def mapped(tokenizer: Any, dataset: datasets.Dataset) -> Any:
    """End to end: `map` also hashes the tokenizer, reads the texts and writes the lists to Arrow."""
    return dataset.map(lambda rows: tokenizer(rows["text"]), batched=True).data["input_ids"]


def decoded(tokenizer: Any, rows: list[list[int]]) -> Any:
    return tokenizer.batch_decode(rows)


def median_times(tokenizers: dict[str, Any], task: Callable[..., Any], inputs: list[Any]) -> dict[str, Any]:
    """The tokenizers take turns on each input. The first of several warms them up. None if wrong."""
    times: dict[str, list[float]] = {name: [] for name in tokenizers}
    wrong = set()
    for value in inputs:
        results = {}
        for name, tokenizer in tokenizers.items():
            start = time.perf_counter()
            result = task(tokenizer, value)
            times[name].append(time.perf_counter() - start)
            results[name] = result.tolist() if isinstance(result, torch.Tensor) else result
        wrong |= {name for name, result in results.items() if result != results["untouched"]}
    if "gputok" in wrong:
        raise SystemExit(f"The accelerated tokenizer gave another result in {task.__name__}.")
    return {
        name: None if name in wrong else statistics.median(times[name][1:] or times[name]) for name in times
    }


def rows_for(data: Path, name: str, only_lists: bool) -> Iterator[dict[str, Any]]:
    tokenizers = load_three(data, FOLDERS[name])
    warm, documents = corpus(data, "english")
    tokenizers["gputok"](warm)
    if "fastokens" in tokenizers:
        tokenizers["fastokens"](warm)
    batches = document_batches(documents)

    def fresh() -> list[list[str]]:
        return [warm[:10], *itertools.islice(batches, ROUNDS)]

    listed = fresh()
    tasks = {
        "documents to lists, ms": (to_lists, listed, 1e3),
        "documents to `word_ids()`, ms": (to_word_ids, fresh(), 1e3),
        "documents to lists of offsets, ms": (to_offsets, fresh(), 1e3),
        "documents to padded tensors, ms": (to_whole_tensors, fresh(), 1e3),
        "the same, cut to 512 tokens, ms": (to_tensors, fresh(), 1e3),
        "`datasets.map` on the rest, ms": (mapped, [dataset_of(itertools.chain(*batches))], 1e3),
        "`batch_decode`, ms": (decoded, [to_lists(tokenizers["gputok"], batch) for batch in listed], 1e3),
        "one short string, µs": (to_lists, corpus(data, "chat")[1][:SHORT_CALLS], 1e6),
    }
    for label, (task, inputs, unit) in itertools.islice(tasks.items(), 1 if only_lists else None):
        times = median_times(tokenizers, task, inputs)
        cells = {who: "wrong" if seconds is None else unit * seconds for who, seconds in times.items()}
        cells.setdefault("fastokens", "refuses")
        speedup = times["untouched"] / times["gputok"]
        yield {"tokenizer": name, "task": label, **cells, "gputok's speed-up": speedup}


def accelerated(data: Path, names: Iterable[str] = FOLDERS, only_lists: bool = False) -> Table:
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    dataset_of(["Its first call imports modules."]).map(dict, batched=True)
    return Table("Inside transformers", [row for name in names for row in rows_for(data, name, only_lists)])


if __name__ == "__main__":  # The quick comparison with fastokens.
    print(accelerated(Path(sys.argv[1]), ["gpt2", "qwen3", "gemma3"], only_lists=True).markdown())
