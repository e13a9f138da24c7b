"""Windows from a stream of strings, which are tokenized as they come."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok.errors import GputokError, InvalidTypeError, InvalidValueError
from gputok.loader.window import COLUMNS, IDS, LENGTH, Window
from gputok.tokenizer import Tokenizer

# A window ends at either limit. States of whole packing rely on them, so they belong to the format.
_WINDOW_CHARS, _WINDOW_TEXTS = 1 << 20, 1 << 14
_CHARS_PER_TOKEN = 4


class _Key(NamedTuple):
    documents: int = 0  # How many come before the window.
    source: Any = None  # The stream's own state there, if it has one.
    first: str | None = None  # The stream's first document, if `source` is from just after it.


class TextStream:
    """`least_tokens` is about how many a window should have, at the least."""

    def __init__(self, texts: Any, tok: Tokenizer, options: dict[str, Any], least_tokens: int) -> None:
        is_table = isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1  # It would give column names.
        is_iterable = isinstance(texts, Iterable) or hasattr(texts, "__getitem__")
        if isinstance(texts, str | bytes) or is_table or not is_iterable:
            raise InvalidTypeError(
                f"texts must be an iterable of strings, or a CorpusDataset, not {type(texts).__name__}."
            )
        self._texts, self._tok = texts, tok
        self._options = {"dropout": 0.0, **options, "add_eos": True}
        if self._options["dropout"] or self._options.get("alpha") is not None:
            raise InvalidValueError("With dropout or alpha, ranks would disagree and a run could not resume.")
        self._most_chars = max(_WINDOW_CHARS, least_tokens * _CHARS_PER_TOKEN)
        self._most_texts = max(_WINDOW_TEXTS, least_tokens // 8)
        self.first_key = _Key()._asdict()
        self.identity = {
            "corpus": None,
            "empty document": tok.encode("", **self._options),
            "options": {name: repr(value) for name, value in options.items()},
        }

    def windows(self, epoch: int, key: dict[str, Any]) -> Iterator[Window]:
        for start, texts in self._groups(_Key(**key)):
            try:
                rows = self._tok.encode_batch(texts, **self._options | {"dtype": torch.int32}).to("cpu")
            except GputokError as error:
                raise type(error)(f"Counting rows from document {start.documents}: {error}") from None
            ids, offsets = rows.ids.contiguous(), rows.offsets.numpy().astype(np.int64)
            spans = np.zeros((len(texts), COLUMNS), np.int64)
            spans[:, IDS], spans[:, LENGTH] = ids.data_ptr() + ids.itemsize * offsets[:-1], np.diff(offsets)
            yield Window(start._asdict(), spans, ids.itemsize, ids)

    def _groups(self, start: _Key) -> Iterator[tuple[_Key, list[str]]]:
        """The texts of each window, with its key."""
        source = self._texts
        has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        if restores := has_state and start.source is not None:
            source.load_state_dict(copy.deepcopy(start.source))
        texts: Iterator[str] = islice(source, 0 if restores else start.documents, None)
        key = start
        if has_state and not restores:  # Until it yields, its state may be the last epoch's end.
            if not (drawn := list(islice(texts, 1))):
                return
            key = key._replace(source=copy.deepcopy(source.state_dict()), first=drawn[0])
            texts = chain(drawn, texts)
        elif restores and start.first is not None:
            texts = chain([start.first], texts)
        while group := self._draw(texts, key.documents):
            yield key, group
            key = _Key(key.documents + len(group), copy.deepcopy(source.state_dict()) if has_state else None)

    def _draw(self, texts: Iterator[str], documents_before: int) -> list[str]:
        group: list[str] = []
        size = 0
        for text in islice(texts, self._most_texts):
            if not isinstance(text, str):
                raise InvalidTypeError(
                    f"Document {documents_before + len(group)} is {type(text).__name__}, not str."
                )
            group.append(text)
            size += len(text)
            if size >= self._most_chars:
                break
        return group
