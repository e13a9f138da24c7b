"""Long streams: the loader, a large batch and a corpus. Each runs in a process, for its peak memory."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks.data import corpus, megabytes
from benchmarks.report import Table


def in_a_process(module: str, *arguments) -> dict:
    """Runs a module with the count of threads and the arguments. It prints its figures last, as JSON."""
    command = [sys.executable, "-m", module, *map(str, (torch.get_num_threads(), *arguments))]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def memory(name: str = "VmHWM") -> float:
    """This process's resident megabytes: the peak; "VmRSS" for now; "RssAnon" for now, without files."""
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024 / 1e6


def loader(data: Path) -> Table:
    jobs = [
        ("PackedLoader", "packed", 1),
        ("PackedLoader", "packed", 50),
        ("DataLoader and transformers", "dataloader", 1),
    ]
    rows = [
        {"loader": name, "passes": passes, **in_a_process("benchmarks.streams", job, data, passes)}
        for name, job, passes in jobs
    ]
    return Table(
        "Batches of 8 by 1,024 GPT-2 tokens of English. Later passes repeat the text, and show only memory",
        rows,
    )


def corpora(data: Path) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        texts = [text for part in corpus(data, "english") for text in part]
        once = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()
        for name, size in (("small", 10**8), ("large", 10**9)):
            with open(f"{folder}/{name}.jsonl", "wb") as file:
                file.writelines([once] * -(-size // len(once)))
        jobs = [
            ("encode_batch, in memory", "memory", "large"),
            ("gputok corpus", "shards", "small"),
            ("gputok corpus", "shards", "large"),
            ("gigatoken encode_files, not written", "gigatoken", "large"),
            ("datasets.map and transformers", "datasets", "small"),
        ]
        rows = [
            {"how": how, **in_a_process("benchmarks.streams", job, data, f"{folder}/{name}.jsonl")}
            for how, job, name in jobs
        ]
    return Table(
        "JSON Lines to GPT-2 ids. The file repeats the English corpus, which favours every cache alike", rows
    )


def _gputok(data):
    from gputok import Tokenizer

    tok = Tokenizer.from_pretrained(data / "tokenizers/gpt2", "cpu")
    tok.encode_batch(corpus(data, "english")[0])
    return tok


def _transformers(data):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(data / "tokenizers/gpt2", model_max_length=1 << 60)


class _Packing(torch.utils.data.IterableDataset):
    def __init__(self, texts, tokenizer):
        self.texts, self.tokenizer = texts, tokenizer

    def __iter__(self):
        spare = []
        for first in range(0, len(self.texts), 64):
            for ids in self.tokenizer(self.texts[first : first + 64], return_attention_mask=False).input_ids:
                spare += [*ids, self.tokenizer.eos_token_id]
            used = len(spare) - len(spare) % 1024
            yield from torch.tensor(spare[:used]).view(-1, 1024)
            spare = spare[used:]


def _loader_job(job: str, data: Path, passes: int) -> dict:
    from gputok import PackedLoader

    texts = corpus(data, "english")[1]
    if job == "packed":
        tok = _gputok(data)
        list(PackedLoader(corpus(data, "english")[0], tok, 8, 1024))  # Compiles or loads the kernels.
        stream = islice(cycle(texts), passes * len(texts))
        batches = (batch.input_ids for batch in PackedLoader(stream, tok, 8, 1024))
    else:
        batches = torch.utils.data.DataLoader(_Packing(texts, _transformers(data)), 8)
    start = time.perf_counter()
    tokens = sum(batch.numel() for batch in batches)
    speed = {"million tokens/s": tokens / (time.perf_counter() - start) / 1e6} if passes == 1 else {}
    return speed | {"peak MB": memory()}


def _corpus_job(job: str, data: Path, path: Path) -> dict:
    size, out, extra = path.stat().st_size / 1e6, path.with_name("out"), {}
    if job == "memory":
        tok, texts = _gputok(data), [json.loads(line)["text"] for line in path.open("rb")]
        size, before, start = megabytes(texts), memory("VmRSS"), time.perf_counter()
        ids = tok.encode_batch(texts, add_eos=True, dtype=torch.int32).ids
        extra = {"MB beyond input and output": memory() - before - ids.nbytes / 1e6}
    elif job == "shards":
        import pyarrow.json  # noqa: F401

        from gputok import tokenize_corpus

        tok, start = _gputok(data), time.perf_counter()
        tokenize_corpus(path, out, tok)
    elif job == "gigatoken":
        import gigatoken

        tok, start = (gigatoken.Tokenizer(str(data / "tokenizers/gpt2/tokenizer.json")), time.perf_counter())
        tok.encode_files(gigatoken.JsonlFileSource([str(path)]))
    else:
        import datasets

        datasets.disable_progress_bars()
        tok, start = _transformers(data), time.perf_counter()
        rows = datasets.Dataset.from_json(str(path), cache_dir=str(out))
        rows.map(
            lambda batch: tok(batch["text"], return_attention_mask=False), batched=True, remove_columns="text"
        )
    speed = size / (time.perf_counter() - start)
    shutil.rmtree(out, ignore_errors=True)
    return {"MB": size, "MB/s": speed, "peak MB": memory(), **extra}


if __name__ == "__main__":
    threads, job, data, argument = sys.argv[1:]
    torch.set_num_threads(int(threads))
    is_loader = job in ("packed", "dataloader")
    print(
        json.dumps(
            _loader_job(job, Path(data), int(argument))
            if is_loader
            else _corpus_job(job, Path(data), Path(argument))
        )
    )
