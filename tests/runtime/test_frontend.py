"""A kernel means what the same function means to Python, or is refused with its place."""

import functools
import importlib
import itertools
from typing import NamedTuple

import pytest
import torch

from gputok.errors import DeviceError
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import device, outlined

PRIMES = 2, 3, 5
HIGH_BITS = 0xFFFFFFFF00000000


class Span(NamedTuple):
    start: int
    stop: int = 9

    @device
    def shifted(self, by=1):
        return Span(self.start + by, stop=self.stop + by)


@outlined
def ordered(a, b):
    if a > b:
        return b, a
    return a, b


def arithmetic(item, out, a, b):
    out[0], out[1], out[2] = a * b - a + -b, (a << 3 | b >> 1) ^ ~a, a & HIGH_BITS != 0
    out[3], out[4], out[5], out[6] = a // 4, a % 4, a // 3, a % -3
    if b:
        out[7], out[8], out[9] = a // b, a % b, a / b
    out[10] += (a < b) + (a == b) - (not a) + ((a > 0) & (b > 0))


def builtins(item, out, a, b):
    out[0], out[1], out[2], out[3] = min(a, b, 0), max(a, b > a), max(a / 2, b), abs(a) + abs(b / 2)
    out[4], out[5], out[6], out[7] = int(a / 2), float(b), bool(a), len(PRIMES) + divmod(a, 5)[1]


def conditions(item, out, a, b):
    out[0], out[1], out[2], out[3] = a and b, a or b, -2 < a <= b, a if a > b else b / 2
    if (a > 0 and not b > 0) or a == b:
        out[4] = 1
    elif not (a or PRIMES[0] > 9):
        out[5] = PRIMES[0] - 2 and a


def loops(item, out, a, b):
    total, k = False, -1
    for k in range(a, b):
        if k == 0:
            continue
        for step in range(k, -4, -2):
            total += step / 4  # From a bool to a float, in the inner loop.
        if k > 2:
            break
    while True:
        found = a * 2
        a += 1
        if a > 3:
            break
    for at in range(0, a - 9, b or 1):
        out[2] += at
    for prime in PRIMES:
        if prime == b:
            break
        out[3] += prime
    out[0], out[1] = total, found + k


def tuples(item, out, a, b):
    span = Span(a) if a > 0 else Span(*ordered(a, b))
    for _ in range(b):
        span = span.shifted().shifted(by=a)
    a, b = b, a
    out[0], (out[1], out[2]), out[3] = span.start, ordered(span[-1], a), PRIMES[b % 3]


@pytest.mark.parametrize("function", [arithmetic, builtins, conditions, loops, tuples])
def test_a_kernel_gives_what_python_gives(function):
    kernel = Kernel(function)
    for a, b in itertools.product((-7, -4, -1, 0, 1, 3, 8), repeat=2):
        expected, found = [0] * 11, torch.zeros(11, dtype=torch.float64)
        function(0, expected, a, b), kernel(found, a, b)
        assert found.tolist() == expected, (a, b)


def divide(item, out, a, b):
    out[0], out[1] = divmod(a, b)


@pytest.mark.parametrize(("a", "b", "expected"), [(5, 0, [0, 0]), (-(1 << 63), -1, [-(1 << 63), 0])])
def test_no_division_traps(a, b, expected):
    Kernel(divide)(out := torch.ones(2, dtype=torch.int64), a, b)
    assert out.tolist() == expected


def copy(item, target, source):
    target[0] = source[0]


@pytest.mark.parametrize(("dtype", "value"), [(torch.uint8, 200), (torch.int16, -9), (torch.float32, -2.5)])
def test_each_dtype_is_widened_and_narrowed(dtype, value):
    narrow, wide = torch.zeros(1, dtype=dtype), torch.zeros(1, dtype=torch.float64)
    Kernel(copy)(narrow, torch.tensor([value], dtype=torch.float64))
    Kernel(copy)(wide, narrow)
    assert wide.item() == value


@device
def scaled(factor, value, *, plus=0):
    return factor * value + plus


def applying(function):
    def apply(item, out):
        out[0] = function(out[0])

    return Kernel(apply)


def adding(amount):
    return applying(functools.partial(scaled, 1, plus=amount))


def test_kernels_that_differ_only_in_what_they_capture_have_builds_of_their_own():
    kernels = adding(1), adding(2), applying(functools.partial(scaled, 3)), applying(abs), applying(bool)
    for kernel, expected in zip(kernels, (-4, -3, -15, 5, 1)):
        kernel(out := torch.tensor([-5]))
        assert out.item() == expected


def sometimes_set(item, out):
    for k in range(out[0]):
        last = k
    out[0] = last


def comprehension(item, out):
    out[0] = [k for k in range(3) if k]


def plain_call(item, out):
    out[0] = adding(1)


@pytest.mark.parametrize(
    ("function", "message", "line"),
    [
        (sometimes_set, "last is not set", 3),
        (comprehension, "this expression", 1),
        (plain_call, "@device", 1),
    ],
)
def test_what_cannot_be_translated_is_refused_with_its_line(function, message, line):
    with pytest.raises(TypeError, match=message) as refused:
        Kernel(function)(torch.tensor([0]))
    assert refused.value.__notes__[0].endswith(f"{__file__}:{function.__code__.co_firstlineno + line}")


def test_a_file_that_has_changed_since_its_import_is_not_compiled(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GPUTOK_CACHE", str(tmp_path))
    (tmp_path / "edited.py").write_text("def one(item, out):\n    out[0] = 1\n")
    function = importlib.import_module("edited").one
    (tmp_path / "edited.py").write_text("def one(item, out):\n    out[0] = 2\n")
    with pytest.raises(DeviceError, match="has changed"):
        Kernel(function)(torch.tensor([0]))
