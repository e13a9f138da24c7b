"""Windows from a stream of strings, which are tokenized as they come."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok.collate.options import EncodingOptions
from gputok.corpus.special_tokens import check_few_spell_special_tokens
from gputok.errors import InvalidTypeError, InvalidValueError, renumbering
from gputok.inputs.batching import batched
from gputok.loader.window import COLUMNS, IDS, LENGTH, State, Window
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

    def __init__(self, texts: Any, tok: Tokenizer, options: EncodingOptions, least_tokens: int) -> None:
        is_table = isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1  # It would give column names.
        is_iterable = isinstance(texts, Iterable) or hasattr(texts, "__getitem__")
        if isinstance(texts, str | bytes) or is_table or not is_iterable:
            raise InvalidTypeError(
                f"texts must be an iterable of strings, or a CorpusDataset, not {type(texts).__name__}."
            )
        self._texts, self._tok = texts, tok
        options = options.copy()
        self._chosen_split = options.pop("split_special_tokens", None)
        self._splits = self._chosen_split is None or bool(self._chosen_split)
        self._is_split_settled = self._chosen_split is not None
        self._options: EncodingOptions = {"dropout": 0.0, **options, "add_eos": True, "dtype": torch.int32}
        if self._options["dropout"] or self._options.get("alpha") is not None:
            raise InvalidValueError("With dropout or alpha, ranks would disagree and a run could not resume.")
        self._most_chars = max(_WINDOW_CHARS, least_tokens * _CHARS_PER_TOKEN)
        self._most_texts = max(_WINDOW_TEXTS, least_tokens // 8)
        self.first_key = _Key()._asdict()
        self._identity = {
            "corpus": None,
            "empty document": tok.encode("", **self._options),
            "options": {name: repr(value) for name, value in options.items()},
        }

    @property
    def identity(self) -> State:
        return self._identity | {"split_special_tokens": self._splits}

    def resume(self, state: State) -> None:
        if self._chosen_split is None and isinstance(splits := state.get("split_special_tokens"), bool):
            self._splits, self._is_split_settled = splits, True

    def windows(self, epoch: int, key: State) -> Iterator[Window]:
        options: EncodingOptions = {**self._options, "split_special_tokens": self._splits}
        for start, texts in self._groups(_Key(**key)):
            if not start.documents:
                _check_are_not_paths(texts)
                if not self._is_split_settled:
                    check_few_spell_special_tokens(self._tok, texts)
            with renumbering(start.documents):
                rows = self._tok.encode_batch(texts, **options)
            rows = rows.to("cpu")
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
        # `batched` counts one more for each text, which the format's limit does not.
        strings = _checked_strings(texts, key.documents)
        for group in batched(strings, self._most_chars, lambda text: len(text) - 1, self._most_texts):
            yield key, group
            key = _Key(key.documents + len(group), copy.deepcopy(source.state_dict()) if has_state else None)


def _checked_strings(texts: Iterator[object], first: int) -> Iterator[str]:
    for row, text in enumerate(texts, first):
        if not isinstance(text, str):
            raise InvalidTypeError(f"Document {{row}} is {type(text).__name__}, not str.", row=row)
        yield text


def _check_are_not_paths(texts: list[str]) -> None:
    if all(text.strip("./") and os.path.exists(text) for text in texts):
        raise InvalidValueError(
            f"The texts are names of files or folders, such as {texts[0]!r}. Pass their contents; or make "
            "shards of them with `gputok corpus`, and pass the shards' folder or a list of such folders."
        )
