"""Windows from the shards of one corpus, or of several mixed by weight.

An epoch draws a fixed number of documents from each corpus, and each window takes an equal part of
each corpus's draw. So window k is found by arithmetic, and every window has the same mix.
"""

import hashlib
import json
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gputok.corpus.dataset import CorpusDataset
from gputok.corpus.indexed import dtype_for
from gputok.errors import InvalidValueError
from gputok.loader.shuffle import ShuffledCorpus
from gputok.loader.window import Window
from gputok.tokenizer import Tokenizer

_WINDOW_DOCUMENTS = 1 << 13  # Loader states rely on it, so it belongs to the format.


class Mixture:
    """`least_tokens` is about how many a window should have, at the least."""

    def __init__(
        self,
        corpora: Sequence[CorpusDataset],
        weights: Iterable[float] | None,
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
        self._corpora, self._seed, self._id_bytes = corpora, seed, np.dtype(dtype_for(len(tok))).itemsize
        sizes = [(corpus.manifest["documents"], corpus.manifest["tokens"]) for corpus in corpora]
        self._draws = [documents for documents, _ in sizes] if weights is None else _draws(sizes, weights)
        tokens = sum(draw * t // d for draw, (d, t) in zip(self._draws, sizes) if draw)
        self.tokens = tokens if weights is None else None  # In an epoch, if that is known exactly.
        self._windows = -(-sum(self._draws) // _WINDOW_DOCUMENTS)
        if least_tokens:
            self._windows = min(self._windows, max(tokens // least_tokens, 1))
        self.first_key = {"window": 0}
        self.identity = {"corpus": list(map(_checksum, corpora)), "seed": seed, "mix of weights": self._draws}

    def windows(self, epoch: int, key: dict[str, Any]) -> Iterator[Window]:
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


def _draws(sizes: Sequence[tuple[int, int]], weights: Iterable[float]) -> list[int]:
    """How many documents give each corpus its share of tokens, in an epoch that has all of every one.

    Corpora of 100 and 30 tokens, at equal weights, each give 100: the second is read 3 1/3 times.
    """
    given = list(weights) if isinstance(weights, Iterable) else []
    are_valid = all(isinstance(w, numbers.Real) and math.isfinite(w) and float(w) >= 0 for w in given)
    if len(given) != len(sizes) or not are_valid or not any(given):
        raise InvalidValueError(
            f"weights must be {len(sizes)} numbers, one for each corpus, none negative and not all zero; "
            f"not {weights!r:.80}."
        )
    shares = [Fraction(str(float(weight))) for weight in given]  # So that 0.7 and 0.3 are 7 and 3.
    for number, (share, (_, tokens)) in enumerate(zip(shares, sizes)):
        if share and not tokens:
            raise InvalidValueError(f"Corpus {number} is empty, so its weight must be 0.")
    scale = max(tokens / share for share, (_, tokens) in zip(shares, sizes) if share)
    draws = [round(scale * share * d / tokens) if share else 0 for share, (d, tokens) in zip(shares, sizes)]
    if sum(draws) >= 1 << 62:
        raise InvalidValueError(f"These weights are too far apart for an epoch ever to end: {given}.")
    return draws


def _interleave(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Spreads each corpus evenly through the window: AAAA and BB give ABAABA."""
    if len(parts) == 1:
        return parts[0]
    places = np.concatenate([(np.arange(len(part)) + 0.5) / max(len(part), 1) for part in parts])
    return np.concatenate(parts)[np.argsort(places, kind="stable")]


def _checksum(corpus: CorpusDataset) -> str:
    """Of the shards' contents, so that the folder may move between runs."""
    files = [shard["files"] for shard in corpus.manifest["shards"]]
    return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:16]
