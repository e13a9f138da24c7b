"""The gputok tokenizer that gives the ids of a backend, as that backend was at one moment."""

import copy
import functools
import hashlib
import json
import os
import threading
import weakref

import tokenizers

from gputok.errors import FormatError, UnsupportedError
from gputok.integrations.acceleration.report import Declined
from gputok.integrations.acceleration.snapshot import Snapshot
from gputok.integrations.calls import TokenizerCall
from gputok.integrations.encodings import EncodingSource
from gputok.tokenizer import Device, Tokenizer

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

    def __init__(
        self, backend: tokenizers.Tokenizer, snapshot: Snapshot, serialized: bytes, device: Device
    ) -> None:
        try:
            self.tok = Tokenizer.from_transformers(backend, device)
        except (UnsupportedError, FormatError) as error:
            raise Declined(f"its pipeline cannot be reproduced: {error}") from error
        if self.tok.get_vocab() != backend.get_vocab():
            raise Declined("its vocabulary does not survive being saved")
        original = _FrozenBackend(serialized, isinstance(snapshot.model, tokenizers.models.Unigram))
        self.source = EncodingSource(self.tok, copy.deepcopy(backend.post_processor), original.encode)
        self._added_texts = {index: self.tok.id_to_token(index) for index in snapshot.added_tokens}
        self.may_reject_text = _lacks_unknown_token(snapshot.model, serialized)

    def decodes_like(self, backend: tokenizers.Tokenizer) -> bool:
        """A normalised token that is added again as one that is not goes on decoding as it did."""
        return list(map(backend.id_to_token, self._added_texts)) == list(self._added_texts.values())


class _FrozenBackend:
    """A private copy of a backend, which may have changed since. It is made on first use."""

    def __init__(self, serialized: bytes, is_unigram: bool) -> None:
        self._serialized, self._is_unigram = serialized, is_unigram

    def encode(self, call: TokenizerCall, sample: int) -> tokenizers.Encoding:
        """One text of a call, or one pair, without padding."""
        (texts, pairs, _), options = call.rows, call.options
        with _lock:
            self._backend.encode_special_tokens = bool(options.split_special_tokens)
            self._backend.no_truncation()
            if call.truncating:
                self._backend.enable_truncation(**call.truncating._asdict())
            pair = pairs[sample] if pairs else None
            return self._backend.encode(
                texts[sample], pair, options.is_split_into_words, options.add_special_tokens
            )

    @functools.cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_buffer(self._serialized)
        if self._is_unigram:  # tokenizers can misread a score's last digit, which changes ties.
            model = json.loads(self._serialized)["model"]
            vocab = list(map(tuple, model["vocab"]))
            backend.model = tokenizers.models.Unigram(vocab, model["unk_id"], model["byte_fallback"])
        return backend


def mirror_of(backend: tokenizers.Tokenizer, snapshot: Snapshot, device: Device) -> Mirror:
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


def _without_lengths(backend: tokenizers.Tokenizer) -> bytes:
    """The backend's JSON without the truncation and padding that its last call left at the start."""
    try:
        text: str = backend.to_str()
    except Exception as error:  # tokenizers raises nothing more specific.
        raise Declined("a part of it is written in Python") from error
    return ("{" + text[text.index('"added_tokens":') :]).encode()


def _lacks_unknown_token(model: tokenizers.models.Model, serialized: bytes) -> bool:
    """Whether the model raises on text that it has no token for. BPE without one drops that text."""
    if isinstance(model, tokenizers.models.Unigram):
        return b'"type":"Unigram","unk_id":null' in serialized  # The model has no attribute for it.
    unknown = getattr(model, "unk_token", None)
    return unknown is not None and model.token_to_id(unknown) is None
