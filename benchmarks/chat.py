"""Conversations to ids and labels, beside transformers' `apply_chat_template` in the same run.

On one thread: `RAYON_NUM_THREADS=1 python -m benchmarks.chat DATA`.
"""

import gzip
import itertools
import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

from benchmarks.calls import medians
from benchmarks.data import corpus, tokenizer_bytes
from benchmarks.report import Table
from gputok import Tokenizer

TOKENIZERS = {
    "qwen3": "qwen3/tokenizer.json.gz",
    "gemma3": "gemma3/tokenizer.json.gz",
    "SmolLM2": "SmolLM2-135M-Instruct/tokenizer.json",
}
ROUNDS, MESSAGE_CHARS, LONG_MESSAGES = 3, 400, 2200  # The long conversation has about 200,000 tokens.


def load(data, path):
    """Ours and transformers', with the published template."""
    config_path = next((data / "tokenizers" / path).parent.glob("tokenizer_config.json*"))
    raw = config_path.read_bytes()
    config = json.loads(gzip.decompress(raw) if config_path.suffix == ".gz" else raw)
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer_bytes(data, path).decode()),
        **{name: config[name] for name in ("chat_template", "bos_token", "eos_token")},
    )
    return Tokenizer.from_transformers(reference, "cpu"), reference


def conversations(texts, count, length):
    roles = "user", "assistant"
    return [[{"role": roles[k % 2], "content": next(texts)} for k in range(length)] for _ in range(count)]


def passages(data):
    whole = "\n\n".join(corpus(data, "english")[1]).replace("<unk>", "unk")
    return itertools.cycle(whole[at : at + MESSAGE_CHARS] for at in range(0, len(whole), MESSAGE_CHARS))


def batches(tok, reference, texts, count, length):
    """Each round has text of its own, on each side, so that no cache has seen it."""
    warm, *rounds = (conversations(texts, count, length) for _ in range(1 + 2 * ROUNDS))
    expected = reference.apply_chat_template(warm)["input_ids"]
    assert tok.encode_chats(warm, return_labels="assistant").tolist() == expected
    tok.apply_chat_template(warm, return_labels="assistant")
    ours, theirs = iter(rounds), iter(rounds)
    labelled, bare, peer = medians(
        lambda: tok.apply_chat_template(next(ours), return_labels="assistant"),
        lambda: tok.apply_chat_template(next(ours)),
        lambda: reference.apply_chat_template(next(theirs)),
        rounds=ROUNDS,
    )
    return f"{1e3 * labelled:,.0f} / {1e3 * bare:,.0f} / {1e3 * peer:,.0f} ({peer / labelled:.1f}×)"


def long_conversation(tok, texts):
    (messages,) = conversations(texts, 1, LONG_MESSAGES)
    text = tok.apply_chat_template(messages, tokenize=False)
    tok.apply_chat_template(messages, return_labels="assistant")
    labelled, encoded = medians(
        lambda: tok.apply_chat_template(messages, return_labels="assistant"),
        lambda: tok.encode_batch([text]),
        rounds=7,
    )
    return f"{1e3 * labelled:,.1f} / {1e3 * encoded:,.1f} ({labelled / encoded:.1f}×)"


def growing(tok, texts):
    first, long = (conversations(texts, 1, length)[0] for length in (1, LONG_MESSAGES + 1))
    sampled = tok.encode(next(texts), add_special_tokens=False)

    def stepper(messages):
        conversation = tok.conversation(messages)
        return lambda: (conversation.add_completion(sampled), conversation.add_messages(first))

    return " / ".join(f"{1e6 * time:,.0f}" for time in medians(stepper(first), stepper(long), rounds=101))


def chat(data: Path) -> Table:
    columns, long_texts = {}, passages(data)
    for name, path in TOKENIZERS.items():
        tok, reference = load(data, path)
        short_texts = itertools.cycle(corpus(data, "chat")[1])
        columns[name] = {
            "500 of six turns, ms: with labels / without / transformers without": batches(
                tok, reference, long_texts, 500, 6
            ),
            "2,000 short ones of two turns, likewise": batches(tok, reference, short_texts, 2000, 2),
            "one of 200,000 tokens, ms: with labels / encoding its text": long_conversation(tok, long_texts),
            "a step of `conversation`, µs: at the start / after 200,000 tokens": growing(tok, long_texts),
        }
    rows = [{"task": task} | {name: columns[name][task] for name in columns} for task in columns[name]]
    return Table(
        f"Chat, with transformers {transformers.__version__}, on {torch.get_num_threads()} threads", rows
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(chat(Path(sys.argv[1])).markdown())
