"""`PackedLoader`: its arguments, its state, and the thread that works ahead."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Unpack

import torch

from gputok.backends.devices import background_work
from gputok.batch import Batch
from gputok.collate.options import EncodingOptions
from gputok.corpus.special_tokens import splits_by_default
from gputok.errors import (
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
    check_choice,
    check_count,
)
from gputok.limits import MAX_PADDED_CELLS
from gputok.loader.batches import Batcher, BatchShape, Group, Place
from gputok.loader.best_fit import Packing, least_window_tokens, pack_whole
from gputok.loader.mixture import Corpora, Mixture, Weights, as_corpora
from gputok.loader.texts import TextStream
from gputok.loader.window import LENGTH, State, Window, WindowSource
from gputok.runtime.background import ahead
from gputok.tokenizer import Tokenizer

STATE_VERSION = 3
_COUNTS = "epoch", "batches", "tokens", "long documents"


class PackedLoader:
    """Yields `[batch_size, seq_len]` batches of `input_ids`, `labels` and `position_ids`.

    A batch also holds `use_cache=False`, so that `model(**batch)` keeps its documents apart.

    `texts` is an iterable of strings; or a corpus (a `CorpusDataset` or its folder), or a list of
    corpora to mix. `weights` are their shares of the tokens, and `seed` shuffles their documents,
    anew for each `set_epoch`. Other keywords are `encode_batch`'s.

    Documents run on from row to row. With `packing="whole"`, only one that is longer than a row is
    cut, and rows are padded. Positions restart at each document and each row, and there the label
    is -100. Every rank must be given the same `texts`, and all stop on the same step without
    communicating. A last partial step is dropped, or with `drop_last=False`, padded.
    """

    def __init__(
        self,
        texts: Iterable[str] | Corpora,
        tok: Tokenizer,
        batch_size: int,
        seq_len: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        seed: int | None = None,
        weights: Weights | None = None,
        packing: Packing = "split",
        drop_last: bool = True,
        **options: Unpack[EncodingOptions],
    ) -> None:
        if not isinstance(tok, Tokenizer):
            raise InvalidTypeError(f"tok must be a gputok.Tokenizer, not {type(tok).__name__}.")
        self._shape = shape = BatchShape(
            seq_len=check_count("seq_len", seq_len, least=1),
            batch_size=check_count("batch_size", batch_size, least=1),
            rank=check_count("rank", rank),
            world_size=check_count("world_size", world_size, least=1),
            pad_id=tok.pad_token_id,
        )
        if rank >= world_size:
            raise InvalidValueError(f"rank={rank} must be less than world_size={world_size}.")
        if shape.batch_size * shape.seq_len > MAX_PADDED_CELLS:
            raise InvalidValueError(
                f"A batch of {batch_size:,} by {seq_len:,} would have over {MAX_PADDED_CELLS:,} cells."
            )
        check_count("world_size * batch_size * seq_len", shape.step_tokens)
        self._dtype = options.get("dtype", torch.int64)
        check_choice("dtype", self._dtype, torch.int64, torch.int32)
        self._texts, self._tok, self._device = texts, tok, tok.device
        self._is_whole, self._drop_last = packing == "whole", drop_last
        self._source = _source(
            texts, tok, seed, weights, options, least_window_tokens(packing, shape.seq_len)
        )
        self._identity = {
            "tokenizer": tok.fingerprint,
            "packing": packing,
            "batch_size * world_size": shape.batch_size * shape.world_size,
            "seq_len": shape.seq_len,
        }
        self._epoch = self._iterations = 0
        self._steps_by_epoch: dict[int, int] = {}
        self._rewind()

    @property
    def epoch(self) -> int:
        """As `set_epoch` or `load_state_dict` left it."""
        return self._epoch

    @property
    def long_documents(self) -> int:
        """How many documents `packing="whole"` has had to cut so far in this epoch, on all the ranks."""
        return self._place.long_documents

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next iteration. A state that was just loaded stays, if of this epoch."""
        epoch = check_count("epoch", epoch)
        if hasattr(self._texts, "set_epoch"):
            self._texts.set_epoch(epoch)
        if epoch != self._epoch or not self._is_resuming:
            self._epoch = epoch
            self._rewind()

    def state_dict(self) -> State:
        """The place after the last batch that was yielded. It is the same on every rank."""
        key, *position = self._place
        counts = dict(zip(_COUNTS, (self._epoch, self._batches, *position)))
        identity = self._identity | self._source.identity
        return copy.deepcopy({"version": STATE_VERSION, **identity, **counts, **key})

    def load_state_dict(self, state: State) -> None:
        """Makes the next iteration go on from there. Later ones start again from the beginning."""
        state = _upgraded(state, self._tok)
        source = copy.copy(self._source)  # A state that is refused must change nothing.
        source.resume(state)
        for name, value in (self._identity | source.identity).items():
            if state.get(name) != value:
                raise InvalidValueError(
                    f"The state was saved with another {name}: {state.get(name)!r}, not {value!r}."
                )
        if not {*_COUNTS, *self._source.first_key} <= state.keys():
            raise InvalidValueError("This is not the whole state of a PackedLoader.")
        key = {
            name: copy.deepcopy(state[name]) if first is None else check_count(name, state[name])
            for name, first in self._source.first_key.items()
        }
        epoch, batches, *position = (check_count(name, state[name]) for name in _COUNTS)
        self._source = source
        if epoch != self._epoch:
            self.set_epoch(epoch)
        self._batches, self._place, self._is_resuming = batches, Place(key, *position), True

    def __len__(self) -> int:
        """The batches in this epoch. With weights or whole packing, it first plans all the windows."""
        if not isinstance(self._source, Mixture):
            raise InvalidTypeError("A loader of texts has no length, since they have not been tokenized yet.")
        if self._epoch not in self._steps_by_epoch:
            tokens, step = self._source.tokens, self._shape.step_tokens
            if tokens is None or self._is_whole:
                windows = self._windows(self._epoch, self._source.first_key)
                tokens = sum(int(window.spans[:, LENGTH].sum()) for window in windows)
            self._steps_by_epoch[self._epoch] = tokens // step if self._drop_last else -(-tokens // step)
        return self._steps_by_epoch[self._epoch]

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length.

    def __iter__(self) -> Iterator[Batch]:
        if not self._is_resuming:
            self._rewind()
        self._is_resuming, self._iterations = False, self._iterations + 1
        return self._yield_batches(self._groups(self._epoch, self._place))

    def _rewind(self) -> None:
        self._batches, self._place, self._is_resuming = 0, Place(self._source.first_key), False

    def _yield_batches(self, groups: Iterator[Group]) -> Iterator[Batch]:
        with contextlib.closing(ahead(groups, self._device)) as made:
            for tensors, places in made:
                if self._device.type == "cuda":  # Their memory belongs to the thread's own stream.
                    for tensor in tensors.values():
                        tensor.record_stream(torch.cuda.current_stream(self._device))
                for place, *parts in zip(places, *tensors.values()):
                    self._batches, self._place = self._batches + 1, place
                    yield Batch(zip(tensors, parts), use_cache=False)
        if not self._batches:
            raise InvalidValueError(f"Epoch {self._epoch} has no batch. {self._why_no_batch()}")

    def _why_no_batch(self) -> str:
        if isinstance(self._texts, Iterator) and self._iterations > 1:
            return "The texts are an iterator, which an earlier pass used up. Pass a list or a corpus."
        if not self._drop_last:
            return "There are no documents."
        return (
            f"The documents have fewer than the {self._shape.step_tokens:,} tokens of one step. Lower "
            "batch_size or seq_len, or pass drop_last=False."
        )

    def _groups(self, epoch: int, start: Place) -> Iterator[Group]:
        """One thread copies ids into batches, while another tokenizes or plans the next window."""
        batcher, planned = Batcher(self._shape, self._dtype, start), self._windows(epoch, start.key)
        with contextlib.closing(ahead(planned, self._device)) as windows, background_work(self._device):
            for tensors, places in batcher.groups(windows, self._drop_last):
                yield Group({name: tensor.to(self._device) for name, tensor in tensors.items()}, places)

    def _windows(self, epoch: int, key: State) -> Iterator[Window]:
        with background_work(self._device):
            for window in self._source.windows(epoch, key):
                yield pack_whole(window, self._shape.seq_len) if self._is_whole else window


