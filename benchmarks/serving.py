"""What a server calls, beside tokenizers in the same run."""

from pathlib import Path

import tokenizers
import torch
from tokenizers.decoders import DecodeStream

from benchmarks.calls import medians
from benchmarks.data import corpus, tokenizer_bytes
from benchmarks.report import Table
from gputok import Tokenizer

TOKENIZERS = {
    "gpt2": "gpt2/tokenizer.json",
    "qwen3": "qwen3/tokenizer.json.gz",
    "mistral": "mistral-v1/tokenizer.json",
    "bert": "bert-base-uncased/tokenizer.json",
}
PROMPT_IDS, STREAMS, STEPS, CHUNK_TOKENS = 32_000, 256, 200, 512


def encode_a_message(tok, reference, messages):
    assert [tok.encode(text) for text in messages[:200]] == [reference.encode(t).ids for t in messages[:200]]
    ours, theirs = iter(messages[200:]), iter(messages[200:])
    return medians(lambda: tok.encode(next(ours)), lambda: reference.encode(next(theirs)).ids, rounds=3000)


def open_a_stream(tok, reference, texts):
    *prompt, first = tok.encode(" ".join(texts)[: 10 * PROMPT_IDS], add_special_tokens=False)[
        : PROMPT_IDS + 1
    ]
    assert len(prompt) == PROMPT_IDS
    return medians(
        lambda: tok.decode_stream(prompt).step(first),
        lambda: DecodeStream(prompt, skip_special_tokens=False).step(reference, first),
        rounds=9,
    )


def step_streams(tok, reference, texts):
    """Each stream has a text of its own, and every step is timed once, so nothing is seen twice."""
    ids = tok.encode(" ".join(texts)[: 10 * STREAMS * STEPS], add_special_tokens=False)
    rows = [ids[k * STEPS : (k + 1) * STEPS] for k in range(STREAMS)]
    steps = [list(step) for step in zip(*rows, strict=True)]
    streams, peers = (
        tok.decode_streams([[]] * STREAMS),
        [DecodeStream(skip_special_tokens=False) for _ in rows],
    )
    ours, theirs, given = iter(steps), iter(steps), []
    times = medians(
        lambda: given.append(streams.step(next(ours))),
        lambda: [peer.step(reference, index) for peer, index in zip(peers, next(theirs))],
        rounds=STEPS,
    )
    expected = reference.decode_batch(rows, skip_special_tokens=False)
    assert list(map("".join, zip(*given, streams.finish()))) == expected
    return times


def count_documents(tok, reference, texts):
    def count_theirs(part):
        return list(map(len, reference.encode_batch_fast(part)))

    warm, *parts = megabyte_parts(texts, 4)
    assert tok.count(warm).tolist() == count_theirs(warm)
    ours, theirs = iter(parts), iter(parts)
    return medians(lambda: tok.count(next(ours)), lambda: count_theirs(next(theirs)), rounds=len(parts))


def chunk_documents(tok, reference, texts):
    """tokenizers has no such call. The peer only finds the offsets from which a splitter would work."""
    warm, *parts = megabyte_parts(texts, 4)
    chunks = [chunk for chunks in tok.chunk(warm, CHUNK_TOKENS) for chunk in chunks]
    assert "".join(chunks) == "".join(warm)
    assert max(map(len, reference.encode_batch_fast(chunks))) <= CHUNK_TOKENS
    ours, theirs = iter(parts), iter(parts)
    return medians(
        lambda: tok.chunk(next(ours), CHUNK_TOKENS),
        lambda: [encoding.offsets for encoding in reference.encode_batch(next(theirs))],
        rounds=len(parts),
    )


def megabyte_parts(texts, count):
    """Each has 100 documents of 10,000 characters."""
    whole = "\n\n".join(texts)
    documents = [whole[at : at + 10_000] for at in range(0, count * 10**6, 10_000)]
    return [documents[at : at + 100] for at in range(0, len(documents), 100)]


TASKS = [
    ("encode one chat message, µs", 1e6, encode_a_message, "chat"),
    (f"open a stream on {PROMPT_IDS:,} ids and step, ms", 1e3, open_a_stream, "english"),
    (f"step {STREAMS} streams, English, µs", 1e6, step_streams, "english"),
    (f"step {STREAMS} streams, many languages, µs", 1e6, step_streams, "multilingual"),
    ("count 1 MB, ms", 1e3, count_documents, "english"),
    (f"chunk 1 MB by {CHUNK_TOKENS} tokens, ms", 1e3, chunk_documents, "english"),
]


def serving(data: Path) -> Table:
    rows = [{"task": task} for task, *_ in TASKS]
    for name, path in TOKENIZERS.items():
        file = tokenizer_bytes(data, path)
        tok, reference = Tokenizer.from_bytes(file, "cpu"), tokenizers.Tokenizer.from_str(file.decode())
        for row, (_, unit, measure, text) in zip(rows, TASKS):
            ours, theirs = measure(tok, reference, corpus(data, text)[1])
            row[name] = f"{unit * ours:,.1f} / {unit * theirs:,.1f}"
    return Table(
        f"Serving: gputok / tokenizers {tokenizers.__version__}, on {torch.get_num_threads()} threads", rows
    )
