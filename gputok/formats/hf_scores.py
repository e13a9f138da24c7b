"""Unigram's scores, as the reference reads them from a `tokenizer.json`."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

_MOST_DIGITS = 18  # So many always fit in an int64.
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MOST_DIGITS + 1)])


def reference_float(text: str) -> float:
    """A number as the reference parses it: its digits, divided by a power of ten.

    That is often one step from the nearest float, which is enough to change Unigram's ties.
    """
    number, _, written_exponent = text.lower().partition("e")
    whole, _, fraction = number.lstrip("-").partition(".")
    digits = (whole + fraction).lstrip("0") or "0"
    kept = digits[:20] if int(digits[:20]) < 1 << 64 else digits[:19]
    exponent = int(written_exponent or 0) - len(fraction) + len(digits) - len(kept)
    if abs(exponent) > 308:
        return float(text)
    scale = float(f"1e{abs(exponent)}")
    value = float(int(kept)) * scale if exponent >= 0 else float(int(kept)) / scale
    return -value if text.startswith("-") else value


def read_scores(written: Sequence[Any], exact: bool) -> np.ndarray:
    """Each score is a whole number, or the bytes of a JSON float. With `exact`, the nearest float is taken.

    Almost all are plain decimals, such as -3.25, for which this is `reference_float` in bulk.
    """
    if set(map(type, written)) != {bytes}:
        written = [score if isinstance(score, bytes) else b"%d.0" % _whole(score) for score in written]
    count, joined = len(written), b" ".join(written)
    if exact:
        return np.fromiter(map(float, written), np.float64, count)
    lengths = np.fromiter(map(len, written), np.int64, count)
    chars, starts = np.frombuffer(joined, np.uint8), (lengths + 1).cumsum() - lengths - 1
    is_negative = chars[starts] == ord("-")
    is_odd = lengths - 1 - is_negative > _MOST_DIGITS
    is_odd[starts.searchsorted(np.flatnonzero(chars | 0x20 == ord("e")), side="right") - 1] = True

    plain, odd = list(written), np.flatnonzero(is_odd).tolist()
    for index in odd:
        plain[index] = b"0.0"
    digits = np.fromstring(b" ".join(plain).translate(None, b".-"), np.int64, sep=" ")
    decimals = lengths - 1 - np.fromiter(map(bytes.find, plain, repeat(b".")), np.int64, count)
    scores = digits / _POWERS_OF_TEN[decimals * ~is_odd] * np.where(is_negative, -1, 1)
    scores[odd] = [reference_float(written[index].decode()) for index in odd]
    return scores


def _whole(score: Any) -> int:
    if not isinstance(score, int):
        raise TypeError(score)
    return score
