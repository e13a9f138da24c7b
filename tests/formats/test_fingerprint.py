"""A normaliser's fingerprint follows the values that it carries, in every process alike."""

import functools
import re
import subprocess
import sys
import threading

import pytest
import torch

from gputok import Regex
from gputok.formats.fingerprint import function_digest
from tests import trained


def replacing(text, old="a", new="b"):
    text.replace(old, new)


def closure(value):
    return lambda text: text.replace("a", str(value))


class Replacer:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def __call__(self, text):
        self.apply(text)

    def apply(self, text):
        text.replace("a", self.value)


def recursive(value):
    def function(text):
        return function if value else text

    return function


MAKERS = {
    "closure": closure,
    "partial": lambda value: functools.partial(replacing, new=value),
    "positional": lambda value: functools.partial(max, value),
    "default": lambda value: lambda text, new=value: text.replace("a", new),
    "object": Replacer,
    "method": lambda value: Replacer(value).apply,
    "nested": lambda value: closure({"key": [closure(value)]}),
    "partial of a closure": lambda value: functools.partial(closure(value)),
    "set": lambda value: closure({value, "one", "two", "three"}),
    "pattern": lambda value: closure(re.compile(value)),
    "bound pattern": lambda value: closure(re.compile(value).sub),
    "regex": lambda value: closure(Regex(value)),
    "tensor": lambda value: closure(torch.tensor([ord(value)])),
    "cached": lambda value: functools.cache(closure(value)),
    "recursive": recursive,
}


@pytest.mark.parametrize("name", MAKERS)
def test_other_values_give_another_fingerprint(name):
    first, same, other = (function_digest(MAKERS[name](value)) for value in "xxy")
    assert first == same != other


def test_a_tokenizer_has_its_normalisers():
    toks = [trained.load("gpt2").with_pipeline(normalizer=closure(value)) for value in "xxy"]
    assert toks[0].fingerprint == toks[1].fingerprint != toks[2].fingerprint


def test_another_process_agrees():
    script = f"from {__name__} import *; print(*(function_digest(make('x')) for make in MAKERS.values()))"
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert found.split() == [function_digest(make("x")) for make in MAKERS.values()]
