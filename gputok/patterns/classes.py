"""What `\\w`, `\\p{...}` and case-insensitive letters mean in each dialect."""

import functools
import re
import string

from gputok.spec import Dialect
from gputok.unicode.charset import EVERYTHING, CharSet
from gputok.unicode.tables import char_class, char_map, class_names, script_classes

_ALIASES = {
    "letter": "L",
    "mark": "M",
    "number": "N",
    "punctuation": "P",
    "symbol": "S",
    "separator": "Z",
    "other": "C",
    "uppercaseletter": "Lu",
    "lowercaseletter": "Ll",
    "decimalnumber": "Nd",
    "nonspacingmark": "Mn",
    "alpha": "Alphabetic",
    "upper": "Uppercase",
    "lower": "Lowercase",
    "digit": "Nd",
    "space": "White_Space",
    "cntrl": "Cc",
}
_FOLDS_TO_ASCII = {"s": "ſ", "k": "\N{KELVIN SIGN}"}
ASCII_LETTERS = CharSet.of(string.ascii_letters)


def _loose(name: str) -> str:
    return re.sub("[ _-]", "", name).lower()


@functools.cache
def _properties() -> dict[str, str]:
    standard = [name for name in class_names() if name[0].isupper() and "=" not in name]
    return {_loose(name): name for name in (*standard, *"LMNPSZC")} | _ALIASES


def property_class(name: str, dialect: Dialect) -> CharSet | None:
    if dialect == "builtin" and name in class_names():
        return char_class(name)
    if dialect == "builtin" and name.startswith("script "):
        return script_classes().get(name)
    if _loose(name) == "any":
        return EVERYTHING
    known = _properties().get(_loose(name))
    return char_class(known) if known else None


def shorthand(letter: str, dialect: Dialect, bracketed: bool) -> CharSet | None:
    """`\\d`, `\\s`, `\\w` and their complements."""
    word = "onig bracketed word" if bracketed else "onig word"
    names = {"d": "Nd", "s": "White_Space", "w": "rust word" if dialect == "tiktoken" else word}
    if letter not in "dswDSW":
        return None
    chars = char_class(names[letter.lower()])
    return ~chars if letter.isupper() else chars


def ignoring_case(chars: CharSet) -> CharSet | None:
    """The set with its other cases, or None if it has cased characters beyond ASCII."""
    if chars.edges and chars.edges[-1] > 0x80 and chars & _cased() & ~ASCII_LETTERS:
        return None
    letters = [chr(code).lower() for code in (chars & ASCII_LETTERS).codes()]
    return chars | CharSet.of("".join(c + c.upper() + _FOLDS_TO_ASCII.get(c, "") for c in letters))


@functools.cache
def _cased() -> CharSet:
    changed = {**char_map("lowercase"), **char_map("uppercase")}
    return CharSet.of("".join(map(chr, changed)) + "".join(changed.values()))
