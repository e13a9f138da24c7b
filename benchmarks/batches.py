"""Batches by length for inference, and conversations to shards, beside the usual ways."""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.data import corpus
from benchmarks.report import Table
from gputok import Tokenizer, tokenize_corpus

_ROUNDS = 5
_USUAL_ROWS = 32  # In a batch, as sentence-transformers has it.
_CONVERSATIONS = 20_000


def _least_ms(work: Callable[[], object], rounds: int = _ROUNDS) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def batches(data: Path) -> Table:
    from transformers import AutoTokenizer

    texts = [text for name in ("chat", "english") for part in corpus(data, name) for text in part]
    random.Random(0).shuffle(texts)
    folder = data / "tokenizers/bert-base-uncased"
    tok, reference = Tokenizer.from_pretrained(folder, "cpu"), AutoTokenizer.from_pretrained(folder)

    def measure(how: str, make: Callable, max_length: int | None, rounds: int = _ROUNDS) -> dict:
        sizes = [(int(batch["attention_mask"].sum()), batch["attention_mask"].numel()) for batch in make()]
        tokens, cells = map(sum, zip(*sizes))
        ms = _least_ms(lambda: sum(1 for _ in make()), rounds)
        base = _least_ms(lambda: tok.encode_batch(texts, max_length=max_length))
        figures = {"batches": len(sizes), "padding %": 100 * (1 - tokens / cells), "ms": ms}
        return {"how": how, "max_length": max_length or "", **figures, "times encode_batch": ms / base}

    def ours(max_tokens: int, max_length: int | None) -> Callable:
        return lambda: (b for _, b in tok.batches(texts, max_tokens=max_tokens, max_length=max_length))

    def usual():
        ordered = sorted(texts, key=len, reverse=True)
        for start in range(0, len(ordered), _USUAL_ROWS):
            chosen = ordered[start : start + _USUAL_ROWS]
            yield reference(chosen, padding=True, truncation=True, max_length=512, return_tensors="pt")

    rows = [
        measure(f"batches, max_tokens={budget:,}", ours(budget, longest), longest)
        for longest in (None, 512)
        for budget in (4096, 16_384, 1 << 17)
    ]
    rows.append(measure(f"transformers, {_USUAL_ROWS} rows sorted by characters", usual, 512, rounds=1))
    return Table("The chat and English corpora, mixed, in padded batches of BERT's tokens", rows)


def chat_corpus(data: Path) -> Table:
    tok = Tokenizer.from_pretrained(data / "tokenizers/SmolLM2-135M-Instruct", "cpu")
    texts, threads, rows = corpus(data, "chat")[1], torch.get_num_threads(), []
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "chats.jsonl"), "w", encoding="utf-8") as file:
            for _ in range(_CONVERSATIONS):
                turns = [
                    {"from": who, "value": " ".join(draw.sample(texts, 6))} for who in ("human", "gpt") * 3
                ]
                print(json.dumps({"conversations": turns}), file=file)
        tok.encode_chats(
            [[{"role": r, "content": "a"} for r in ("user", "assistant")]], return_labels="assistant"
        )
        for count in sorted({1, threads}):
            torch.set_num_threads(count)
            ms = _least_ms(lambda: tokenize_corpus(path, tempfile.mkdtemp(dir=folder), tok, chat=True), 2)
            rows.append({"threads": count, "MB/s": path.stat().st_size / ms / 1e3})
    return Table(
        f"{_CONVERSATIONS:,} ShareGPT conversations of six turns to shards of SmolLM2's ids and labels", rows
    )


if __name__ == "__main__":
    for section in (batches, chat_corpus):
        print(section(Path(sys.argv[1])).markdown())
