"""Keeps what a message says from becoming a special token.

Before rendering, the first character of each special token in a message is swapped for a stand-in,
and so is that of any beginning of one at a message's end, which the next text could finish. The
special tokens still to be seen after rendering are the template's own. Then the characters are
swapped back, and the tokenizer is told which bytes to trust.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gputok.errors import InvalidValueError

_STAND_INS = range(0x20000, 0x2A6D7)  # Rare Han: printable and caseless, so filters leave them be.
_ESCAPED_PAIR = re.compile(r"\\ud8[0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")


@functools.lru_cache(maxsize=8)
def _patterns(specials: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One for whole special tokens, and one for the first character of any danger."""
    whole = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"
    firsts = "|".join({re.escape(token[0]) for token in specials}) or "(?!)"
    return re.compile(whole), re.compile(firsts)


class Guard:
    def __init__(self, specials: Sequence[str], everything: Any) -> None:
        """`everything` is all that will be rendered: no stand-in may occur in it."""
        self.whole, self._firsts = _patterns(tuple(specials))
        self._specials, self._everything = specials, everything
        self._longest = max(map(len, specials), default=0)
        self._stand_ins: dict[str, str] = {}
        self._escapes: dict[str, str] = {}  # Each spare character in use, by its escape in JSON.

    @property
    def was_needed(self) -> bool:
        return bool(self._stand_ins)

    @functools.cached_property
    def _unused(self) -> Iterator[str]:
        text = repr(self._everything)
        used, escapes = set(text), set(_ESCAPED_PAIR.findall(text.replace("\\\\", "\\")))
        # A message may quote JSON that has a character's escape, which `unescape` must leave alone.
        return (c for c in map(chr, _STAND_INS) if c not in used and json.dumps(c)[1:-1] not in escapes)

    def spare_char(self) -> str:
        if char := next(self._unused, None):
            self._escapes[json.dumps(char)[1:-1]] = char
            return char
        raise InvalidValueError("The conversations use every character that could mark a place in them.")

    def hide(self, text: str) -> str:
        """The text with a stand-in wherever a special token starts, or could."""
        return self._firsts.sub(functools.partial(self._swap, len(text.rstrip())), text)

    def _swap(self, end: int, found: re.Match[str]) -> str:
        text, at, char = found.string, found.start(), found[0]
        unfinished = 0 < end - at < self._longest and any(
            token.startswith(text[at:end]) for token in self._specials
        )
        if not unfinished and not self.whole.match(text, at):
            return char
        if char not in self._stand_ins:
            self._stand_ins[char] = self.spare_char()
        return self._stand_ins[char]

    def unescape(self, rendered: str) -> str:
        """Undoes what `tojson(ensure_ascii=True)` does to a spare character."""
        for escape, char in self._escapes.items():
            rendered = rendered.replace(escape, char)
        return rendered

    def reveal(self, rendered: str) -> str:
        for char, stand_in in self._stand_ins.items():
            rendered = rendered.replace(stand_in, char)
        return rendered

    def trusted_bytes(self, rendered: str) -> np.ndarray:
        """1 for each byte of the revealed text that is in one of the template's special tokens."""
        edges = [
            0,
            *(edge for found in self.whole.finditer(rendered) for edge in found.span()),
            len(rendered),
        ]
        sizes = [
            len(self.reveal(rendered[a:b]).encode(errors="surrogatepass"))
            for a, b in itertools.pairwise(edges)
        ]
        return np.repeat(np.arange(len(sizes)) % 2, sizes).astype(np.uint8)
