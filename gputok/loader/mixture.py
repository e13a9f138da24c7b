"""Windows from the shards of one corpus, or of several mixed by weight.

An epoch draws a fixed number of documents from each corpus, and each window takes an equal part of
each corpus's draw. So window k is found by arithmetic, and every window has the same mix.
"""

import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from gputok.corpus.dataset import CorpusDataset, checksum_of
from gputok.corpus.indexed import dtype_for
from gputok.corpus.manifest import MANIFEST
from gputok.errors import InvalidTypeError, InvalidValueError, check_whole
from gputok.formats.checks import StrPath
from gputok.loader.shuffle import ShuffledCorpus
from gputok.loader.window import State, Window
from gputok.tokenizer import Tokenizer

Corpora = CorpusDataset | StrPath | Sequence[CorpusDataset | StrPath]
# One for each corpus, in their order; or by each corpus's number.
Weights = Iterable[float] | Mapping[int, float] | torch.Tensor

_MOST_SEARCHED = 64  # Items of a list, for one that is a corpus and not a text.
_WINDOW_DOCUMENTS = 1 << 13  # Loader states rely on it, so it belongs to the format.


def as_corpora(given: object) -> list[CorpusDataset]:
    """The corpora that were given, with folders opened; or none, if `given` may be texts."""
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not any(map(_is_corpus, items[:_MOST_SEARCHED])):
        return []
    if not all(isinstance(item, CorpusDataset | str | os.PathLike) for item in items):
        raise InvalidTypeError(
            "To be mixed, each must be a CorpusDataset or its folder. Make one with `gputok corpus`."
        )
    return [item if isinstance(item, CorpusDataset) else CorpusDataset(item) for item in items]


def _is_corpus(item: object) -> bool:
    if isinstance(item, str):
        return bool(item) and os.path.isfile(os.path.join(item, MANIFEST))
    return isinstance(item, CorpusDataset | os.PathLike)


class Mixture:
    """`least_tokens` is about how many a window should have, at the least."""

    def __init__(
        self,
        corpora: Sequence[CorpusDataset],
        weights: Weights | None,
        tok: Tokenizer,
        seed: int | None,
        least_tokens: int,
    ) -> None:
        for number, corpus in enumerate(corpora):
            if corpus.manifest.get("tokenizer", {}).get("fingerprint") != tok.fingerprint:
                raise InvalidValueError(
                    f"{corpus!r} (corpus {number}) was made with another tokenizer. Pass that tokenizer, "
                    "or make the shards again with this one."
                )
        seed = None if seed is None else check_whole("seed", seed)
        self._corpora, self._seed, self._id_bytes = corpora, seed, np.dtype(dtype_for(len(tok))).itemsize
        sizes = [(corpus.manifest["documents"], corpus.manifest["tokens"]) for corpus in corpora]
        self._draws = [documents for documents, _ in sizes]
        if weights is not None:
            self._draws = _draws(sizes, _shares(weights, len(corpora)))
        tokens = sum(draw * t // d for draw, (d, t) in zip(self._draws, sizes) if draw)
        self.tokens = tokens if weights is None else None  # In an epoch, if that is known exactly.
        self._windows = -(-sum(self._draws) // _WINDOW_DOCUMENTS)
        if least_tokens:
            self._windows = min(self._windows, max(tokens // least_tokens, 1))
        self.first_key = {"window": 0}
        self.identity = {
            "corpus": list(map(checksum_of, corpora)),
            "seed": seed,
            "mix of weights": self._draws,
        }

    def resume(self, state: State) -> None:
        """A corpus has no setting to take from it."""

    def windows(self, epoch: int, key: State) -> Iterator[Window]:
        drawn = [
            (ShuffledCorpus(corpus, self._id_bytes, self._seed_for(epoch, number)), draw)
            for number, (corpus, draw) in enumerate(zip(self._corpora, self._draws))
            if draw
        ]
        for k in range(key["window"], self._windows):
            parts = [c.spans(draw * k // self._windows, draw * (k + 1) // self._windows) for c, draw in drawn]
            yield Window({"window": k}, _interleave(parts), self._id_bytes, drawn)

    def _seed_for(self, epoch: int, corpus: int) -> tuple[int, int, int] | None:
        return None if self._seed is None else (self._seed, epoch, corpus)


def _shares(weights: Weights, count: int) -> list[Fraction]:
    """Each weight as the decimal that it was written as, so that 0.7 and 0.3 are just like 7 and 3."""
    given: list[object] = []
    if isinstance(weights, Mapping):
        given = [weights[number] for number in range(count)] if set(weights) == set(range(count)) else []
    elif (
        isinstance(weights, Iterable)
        and not isinstance(weights, Set | bytes)
        and getattr(weights, "ndim", None) != 0
    ):
        given = list(weights)
    values = [_as_number(weight) for weight in given]
    if len(values) != count or not all(0 <= value < math.inf for value in values) or not any(values):
        raise InvalidValueError(
            f"weights must be {count} numbers, one for each corpus in order (or a dict with the keys 0 to "
            f"{count - 1}), none negative and not all zero; not {weights!r:.80}."
        )
    return [Fraction(str(value)) for value in values]


def _as_number(weight: object) -> float:
    """NaN for what is no number."""
    if isinstance(weight, torch.Tensor) and not weight.ndim:
        weight = np.float32(weight.item()) if weight.dtype == torch.float32 else weight.item()
        return float(str(weight)) if isinstance(weight, np.float32) else _as_number(weight)
    return float(weight) if isinstance(weight, numbers.Real) else math.nan


def _draws(sizes: Sequence[tuple[int, int]], shares: Sequence[Fraction]) -> list[int]:
    """How many documents give each corpus its share of tokens, in an epoch that has all of every one.

    Corpora of 100 and 30 tokens, at equal weights, each give 100: the second is read 3 1/3 times.
    """
    for number, (share, (_, tokens)) in enumerate(zip(shares, sizes)):
        if share and not tokens:
            raise InvalidValueError(f"Corpus {number} is empty, so its weight must be 0.")
    scale = max(tokens / share for share, (_, tokens) in zip(shares, sizes) if share)
    draws = [round(scale * share * d / tokens) if share else 0 for share, (d, tokens) in zip(shares, sizes)]
    if sum(draws) >= 1 << 62:
        raise InvalidValueError(
            f"These weights are too far apart for an epoch ever to end: {[*map(float, shares)]}."
        )
    return draws


def _interleave(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Spreads each corpus evenly through the window: AAAA and BB give ABAABA."""
    if len(parts) == 1:
        return parts[0]
    places = np.concatenate([(np.arange(len(part)) + 0.5) / max(len(part), 1) for part in parts])
    return np.concatenate(parts)[np.argsort(places, kind="stable")]
