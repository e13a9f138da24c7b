"""The gputok tokenizer that gives the ids of a backend, as that backend was at one moment."""

import functools
import hashlib
import json
import os
import threading
import weakref
from typing import Any

import numpy as np
import tokenizers

from gputok.errors import FormatError, UnsupportedError
from gputok.integrations.acceleration.report import Declined
from gputok.integrations.acceleration.snapshot import Snapshot
from gputok.tokenizer import Tokenizer

# By content, so that deep copies and forked workers use the tables that exist already.
_mirrors: "weakref.WeakValueDictionary[tuple[bytes, str], Mirror]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _renew_lock() -> None:
    """Another thread may hold the lock at a fork, and that thread does not exist in the child."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Mirror:
    """It never changes, so threads and copies of a tokenizer share it."""

    def __init__(self, backend: Any, snapshot: Snapshot, serialized: bytes, device: Any) -> None:
        try:
            self.tok = Tokenizer.from_transformers(backend, device)
        except (UnsupportedError, FormatError) as error:
            raise Declined(f"its pipeline cannot be reproduced: {error}") from error
        if self.tok.get_vocab() != backend.get_vocab():
            raise Declined("its vocabulary does not survive being saved")
        self._serialized, self._is_unigram = serialized, isinstance(snapshot.model, tokenizers.models.Unigram)
        self._frozen_backend: Any = None
        self._added_texts = {index: self.tok.id_to_token(index) for index in snapshot.added_tokens}
        processor = json.loads(snapshot.components["post_processor"] or "{}")
        self.types_single_texts = _types_single_texts(processor)
        self.may_reject_text = _lacks_unknown_token(snapshot.model, serialized)

    @functools.cached_property
    def integers(self) -> np.ndarray:
        """Each id as a Python int. Lists that share these are quicker to make, and a fifth of the size."""
        return np.arange(len(self.tok)).astype(object)

    def decodes_like(self, backend: Any) -> bool:
        """A normalised token that is added again as one that is not goes on decoding as it did."""
        return list(map(backend.id_to_token, self._added_texts)) == list(self._added_texts.values())

    def encodings(self, inputs: list[Any], settings: dict[str, Any], add_special_tokens: bool) -> list[Any]:
        """Real `tokenizers.Encoding`s, from a private copy of the backend, which may have changed since."""
        with _lock:
            if self._frozen_backend is None:
                self._frozen_backend = self._copy_backend()
            backend = self._frozen_backend
            backend.encode_special_tokens = settings["encode_special_tokens"]
            backend.no_truncation()
            backend.no_padding()
            if settings["truncation"]:
                backend.enable_truncation(**settings["truncation"])
            if settings["padding"]:
                backend.enable_padding(**settings["padding"])
            return list(backend.encode_batch(inputs, add_special_tokens=add_special_tokens))

    def _copy_backend(self) -> Any:
        backend = tokenizers.Tokenizer.from_buffer(self._serialized)
        if self._is_unigram:  # tokenizers can misread a score's last digit, which changes ties.
            model = json.loads(self._serialized)["model"]
            vocab = list(map(tuple, model["vocab"]))
            backend.model = tokenizers.models.Unigram(vocab, model["unk_id"], model["byte_fallback"])
        return backend


def mirror_of(backend: Any, snapshot: Snapshot, device: Any) -> Mirror:
    """Raises `Declined` unless the backend behaves as its JSON says, and gputok can do the same."""
    if snapshot.model_settings.get("dropout") or snapshot.model_settings.get("alpha"):
        raise Declined("its model samples at random")
    for index, matched in snapshot.normalized_tokens.items():
        if matched != backend.normalizer.normalize_str(snapshot.added_tokens[index].content):
            raise Declined("its normalizer was edited in place after tokens were added")
    serialized = _without_lengths(backend)
    key = hashlib.sha256(serialized).digest(), str(device)
    with _lock:
        mirror = _mirrors.get(key) or _mirrors.setdefault(key, Mirror(backend, snapshot, serialized, device))
    if any(mirror.tok.token_to_id(token.content) != k for k, token in snapshot.added_tokens.items()):
        raise Declined("its added tokens' ids do not survive being saved")
    return mirror


def _without_lengths(backend: Any) -> bytes:
    """The backend's JSON without the truncation and padding that its last call left at the start."""
    try:
        text: str = backend.to_str()
    except Exception as error:  # tokenizers raises nothing more specific.
        raise Declined("a part of it is written in Python") from error
    return ("{" + text[text.index('"added_tokens":') :]).encode()


def _types_single_texts(processor: dict[str, Any]) -> bool:
    """Whether a text without a pair can get a token type other than 0, as XLNet's last token does."""
    types = (part["type_id"] for piece in processor.get("single", ()) for part in piece.values())
    return any(types) or any(map(_types_single_texts, processor.get("processors", ())))


def _lacks_unknown_token(model: Any, serialized: bytes) -> bool:
    """Whether the model raises on text that it has no token for. BPE without one drops that text."""
    if isinstance(model, tokenizers.models.Unigram):
        return b'"type":"Unigram","unk_id":null' in serialized  # The model has no attribute for it.
    return model.unk_token is not None and model.token_to_id(model.unk_token) is None
