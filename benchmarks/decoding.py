"""From ids: decoding, retokenizing and stop strings, each beside its peers in the same run.

    python -m benchmarks.decoding DATA [--only batch_decode retokenize stops]

Every result is checked against tokenizers' first. A peer that is missing, refuses a tokenizer or gives
other text is left out.
"""

import argparse
import contextlib
import functools
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch

from benchmarks.calls import medians, seconds
from benchmarks.data import corpus, tokenizer_bytes
from benchmarks.report import Table
from gputok import Tokenizer
from gputok.integrations.stopping import StopStrings

NAMES = ("qwen3", "llama3", "gemma3", "bert")
ROWS, WIDTH = 256, 1024
STOPS = ["\nUser:", "</answer>", "The end."]


@functools.cache
def loaded(data: Path, name: str) -> tuple[Tokenizer, tokenizers.Tokenizer]:
    content = tokenizer_bytes(data, name)
    reference = tokenizers.Tokenizer.from_buffer(content)
    reference.no_padding()
    reference.no_truncation()
    reference.encode_special_tokens = True
    return Tokenizer.from_bytes(content, "cpu"), reference


def matrices(data: Path, name: str, text: str, count: int) -> list[torch.Tensor]:
    """Each has other text. Rows are cut anywhere, as generated ones are, so some stop inside a character."""
    ids = loaded(data, name)[0].encode_batch(corpus(data, text)[1], add_special_tokens=False).ids
    return list(ids[: count * ROWS * WIDTH].view(count, ROWS, WIDTH))


def _peer_decoders(name: str, content: bytes):
    """Each peer's fastest way to strings: from lists, and from a list of arrays if it takes those."""
    with contextlib.suppress(Exception):
        from gigatoken import Tokenizer as Peer

        decode = Peer.from_json(content).decode
        yield "gigatoken", lambda rows: [decode(row).decode(errors="replace") for row in rows], True
    for module in ("fastokens", "snaptokens"):
        with contextlib.suppress(Exception):
            yield module, __import__(module).Tokenizer.from_json_str(content.decode()).decode_batch, False
    with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as folder:
        from tokie import Tokenizer as Peer

        (path := Path(folder, "tokenizer.json")).write_bytes(content)
        yield "tokie", Peer.from_json(str(path)).decode_batch, False
    with contextlib.suppress(Exception):
        from nanotoken import Tokenizer as Peer

        if name == "bert":
            yield "nanotoken", Peer.from_json(content).decode_batch, True


def batch_decode(data: Path, names=NAMES) -> Table:
    rows = []
    for name in names:
        tok, reference = loaded(data, name)
        theirs = functools.partial(reference.decode_batch, skip_special_tokens=False)
        peers = [("tokenizers", theirs, False), *_peer_decoders(name, tokenizer_bytes(data, name))]
        batches = {text: matrices(data, name, text, 1)[0] for text in ("english", "multilingual")}
        batches["chat"] = tok.encode_batch(corpus(data, "chat")[0], add_special_tokens=False)
        for text, tensors in batches.items():
            lists, arrays = tensors.tolist(), [row.numpy().astype(np.uint32) for row in tensors]
            expected = theirs(lists)
            assert tok.batch_decode(tensors) == tok.batch_decode(lists) == expected
            exact = [peer for peer in peers if peer[1](lists) == expected]
            for given, ours in (("lists", lists), ("tensors", tensors)):
                calls = {
                    peer: functools.partial(call, arrays if takes_arrays and given == "tensors" else lists)
                    for peer, call, takes_arrays in exact
                }
                best = min(calls, key=lambda peer: min(seconds(calls[peer]) for _ in range(2)))
                own, other = medians(functools.partial(tok.batch_decode, ours), calls[best], rounds=7)
                rows.append(
                    {"tokenizer": name, "text": text, "from": given, "gputok": 1e3 * own}
                    | {"fastest exact peer": best, "peer": 1e3 * other, "ratio": other / own}
                )
    note = "A peer gets its ids ready made, as uint32 arrays where it takes those, and otherwise as lists."
    return Table(f"batch_decode of {ROWS} rows of {WIDTH:,} tokens, or of 16,000 messages, ms", rows, note)


def retokenize(data: Path, names=NAMES, text: str = "english") -> Table:
    """Each call gets text that its target has not seen from this source. One call before it warms up."""
    rows = []
    for first, second in itertools.permutations(names, 2):
        (source, decoder), (target, encoder) = loaded(data, first), loaded(data, second)
        target, (warm, *batches) = target.to("cpu"), matrices(data, first, text, 7)
        target.retokenize(warm, source, return_alignment=True)
        target.retokenize(warm, source)
        plain, aligned = iter(batches[::2]), iter(batches[1::2])
        ours, with_groups = medians(
            lambda: target.retokenize(next(plain), source),  # noqa: B023
            lambda: target.retokenize(next(aligned), source, return_alignment=True),  # noqa: B023
            rounds=3,
        )
        lists, found = batches[0].tolist(), []
        theirs = seconds(lambda: found.extend(encoder.encode_batch(decoder.decode_batch(lists))))  # noqa: B023
        assert target.retokenize(batches[0], source).tolist() == [encoding.ids for encoding in found]
        rows.append(
            {"from": first, "to": second, "gputok": 1e3 * ours, "with alignment": 1e3 * with_groups}
            | {"tokenizers": 1e3 * theirs, "ratio": theirs / ours, "aligned ratio": theirs / with_groups}
        )
    return Table(f"retokenize of {ROWS} rows of {WIDTH:,} tokens of {text} text, ms", rows)


def stops(data: Path, names=NAMES) -> Table:
    """Both are made once, from a tokenizer that has only been loaded."""
    from transformers import PreTrainedTokenizerFast, StopStringCriteria

    rows = []
    StopStrings(Tokenizer.default(device="cpu"), STOPS)(
        torch.zeros(1, 1, dtype=torch.int64)
    )  # Loads the kernel.
    for name in names:
        tok, reference = Tokenizer.from_bytes(tokenizer_bytes(data, name), "cpu"), loaded(data, name)[1]
        wrapped, made = PreTrainedTokenizerFast(tokenizer_object=reference), []
        ready = [
            seconds(lambda: made.append(kind(given, STOPS)))  # noqa: B023
            for kind, given in ((StopStrings, tok), (StopStringCriteria, wrapped))
        ]
        row = {"tokenizer": name, "ready, ms": 1e3 * ready[0], "transformers, ms": 1e3 * ready[1]}
        row["ratio"] = ready[1] / ready[0]
        for count in (1, ROWS):
            ids = matrices(data, name, "english", 1)[0][:count]
            assert torch.equal(*(criterion(ids, None) for criterion in made))
            times = medians(*(functools.partial(criterion, ids, None) for criterion in made), rounds=101)
            row[f"a step of {count}, µs"] = " / ".join(f"{1e6 * time:,.0f}" for time in times)
        rows.append(row)
    return Table("StopStrings and transformers' StopStringCriteria", rows)


SECTIONS = {"batch_decode": batch_decode, "retokenize": retokenize, "stops": stops}


def decoding(data: Path) -> dict[str, Table]:
    return {name: section(data) for name, section in SECTIONS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds tokenizers/ and corpus/")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--tokenizers", nargs="+", default=NAMES)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    for name in options.only:
        print(SECTIONS[name](options.data, options.tokenizers).markdown(), flush=True)


if __name__ == "__main__":
    main()
