"""Every kind of decoder, and a vocabulary whose tokens trouble them."""

import itertools
import json
import random

import torch

from gputok import Tokenizer
from tests.texts import seeds


def _replace(kind, pattern, content):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _strip(start, stop):
    return {"type": "Strip", "content": " ", "start": start, "stop": stop}


STEPS = {
    "ByteLevel": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True},
    "ByteFallback": {"type": "ByteFallback"},
    "Fuse": {"type": "Fuse"},
    "WordPiece": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    "Metaspace": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    "Metaspace-never": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"},
    "BPEDecoder": {"type": "BPEDecoder", "suffix": "</w>"},
    "CTC": {"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": True},
    "StripStart": _strip(1, 0),
    "StripBoth": _strip(3, 2),
    "marks": _replace("String", "▁", " "),
    "suffixes": _replace("String", "</w>", " "),
    "pairs": _replace("String", "aa", "b"),
    "long": _replace("String", "ababab", ""),
    "spaces": _replace("Regex", r"\s+", "_"),
    "first-space": _replace("Regex", "^ ", ""),
    "ends": _replace("Regex", r"\A\s+|\s+\z|b$", ""),
    "around": _replace("Regex", r"(?<=a)b+(?!a)|\ba\b|\.(?= +b)", "-"),
}
TOKENS = [
    *"a b aa ab ba ##b ## ▁ ▁a ▁▁ a▁ . ' n't 's do not | <pad> </ w> a</w> </w> </w>b é 你 \ufffd".split(),  # noqa: SIM905
    *"Ġ Ġa Ċ Ã © ð Ł ĺ Ģ ÿ aÃ <0x 41>".split(),  # noqa: SIM905
    *(f"<0x{byte:02X}>" for byte in b"\n a\xc3\xa9\xf0\x9f\x98\x80\xff"),
    *(" ", "  ", "\n", " a", "<s>"),
]


def config_of(names):
    return {"type": "Sequence", "decoders": [STEPS[name] for name in names]} if names else None


def chains(count):
    """Each step alone and after each way of fusing, and then some drawn at random."""
    yield from ([], ["marks", "ByteFallback", "Fuse", "StripStart"])
    yield from ([*first, name] for first, name in itertools.product([[], ["Fuse"], ["ByteLevel"]], STEPS))
    for rng in map(random.Random, seeds(count)):
        yield rng.choices([*STEPS, "Fuse", "Fuse", "ByteFallback"], k=rng.randint(2, 5))


def with_decoder(names):
    added = {"id": len(TOKENS) - 1, "content": "<s>", "special": True}
    file = {
        "added_tokens": [added | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)],
        "decoder": config_of(names),
        "model": {"type": "WordLevel", "vocab": {t: k for k, t in enumerate(TOKENS)}, "unk_token": "a"},
    }
    return Tokenizer.from_bytes(json.dumps(file).encode(), "cpu")


def some_ids(rng, most):
    """Drawn from a few tokens, so that runs and repeats are common."""
    return rng.choices(rng.sample(range(len(TOKENS)), rng.choice([2, 5, 20])), k=rng.randint(0, most))


def padded(rows, rng):
    """Ids and a mask, with padding on either side and inside: some of it masked, and some of it -100."""
    width = max(map(len, rows)) + rng.choice([3, 40])
    ids, mask = torch.full((len(rows), width), -100), torch.ones(len(rows), width, dtype=torch.int64)
    for k, row in enumerate(rows):
        ends = range(len(row)), range(width - len(row), width)
        places = rng.choice([*ends, sorted(rng.sample(range(width), len(row)))])
        if rng.random() < 0.7:
            ids[k], mask[k] = rng.choice([0, 1, 1 << 30]), 0
        ids[k, list(places)], mask[k, list(places)] = torch.tensor(row, dtype=torch.int64), 1
    return ids, mask
