"""Batches from shuffled shards, beside nanoGPT's way and Megatron's. Each has a process, for its memory."""

import importlib.util
import json
import sys
import tempfile
import time
import types
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import corpus
from benchmarks.report import Table
from benchmarks.streams import in_a_process, memory
from gputok import CorpusDataset, PackedLoader, Tokenizer, tokenize_corpus

BATCH_SIZE, SEQ_LEN = 8, 1024
COPIES = {"english": 5, "chat": 8}  # Of each corpus, at the usual size.
SPLIT, WHOLE, NANOGPT, MEGATRON = "PackedLoader", 'packing="whole"', "nanoGPT's memory map", "GPTDataset"
_PEER_STEPS = 500  # The peers are timed on this many batches, and PackedLoader on an epoch.
_MANY_DOCUMENTS = 10**6  # With fewer, the batches' own memory hides any index.
_STEPS_PER_SAMPLE = 256  # Of the memory in use.


def feeding(data: Path) -> Table:
    loaders = [SPLIT, WHOLE, NANOGPT, *[MEGATRON] * bool(importlib.util.find_spec("megatron"))]
    rows = []
    for name, copies in COPIES.items():
        with tempfile.TemporaryDirectory() as folder:
            usual, large = (_make_shards(data, name, n, Path(folder)) for n in (copies, 10 * copies))
            for shards, loader in [(usual, SPLIT), *((large, loader) for loader in loaders)]:
                manifest = CorpusDataset(shards).manifest
                size = {"documents": manifest["documents"], "million tokens": manifest["tokens"] / 1e6}
                figures = in_a_process("benchmarks.feeding", data, loader, shards)
                if size["documents"] >= _MANY_DOCUMENTS:
                    figures["bytes a document"] = 1e6 * figures["MB"] / size["documents"]
                rows.append({"text": name, **size, "loader": loader, **figures})
    return Table(
        f"Shuffled batches of {BATCH_SIZE} by {SEQ_LEN:,} GPT-2 tokens, from shards in the page cache",
        rows,
        "Memory is the most that a process gained from before its loader was made, with any index that it "
        "wrote to disk, but not the mapped shards. It includes the batches that are made ahead.",
    )


def _tokenizer(data: Path) -> Tokenizer:
    return Tokenizer.from_pretrained(data / "tokenizers/gpt2", "cpu")


def _make_shards(data: Path, name: str, copies: int, folder: Path) -> Path:
    texts = [text for part in corpus(data, name) for text in part]
    once = folder / "once.jsonl"
    once.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), "utf-8")
    links = [folder / f"{copies}-{number}.jsonl" for number in range(copies)]
    for link in links:
        link.symlink_to(once)
    tokenize_corpus(links, folder / str(copies), _tokenizer(data), shard_bytes=1 << 26)
    return folder / str(copies)


def _nanogpt(shards: Path) -> Iterator[dict[str, torch.Tensor]]:
    """Rows from random places, with replacement. They know nothing of documents."""
    maps = [np.memmap(path, np.uint16, "r") for path in sorted(shards.glob("*.bin"))]
    while True:
        ids = maps[torch.randint(len(maps), ()).item()]
        starts = torch.randint(len(ids) - SEQ_LEN, (BATCH_SIZE,)).tolist()
        yield {
            name: torch.stack(
                [torch.from_numpy(ids[at + k : at + k + SEQ_LEN].astype(np.int64)) for at in starts]
            )
            for k, name in enumerate(("input_ids", "labels"))
        }


def _megatron(shards: Path, tok: Tokenizer, cache: Path) -> Iterator[dict[str, torch.Tensor]]:
    """A dataset for each shard, one after another. Positions restart at each document, as ours do."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=SEQ_LEN,
        path_to_cache=str(cache),
        tokenizer=types.SimpleNamespace(eod=tok.eos_token_id, vocab_size=len(tok), unique_identifiers={}),
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    datasets = []
    for prefix in (str(path.with_suffix("")) for path in sorted(shards.glob("*.idx"))):
        shard = GPTDataset.build_low_level_dataset(prefix, config)
        datasets.append(
            GPTDataset(shard, prefix, np.arange(len(shard), dtype=np.int32), None, Split.train, config)
        )
    for batch in torch.utils.data.DataLoader(torch.utils.data.ConcatDataset(datasets), BATCH_SIZE):
        yield {"input_ids": batch["tokens"]}


def _measure(data: Path, name: str, shards: Path, cache: Path) -> dict[str, float]:
    tok, is_ours = _tokenizer(data), name in (SPLIT, WHOLE)

    def loader() -> PackedLoader:
        packing = "whole" if name == WHOLE else "split"
        return PackedLoader(CorpusDataset(shards), tok, BATCH_SIZE, SEQ_LEN, seed=0, packing=packing)

    if is_ours:
        next(iter(loader()))  # Loads the kernels.
    elif name == MEGATRON:
        importlib.import_module("megatron.core.datasets.gpt_dataset")
    before = most = memory("RssAnon")
    start = time.perf_counter()
    source = loader() if is_ours else _nanogpt(shards) if name == NANOGPT else _megatron(shards, tok, cache)
    next(batches := iter(source))
    figures = {"first batch, ms": 1e3 * (time.perf_counter() - start)}

    tokens, start, start_cpu = 0, time.perf_counter(), time.process_time()
    for step, batch in enumerate(islice(batches, None if is_ours else _PEER_STEPS)):
        tokens += batch["input_ids"].numel()
        if step % _STEPS_PER_SAMPLE == 0:
            most = max(most, memory("RssAnon"))
            state = source.state_dict() if is_ours else None
    figures["million tokens/s"] = tokens / (time.perf_counter() - start) / 1e6
    figures["million tokens/CPU s"] = tokens / (time.process_time() - start_cpu) / 1e6
    figures["MB"] = most - before + sum(path.stat().st_size for path in cache.iterdir()) / 1e6

    if is_ours:
        start, resumed = time.perf_counter(), loader()
        resumed.load_state_dict(state)
        next(batches := iter(resumed), None)  # Named, so that stopping its threads is not timed.
        figures["resuming late, ms"] = 1e3 * (time.perf_counter() - start)
    return figures


if __name__ == "__main__":
    threads, data, loader_name, folder = sys.argv[1:]
    torch.set_num_threads(int(threads))
    with tempfile.TemporaryDirectory() as cache_folder:
        print(json.dumps(_measure(Path(data), loader_name, Path(folder), Path(cache_folder))))
