"""Reads the tables that `generate.py` froze, each on first use.

"Newer" ones are those of tokenizers 1.0, from `generate_newer.py`.
"""

import functools
import json
import lzma
from importlib import resources
from typing import Any

from gputok.unicode.charset import CharSet


@functools.cache
def _table(name: str) -> Any:
    packed = resources.files("gputok.unicode").joinpath(f"{name}.json.xz").read_bytes()
    return json.loads(lzma.decompress(packed))


def class_names() -> list[str]:
    return [*_table("classes"), *_table("newer")["classes"]]


@functools.cache
def char_class(name: str) -> CharSet:
    """A frozen class. A single letter is a whole general category, such as "L"."""
    if len(name) == 1:
        return CharSet.union(char_class(n) for n in class_names() if len(n) == 2 and n[0] == name)
    return CharSet(tuple((_table("classes") | _table("newer")["classes"])[name]))


@functools.cache
def script_classes() -> dict[str, CharSet]:
    """What UnicodeScripts keeps together, each named for its first character; and "script any"."""
    return {f"script {name}": CharSet(tuple(edges)) for name, edges in _table("scripts").items()}


def combining_classes(newer: bool = False) -> dict[str, int]:
    return dict(_table("normalization")["combining"] | (_table("newer")["combining"] if newer else {}))


def compositions(newer: bool = False) -> dict[str, str]:
    """Two characters to the one that they compose to."""
    return dict(_table("normalization")["compositions"] | (_table("newer")["compositions"] if newer else {}))


@functools.cache
def char_map(name: str) -> dict[int, str]:
    """A map for `str.translate`."""
    match name:
        case "canonical" | "compatible":
            return str.maketrans(_table("normalization")[name])
        case "newer canonical" | "newer compatible" | "newer lowercase":
            older = name.removeprefix("newer ")
            return char_map(older) | str.maketrans(_table("newer")[older])
        case "combining mark" | "bert accent":
            return dict.fromkeys(char_class(name).codes(), "")
        case "bert clean":
            spaces = dict.fromkeys(char_class("White_Space").codes(), " ")
            return spaces | dict.fromkeys(char_class("bert control").codes(), "")
        case "bert chinese":
            return {code: f" {chr(code)} " for code in char_class(name).codes()}
    return str.maketrans(_table("maps")[name])
