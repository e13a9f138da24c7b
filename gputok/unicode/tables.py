"""Reads the tables that `generate.py` froze, each on first use."""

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
    return list(_table("classes"))


@functools.cache
def char_class(name: str) -> CharSet:
    """A frozen class. A single letter is a whole general category, such as "L"."""
    if len(name) == 1:
        return CharSet.union(char_class(n) for n in class_names() if len(n) == 2 and n[0] == name)
    return CharSet(tuple(_table("classes")[name]))


@functools.cache
def script_classes() -> dict[str, CharSet]:
    """What UnicodeScripts keeps together, each named for its first character; and "script any"."""
    return {f"script {name}": CharSet(tuple(edges)) for name, edges in _table("scripts").items()}


def combining_classes() -> dict[str, int]:
    return dict(_table("normalization")["combining"])


def compositions() -> dict[str, str]:
    """Two characters to the one that they compose to."""
    return dict(_table("normalization")["compositions"])


@functools.cache
def char_map(name: str) -> dict[int, str]:
    """A map for `str.translate`."""
    match name:
        case "canonical" | "compatible":
            return str.maketrans(_table("normalization")[name])
        case "combining mark" | "bert accent":
            return dict.fromkeys(char_class(name).codes(), "")
        case "bert clean":
            spaces = dict.fromkeys(char_class("White_Space").codes(), " ")
            return spaces | dict.fromkeys(char_class("bert control").codes(), "")
        case "bert chinese":
            return {code: f" {chr(code)} " for code in char_class(name).codes()}
    return str.maketrans(_table("maps")[name])
