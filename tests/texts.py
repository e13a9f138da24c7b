"""Texts to train on, and texts to break things with."""

import json
import os
import random
from pathlib import Path

# Multiplies the cases in each property test, and moves their seeds. CI sets an effort of 1. Without
# any, a run is quick: it takes a fifth of those cases, and leaves out the tests that are marked slow.
EFFORT, SEED = (int(os.environ.get("GPUTOK_TEST_EFFORT", "0")), int(os.environ.get("GPUTOK_TEST_SEED", "0")))

_lines = Path(__file__).with_name("tricky.jsonl").read_bytes().splitlines()
ALL_TRICKY = [json.loads(line)["text"] for line in _lines]
TRICKY = [text for text in ALL_TRICKY if not any(0xD800 <= ord(char) < 0xE000 for char in text)]
ALL_CHARS = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)

_WORDS = """the of and to in is that it was for on are as with they at be this have from or one had by
word but not what all were we when your can said there use each which she do how their if will up
other about out many then them these so some her would make like him into time has look two more
write go see number no way could people my than first water been call who oil its now find long The
Hello World don't it's I'll we've 12 2024 3.14 1000000 café naïve Straße Привет мир как дела 你好 世界
今天 天气 こんにちは 한국어 안녕 مرحبا नमस्ते สวัสดี 🙂 ( ) , . ! ? - foo_bar x=1; aaaa abab""".split()  # noqa: SIM905
_ODD = [
    *" \t\n\r\0\x1b\x7f\x85\xa0\xad\u200b\u200d\u2028\u3000\ufeff\ufffd▁ĠĊ'#<>|ſKİßẞΣςǅﬁ²½Ａ㍿ﷺ™",
    *"\u0301\u0323\u0327\u0345\u0344\u05b0\u0f73\u093c\u094d\u0958\u0600\u1100\u1161\u11a8가ｶﾞ\U0001d15e\U0001f1e6\U0010ffff",
    *(
        "  ",
        "   ",
        "\r\n",
        "\n\n",
        "'s",
        "'LL",
        "##",
        "<s>",
        "</s>",
        "<unk>",
        "[MASK]",
        "[UNK]",
        "<x>",
        "<0x41>",
    ),
]


def seeds(count):
    return range(SEED, SEED + (count * EFFORT or -(-count // 5)))


def sentences(count, seed=0):
    rng = random.Random(seed)
    weights = [1 / (rank + 3) for rank in range(len(_WORDS))]
    return [" ".join(rng.choices(_WORDS, weights, k=rng.randint(1, 30))) for _ in range(count)]


def odd_texts(count, seed=0, extra=()):
    """Words, awkward characters and runs of them, joined with and without spaces."""
    rng = random.Random(seed)

    def part():
        pool = rng.choice([_WORDS, _ODD, _ODD, extra or _WORDS])
        return rng.choice(pool) * rng.choice([1] * 20 + [2, 3, 70]) + rng.choice(["", "", " "])

    return ["".join(part() for _ in range(rng.randint(0, 14))) for _ in range(count)]
