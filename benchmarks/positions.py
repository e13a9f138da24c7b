"""What it costs to know where tokens lie, beside the ids alone and tokenizers."""

import time
from pathlib import Path

import tokenizers
import torch

from benchmarks.data import corpus, megabytes, tokenizer_bytes
from benchmarks.report import Table
from gputok import Tokenizer

NAMES = "qwen3", "bert", "t5", "gemma3"
_MEGABYTES, _ROUNDS = 1, 15


def _sample(data: Path, name: str) -> list[str]:
    texts = corpus(data, name)[1]
    return texts[: round(len(texts) * _MEGABYTES / megabytes(texts))]


def _seconds(calls) -> dict[str, float]:
    """The calls take turns, and each one's median counts."""
    seconds = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: sorted(spent)[_ROUNDS // 2] for name, spent in seconds.items()}


def _row(data: Path, name: str, text: str) -> dict:
    tok, texts = Tokenizer.from_bytes(tokenizer_bytes(data, name), "cpu"), _sample(data, text)
    words = [each.split() for each in texts]
    seconds = _seconds(
        {
            "ids": lambda: tok.encode_batch(texts),
            "offsets": lambda: tok.encode_batch(texts, return_offsets_mapping=True),
            "word ids": lambda: tok.encode_batch(texts, return_word_ids=True),
            "chunk 512": lambda: tok.chunk(texts, 512),
            "chunk 128": lambda: tok.chunk(texts, 128),
            "words": lambda: tok.encode_batch(words, is_split_into_words=True, return_word_ids=True),
        }
    )
    reference = tokenizers.Tokenizer.from_str(tokenizer_bytes(data, name).decode())
    start, ids = time.perf_counter(), seconds.pop("ids")
    for each in texts:
        reference.encode(each)
    seconds["tokenizers 0.23"] = time.perf_counter() - start
    ratios = {call: spent / ids for call, spent in seconds.items()}
    return {"tokenizer": name, "text": text, "ids, ms a MB": 1e3 * ids / megabytes(texts), **ratios}


def positions(data: Path) -> Table:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rows = [_row(data, name, text) for name in NAMES for text in ("english", "multilingual")]
    torch.set_num_threads(threads)
    return Table("Times as long as the ids alone, on one thread", rows)