def _source(
    texts: Iterable[str] | Corpora,
    tok: Tokenizer,
    seed: int | None,
    weights: Weights | None,
    options: EncodingOptions,
    least_tokens: int,
) -> WindowSource:
    if not (corpora := as_corpora(texts)):
        stream = TextStream(texts, tok, options, least_tokens)
        if seed is not None or weights is not None:
            raise InvalidValueError(
                "seed and weights need a CorpusDataset, since a stream of texts can only be read in order. "
                "Make one with `gputok corpus`, or shuffle the texts yourself."
            )
        return stream
    if unused := [name for name in options if name != "dtype"]:
        raise InvalidTypeError(f"A corpus is tokenized already, so {', '.join(unused)} cannot apply.")
    return Mixture(corpora, weights, tok, seed, least_tokens)


def _upgraded(state: State, tok: Tokenizer) -> State:
    """The state in today's format."""
    if not isinstance(state, dict) or not isinstance(state.get("version"), int):
        raise InvalidValueError("This is not the state of a PackedLoader.")
    if state["version"] > STATE_VERSION:
        raise UnsupportedError(f"This state has format {state['version']}, from a newer gputok. Upgrade.")
    if state["version"] == 1:
        rows = state.get("batch_size", 0) * state.get("world_size", 0)
        state = state | {"packing": "split", "batch_size * world_size": rows, "epoch": 0, "long documents": 0}
    if state["version"] < 3 and isinstance(state.get("options"), dict):  # It is of a stream of texts.
        options = dict(state["options"])
        spelt = options.pop("split_special_tokens", "None")
        splits = splits_by_default(tok) if spelt == "None" else spelt not in ("False", "0")
        state = state | {"options": options, "split_special_tokens": splits}
    return state
