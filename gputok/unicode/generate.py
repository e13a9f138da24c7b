"""Writes the frozen character tables: `python gputok/unicode/generate.py`.

The references follow several versions of Unicode at once (16 for regex classes, 9 for
normalisation, 17 for case, about 8 for BERT's classes), so each table is probed from
tokenizers 0.23 itself. The host's Unicode data only proposes candidates, except for grapheme
classes, which tokenizers does not expose: they come from regex 2026.5.9 (Unicode 17), and the
tests sweep them against the reference.
"""

import json
import lzma
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import regex
from tokenizers import NormalizedString, Regex, normalizers, pre_tokenizers

CHARS = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp Cc Cf Co Cn"
PROPERTIES = """
    Alphabetic Uppercase Lowercase White_Space Ideographic Emoji Emoji_Presentation
    Extended_Pictographic Common Inherited Arabic Armenian Bengali Bopomofo Cherokee Cyrillic
    Devanagari Ethiopic Georgian Greek Gujarati Gurmukhi Han Hangul Hebrew Hiragana Kannada
    Katakana Khmer Lao Latin Malayalam Mongolian Myanmar Oriya Sinhala Syriac Tamil Telugu Thaana
    Thai Tibetan Yi
"""
GRAPHEME_CLASSES = """
    GCB=Control GCB=Extend GCB=SpacingMark GCB=Prepend GCB=Regional_Indicator GCB=L GCB=V GCB=T
    GCB=LV GCB=LVT InCB=Consonant InCB=Extend InCB=Linker
"""


def edges(chars: Iterable[str]) -> list[int]:
    """The code points at which membership flips: "abcx" gives [97, 100, 120, 121]."""
    codes = set(map(ord, chars))
    return sorted(codes ^ {code + 1 for code in codes})


def removed_by(normalizer: Any) -> list[int]:
    return edges(set(CHARS) - set(normalizer.normalize_str(CHARS)))


def matched_by(pattern: str) -> list[int]:
    return removed_by(normalizers.Replace(Regex(pattern), ""))


def chars_where(test: Callable[[str], bool]) -> list[int]:
    return edges(filter(test, CHARS))


def words(pre_tokenizer: Any, text: str) -> list[str]:
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]


def splits_off(pre_tokenizer: Any) -> list[int]:
    return chars_where(lambda char: len(words(pre_tokenizer, f"a{char}a")) > 1)


def mapping(rewrite: Callable[[str], str]) -> dict[str, str]:
    return {char: new for char in CHARS if (new := rewrite(char)) != char}


def uppercase(text: str) -> str:
    string = NormalizedString(text)
    string.uppercase()
    return str(string.normalized)


def bert(**step: bool) -> Any:
    off = dict.fromkeys(("clean_text", "handle_chinese_chars", "strip_accents", "lowercase"), False)
    return normalizers.BertNormalizer(**{**off, **step})


def classes() -> dict[str, list[int]]:
    found = {name: matched_by(rf"\p{{{name}}}") for name in (CATEGORIES + PROPERTIES).split()}
    found |= {name: edges(regex.findall(rf"\p{{{name}}}", CHARS)) for name in GRAPHEME_CLASSES.split()}
    found["GCB=Pictographic"] = edges(regex.findall(r"\p{Extended_Pictographic}", CHARS))
    whitespace, decompose = pre_tokenizers.Whitespace(), normalizers.NFD().normalize_str
    strip_accents = bert(strip_accents=True).normalize_str
    return found | {
        "onig word": matched_by(r"\w"),
        "onig bracketed word": matched_by(r"[\w]"),
        "rust word": chars_where(lambda char: words(whitespace, f"a{char}") == [f"a{char}"]),
        "numeric": splits_off(pre_tokenizers.Digits()),
        "punctuation": splits_off(pre_tokenizers.Punctuation()),
        "combining mark": removed_by(normalizers.StripAccents()),
        "bert control": chars_where(lambda char: not bert(clean_text=True).normalize_str(char)),
        "bert chinese": edges(mapping(bert(handle_chinese_chars=True).normalize_str)),
        "bert accent": chars_where(lambda char: decompose(char) == char and not strip_accents(char)),
    }


def scripts() -> dict[str, list[int]]:
    """The groups that UnicodeScripts keeps together. Group "any" joins whatever precedes it."""
    splitter = pre_tokenizers.UnicodeScripts()
    neutral = {char for char in CHARS if not words(splitter, char)}
    groups: dict[str, list[str]] = {}
    for run in words(splitter, "".join(char for char in CHARS if char not in neutral)):
        same = (first for first in groups if len(words(splitter, first + run[0])) == 1)
        groups.setdefault(next(same, run[0]), []).extend(run)
    return {"any": edges(neutral)} | {first: edges(chars) for first, chars in groups.items()}


def normalization() -> dict[str, Any]:
    nfd, nfc = normalizers.NFD().normalize_str, normalizers.NFC().normalize_str
    decomposed = mapping(nfd)

    def reorders(char: str) -> bool:
        probe = f"\u0345{char}\u0334"  # The highest and the lowest combining class.
        return char not in decomposed and nfd(probe) != probe

    compositions = {}
    for char, parts in decomposed.items():
        host = unicodedata.decomposition(char).split()
        pair = "".join(chr(int(code, 16)) for code in host) or nfc(parts[:-1]) + parts[-1]
        if len(pair) == 2 and nfc(pair) == char:
            compositions[pair] = char
    return {
        "canonical": decomposed,
        "compatible": mapping(normalizers.NFKD().normalize_str),
        "combining": {char: unicodedata.combining(char) for char in CHARS if reorders(char)},
        "compositions": compositions,
    }


def maps() -> dict[str, dict[str, str]]:
    return {
        "lowercase": mapping(normalizers.Lowercase().normalize_str),
        "uppercase": mapping(uppercase),
        "nmt": mapping(normalizers.Nmt().normalize_str),
    }


if __name__ == "__main__":
    for table in (classes, scripts, normalization, maps):
        content = json.dumps(table(), ensure_ascii=False, separators=(",", ":")).encode()
        Path(__file__).with_name(f"{table.__name__}.json.xz").write_bytes(lzma.compress(content))
