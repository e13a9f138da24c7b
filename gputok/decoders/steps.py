"""tokenizers' decoders, on token strings. This is their definition, from which `tables` are built.

`errors` is for bytes that are not UTF-8, as in `bytes.decode`.
"""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from typing import cast

from gputok.backends.trace import normalize_all
from gputok.spec import DecoderStep, Pattern, Replace
from gputok.unicode.byte_chars import chars_to_bytes

_BYTE_TOKEN = re.compile(r"<0x([0-9a-fA-F+][0-9a-fA-F])>")
CLEAN_UPS = [
    *((f" {text}", text) for text in ".?!,"),
    (" ' ", "'"),
    *((f" {text}", text) for text in ("n't", "'m")),
    (" do not", " don't"),
    *((f" {text}", text) for text in ("'s", "'ve", "'re")),
]


def clean_up(text: str) -> str:
    for dirty, clean in CLEAN_UPS if " " in text else ():
        text = text.replace(dirty, clean)
    return text


def byte_of(token: str) -> int | None:
    """The value of a token such as <0x0A>."""
    found = _BYTE_TOKEN.fullmatch(token)
    return int(found[1], 16) if found else None


def bytes_of(token: str, verbatim: Collection[str] = ()) -> bytes:
    """What a byte-level token stands for. One that is not spelt that way stands for itself."""
    return (None if token in verbatim else chars_to_bytes(token)) or token.encode(errors="surrogateescape")


def verbatim_tokens(step: DecoderStep) -> Collection[str]:
    """Those that a byte-level step leaves as they are, however they are spelt."""
    return cast("Collection[str]", step.arguments[0]) if step.arguments else ()


def tokens_of_run(data: bytes, errors: str) -> list[str]:
    """A run of byte tokens with any fault in it becomes one U+FFFD for each."""
    text = data.decode(errors=errors)
    return ["\ufffd"] * len(data) if errors == "replace" and text.encode() != data else [text]


def shared_length(first: str, second: str) -> int:
    """How many characters two strings begin with alike."""
    differences = (at for at, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differences, min(len(first), len(second)))


# Steps that change each token by itself. All of `tokens` are first, or last, or neither.


def treats_first_apart(step: DecoderStep) -> bool:
    return step.name in ("spaced", "word_piece") or (step.name == "metaspace" and bool(step.arguments[1]))


def spaced(tokens: list[str], first: bool, last: bool) -> list[str]:
    return tokens if first else [" " + token for token in tokens]


def word_piece(tokens: list[str], first: bool, last: bool, prefix: str, cleans: bool) -> list[str]:
    if not first:
        tokens = [t[len(prefix) :] if t.startswith(prefix) else " " + t for t in tokens]
    return list(map(clean_up, tokens)) if cleans else tokens


def metaspace(tokens: list[str], first: bool, last: bool, mark: str, prepends: bool) -> list[str]:
    return [token.replace(mark, "" if first and prepends else " ") for token in tokens]


def word_suffix(tokens: list[str], first: bool, last: bool, suffix: str) -> list[str]:
    return [token.replace(suffix, "" if last else " ") for token in tokens]


def replace(tokens: list[str], first: bool, last: bool, pattern: Pattern, content: str) -> list[str]:
    if pattern.dialect == "literal":
        return [token.replace(pattern.source, content) for token in tokens]
    return normalize_all((Replace(pattern, content),), tokens)


def strip(tokens: list[str], first: bool, last: bool, char: str, left: int, right: int) -> list[str]:
    def stripped(token: str) -> str:
        start = min(len(token) - len(token.lstrip(char)), left)
        return token[start : max(len(token.rstrip(char)), len(token) - right)]

    return list(map(stripped, tokens))


# Steps that join or drop tokens.


def fuse(tokens: list[str], errors: str) -> list[str]:
    return ["".join(tokens)]


def byte_level(tokens: list[str], errors: str, verbatim: Collection[str] = ()) -> list[str]:
    return [b"".join(bytes_of(token, verbatim) for token in tokens).decode(errors=errors)]


def byte_fallback(tokens: list[str], errors: str) -> list[str]:
    result: list[str] = []
    for is_text, run in groupby(tokens, lambda token: byte_of(token) is None):
        if is_text:
            result += run
            continue
        result += tokens_of_run(bytes(byte_of(token) or 0 for token in run), errors)
    return result


def ctc(tokens: list[str], errors: str, pad: str, delimiter: str, cleans: bool) -> list[str]:
    kept = (token.replace(pad, "") for token, _ in groupby(tokens))
    return list(filter(None, (clean_up(t).replace(delimiter, " ") if cleans else t for t in kept)))


TOKENWISE: dict[str, Callable[..., list[str]]] = {
    step.__name__: step for step in (spaced, word_piece, metaspace, word_suffix, replace, strip)
}
JOINING: dict[str, Callable[..., list[str]]] = {
    step.__name__: step for step in (fuse, byte_level, byte_fallback, ctc)
}


def run_chain(steps: Iterable[DecoderStep], tokens: list[str], errors: str) -> str:
    for name, arguments in steps:
        if name in JOINING:
            tokens = JOINING[name](tokens, errors, *arguments)
        elif len(tokens) < 2:
            tokens = TOKENWISE[name](tokens, True, True, *arguments)
        else:
            places = ((tokens[:1], True, False), (tokens[1:-1], False, False), (tokens[-1:], False, True))
            tokens = [token for place in places for token in TOKENWISE[name](*place, *arguments)]
    return "".join(tokens)
