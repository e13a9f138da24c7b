"""Encodes for a spec with `row_cuts`: the kernels see each part of a long row as a row of its own."""

import copy
from typing import Any

import numpy as np
import torch

from gputok.backends.interface import Backend
from gputok.backends.request import NO_LIMIT, OFFSETS, WORD_IDS, Request, Tokens
from gputok.collate.encoder import Encoder
from gputok.errors import renumbering
from gputok.inputs import containers
from gputok.inputs.row_cuts import cut
from gputok.inputs.text import Text
from gputok.spec import RowCuts


class CuttingEncoder(Encoder):
    prepares_on_host = True

    def __init__(self, inner: Encoder, cuts: RowCuts) -> None:
        super().__init__(inner.backend, inner.device)
        self._inner, self._cuts = inner, cuts

    def tokens_of(self, backend: Backend, texts: Any, request: Request) -> Tokens:
        if not isinstance(texts, Text) and not containers.is_arrow(texts):
            texts = containers.as_list(texts)
            if not any(isinstance(text, str) and len(text) > self._cuts.longest_run for text in texts):
                return self._inner.tokens_of(backend, texts, request)
        if not isinstance(texts, Text):
            texts = Text.from_strings(texts, errors="replace" if request.replace_errors else "strict")
        parts, rows, chars_before = self._parts(texts)
        if len(parts) == len(texts):
            return self._inner.tokens_of(backend, texts, request)
        with renumbering(lambda part: int(rows[part])):
            tokens = self._inner.tokens_of(backend, parts, request._replace(limit=NO_LIMIT))
        return _joined(tokens, rows, chars_before)

    def _parts(self, text: Text) -> tuple[Text, np.ndarray, np.ndarray]:
        """The same bytes as more rows. For each, its original row, and the characters before it there."""
        offsets = np.asarray(containers.checked_offsets(text.data, text.offsets))
        added = []  # Each cut's place among the bytes, its row, and its place among that row's characters.
        for row in np.flatnonzero(np.diff(offsets) > self._cuts.longest_run).tolist():
            at, chars = int(offsets[row]), 0
            string = str(text.data[at : offsets[row + 1]].cpu().numpy().data, "utf-8", "surrogateescape")
            for part in cut(string, self._cuts)[:-1]:
                at, chars = at + len(part.encode(errors="surrogateescape")), chars + len(part)
                added.append((at, row, chars))
        places, rows, counts = np.array(added, np.int64).reshape(-1, 3).T
        parts = copy.copy(text)  # It keeps whatever else the text says of its bytes.
        Text.__init__(
            parts, text.data, torch.from_numpy(np.insert(offsets, rows + 1, places)).to(text.device)
        )
        whole = np.arange(len(text))
        return parts, np.insert(whole, rows + 1, rows), np.insert(np.zeros_like(whole), rows + 1, counts)


def _joined(parts: Tokens, rows: np.ndarray, chars_before: np.ndarray) -> Tokens:
    """The parts' tokens lie end to end. A row's characters and words are counted on from part to part."""
    edges = [0, *parts.ends[: parts.rows].tolist()]
    offsets, words = parts.columns.get(OFFSETS), parts.columns.get(WORD_IDS)
    for part in np.flatnonzero(chars_before).tolist():
        start, end = edges[part : part + 2]
        if offsets is not None:
            offsets[start:end] += int(chars_before[part])
        if words is not None and start > edges[rows.searchsorted(rows[part])]:
            words[start:end] += words[start - 1] + 1
    bounds = torch.from_numpy(np.array(edges)[rows.searchsorted(np.arange(rows[-1] + 2))]).to(
        parts.ids.device
    )
    return Tokens(parts.ids, bounds[:-1], bounds[1:], len(bounds) - 1, None, parts.columns)
