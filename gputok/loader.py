"""Packs a stream of documents into training batches, in the background."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from gputok.batch import Batch
from gputok.collate.extras import labels_of
from gputok.errors import GputokError, InvalidTypeError, InvalidValueError, UnsupportedError, check_count
from gputok.runtime.background import ahead
from gputok.tokenizer import Tokenizer

STATE_VERSION = 1
_GROUP_CHARS, _GROUP_TEXTS = 1 << 20, 1 << 14  # The most that is tokenized at once.


class _Place(NamedTuple):
    """A point in the stream: so many tokens after the start of a document."""

    documents: int = 0
    source: Any = None  # The source's own state at that document, if it has one.
    first: str | None = None  # The stream's first document, if `source` is from just after it.
    tokens: int = 0


class _Group(NamedTuple):
    """Batches that were made together: each tensor is [batches, batch_size, seq_len]."""

    tensors: dict[str, torch.Tensor]
    places: list[_Place]  # After each batch.
    ready: Any  # A CUDA event, or None.


class PackedLoader:
    """Yields `[batch_size, seq_len]` batches of `input_ids`, `labels` and `position_ids`.

    Documents follow each other, each ended by eos, and run on from row to row. Positions restart at
    each document and each row, and there the label is -100. Every rank must be given the same
    `texts`: each tokenizes them all and keeps its share, so that all stop on the same step without
    communicating. A last partial step is dropped. Other keywords are `encode_batch`'s.
    """

    def __init__(
        self,
        texts: Iterable[str],
        tok: Tokenizer,
        batch_size: int,
        seq_len: int,
        rank: int = 0,
        world_size: int = 1,
        **options: Any,
    ) -> None:
        is_table = isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1  # It would give column names.
        is_iterable = isinstance(texts, Iterable) or hasattr(texts, "__getitem__")
        if isinstance(texts, str | bytes) or is_table or not is_iterable:
            raise InvalidTypeError(f"texts must be an iterable of strings, not {type(texts).__name__}.")
        if not isinstance(tok, Tokenizer):
            raise InvalidTypeError(f"tok must be a gputok.Tokenizer, not {type(tok).__name__}.")
        self._shape = tuple(
            check_count(name, value, least=1)
            for name, value in (("world_size", world_size), ("batch_size", batch_size), ("seq_len", seq_len))
        )
        if check_count("rank", rank) >= world_size:
            raise InvalidValueError(f"rank={rank} must be less than world_size={world_size}.")
        self._texts, self._tok, self._rank = texts, tok, rank
        self._options = {"dropout": 0.0, **options, "add_eos": True}
        if self._options["dropout"]:
            raise InvalidValueError("With dropout, ranks would disagree and a run could not be resumed.")
        self._identity = {
            "tokenizer": tok.fingerprint,
            "empty document": tok.encode("", **self._options),
            "options": {name: repr(value) for name, value in options.items()},
            **dict(zip(("world_size", "batch_size", "seq_len"), self._shape)),
        }
        self._batches, self._place, self._resuming = 0, _Place(), False

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was yielded. It is the same on every rank."""
        state = {
            "version": STATE_VERSION,
            **self._identity,
            "batches": self._batches,
            **self._place._asdict(),
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on from there. Later ones start again from the beginning."""
        if not isinstance(state, dict) or not {"version", "batches", *_Place._fields} <= state.keys():
            raise InvalidValueError("This is not the state of a PackedLoader.")
        if state["version"] > STATE_VERSION:
            raise UnsupportedError(f"This state has format {state['version']}, from a newer gputok. Upgrade.")
        for name, value in self._identity.items():
            if state.get(name) != value:
                raise InvalidValueError(
                    f"The state was saved with another {name}: {state.get(name)!r}, not {value!r}."
                )
        self._place = _Place(*(copy.deepcopy(state[name]) for name in _Place._fields))
        self._batches, self._resuming = state["batches"], True

    def __iter__(self) -> Iterator[Batch]:
        if not self._resuming:
            self._batches, self._place = 0, _Place()
        self._resuming = False
        return self._yield_batches(self._place)

    def _yield_batches(self, start: _Place) -> Iterator[Batch]:
        with contextlib.closing(ahead(self._groups(start), self._tok.device)) as groups:
            for tensors, places, ready in groups:
                if ready:
                    stream = torch.cuda.current_stream(self._tok.device)
                    stream.wait_event(ready)
                    for tensor in tensors.values():
                        tensor.record_stream(stream)
                for place, *parts in zip(places, *tensors.values()):
                    self._batches, self._place = self._batches + 1, place
                    yield Batch(zip(tensors, parts))

    def _documents(self, start: _Place) -> Iterator[tuple[_Place, list[str]]]:
        """Groups of documents, each with the place at which it begins."""
        source: Any = self._texts
        has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        if restores := has_state and start.source is not None:
            source.load_state_dict(copy.deepcopy(start.source))
        texts: Iterator[str] = islice(source, 0 if restores else start.documents, None)
        place = start._replace(tokens=0)
        if has_state and not restores:  # Until it yields, its state may be the last epoch's end.
            if not (drawn := list(islice(texts, 1))):
                return
            place = place._replace(source=copy.deepcopy(source.state_dict()), first=drawn[0])
            texts = chain(drawn, texts)
        elif restores and start.first is not None:
            texts = chain([start.first], texts)
        while True:
            group: list[str] = []
            size = 0
            for text in islice(texts, _GROUP_TEXTS):
                if not isinstance(text, str):
                    raise InvalidTypeError(
                        f"Document {place.documents + len(group)} is {type(text).__name__}, not str."
                    )
                group.append(text)
                size += len(text)
                if size >= _GROUP_CHARS:
                    break
            if not group:
                return
            yield place, group
            place = _Place(
                place.documents + len(group), copy.deepcopy(source.state_dict()) if has_state else None
            )

    def _groups(self, start: _Place) -> Iterator[_Group]:
        device, (world_size, batch_size, seq_len) = self._tok.device, self._shape
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        step, skip = world_size * batch_size * seq_len, start.tokens
        spare: list[tuple[torch.Tensor, torch.Tensor]] = []
        for place, texts in self._documents(start):
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                ids, opens = self._encode(texts, place.documents)
                spare.append((ids[skip:], opens[skip:]))
                total, skip = sum(len(part) for part, _ in spare), max(skip - len(ids), 0)
                used = total - total % step
                if not used:
                    continue
                places = [
                    place._replace(tokens=len(ids) - total + end) for end in range(step, used + 1, step)
                ]
                ids, opens = (torch.cat(parts) for parts in zip(*spare))
                spare = [(ids[used:], opens[used:])]
                ids, opens = (t[:used].view(-1, *self._shape)[:, self._rank] for t in (ids, opens))
                columns = torch.arange(seq_len, device=device)
                positions = columns - (columns * opens).cummax(-1).values
                tensors = {
                    "input_ids": ids,
                    "labels": labels_of(ids, positions > 0),
                    "position_ids": positions.to(ids.dtype),
                }
                group = _Group(tensors, places, stream.record_event() if stream else None)
            yield group

    def _encode(self, texts: list[str], first: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids, and whether each is the first of its document."""
        try:
            rows = self._tok.encode_batch(texts, **self._options)
        except GputokError as error:
            raise type(error)(f"Counting rows from document {first}: {error}") from None
        return rows.ids, torch.zeros_like(rows.ids, dtype=torch.bool).index_fill_(0, rows.offsets[:-1], True)
