"""Writes `newer.json.xz`. It needs tokenizers 1.0: `python gputok/unicode/generate_newer.py`.

That release follows a newer Unicode than 0.23 for normalisation, lower case, punctuation and
digits, and a `tokenizer.json` of version 2.0 gets its ids. The maps hold only what it adds to the
tables of `generate.py`. It has no way to run a part alone, so each is probed through a tokenizer.
"""

import json
import lzma
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

CHARS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]


def older(name: str) -> Any:
    return json.loads(lzma.decompress(Path(__file__).with_name(f"{name}.json.xz").read_bytes()))


def encoded(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.compile().encode_batch(list(texts))]


def normalized(normalizer: Any, texts: Sequence[str]) -> list[str]:
    """Through a model whose ids are bytes."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer: Any = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.normalizer = normalizer
    return [bytes(ids).decode() for ids in encoded(tokenizer, texts)]


def additions(normalizer: Any, known: dict[str, str]) -> dict[str, str]:
    return {c: new for c, new in zip(CHARS, normalized(normalizer, CHARS)) if new != known.get(c, c)}


def splits_off(pre_tokenizer: Any) -> list[int]:
    """The code points at which membership flips, as in `generate.py`."""
    tokenizer: Any = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizer
    codes = {ord(c) for c, ids in zip(CHARS, encoded(tokenizer, [f"a{c}a" for c in CHARS])) if len(ids) > 1}
    return sorted(codes ^ {code + 1 for code in codes})


def combining_classes(chars: Sequence[str]) -> dict[str, int]:
    """A mark has the class of the known mark that it never changes places with."""
    known = {unicodedata.combining(c): c for c in CHARS if unicodedata.normalize("NFD", c) == c}
    del known[0]

    def stays(texts: list[str]) -> list[bool]:
        return [text == new for text, new in zip(texts, normalized(normalizers.NFD(), texts))]

    probes = [f"\u0345{char}\u0334" for char in chars]  # The highest and the lowest class.
    marks = [char for char, is_starter in zip(chars, stays(probes)) if not is_starter]
    return {
        mark: kind
        for kind, other in known.items()
        for mark, ties in zip(marks, stays([mark + other + mark for mark in marks]))
        if ties
    }


def compositions(decomposed: dict[str, str]) -> dict[str, str]:
    heads = normalized(normalizers.NFC(), [parts[:-1] for parts in decomposed.values()])
    pairs = [head + parts[-1] for head, parts in zip(heads, decomposed.values())]
    composed = normalized(normalizers.NFC(), pairs)
    return {pair: char for pair, char, made in zip(pairs, decomposed, composed) if made == char}


def newer() -> dict[str, Any]:
    old = older("normalization")
    canonical = additions(normalizers.NFD(), old["canonical"])
    settled = {*canonical, *old["canonical"], *old["combining"]}
    return {
        "canonical": canonical,
        "compatible": additions(normalizers.NFKD(), old["compatible"]),
        "lowercase": additions(normalizers.Lowercase(), older("maps")["lowercase"]),
        "combining": combining_classes([char for char in CHARS if char not in settled]),
        "compositions": compositions(canonical),
        "classes": {
            "newer numeric": splits_off(pre_tokenizers.Digits()),
            "newer punctuation": splits_off(pre_tokenizers.Punctuation()),
        },
    }


if __name__ == "__main__":
    content = json.dumps(newer(), ensure_ascii=False, separators=(",", ":")).encode()
    Path(__file__).with_name("newer.json.xz").write_bytes(lzma.compress(content))
