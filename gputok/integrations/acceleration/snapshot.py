"""Notices that a backend has changed, without serialising its model.

tokenizers reports no edits, and a reference to a component that was taken at any time can edit it
in place. So every accelerated call reads the backend's state again and compares it. That costs
little, whatever the size of the vocabulary. Only added tokens are slow to read, so where there are
many they are read once, and then again after each method that can change them.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import GetSetDescriptorType
from typing import Any

import tokenizers

from gputok.integrations.acceleration.report import Declined
from gputok.integrations.private_names import model_address

_COMPONENTS = "normalizer", "pre_tokenizer", "post_processor", "decoder"
_SAMPLED_TOKENS = 64
MANY_ADDED_TOKENS = 512  # Each takes a microsecond to read and compare, and Gemma 3 has over 6,000.
_ADDING_METHODS = "add_tokens", "add_special_tokens", "train", "train_from_iterator", "__setstate__"
_REMEMBERED = "gputok_added_tokens"  # An attribute of the backend, which is neither copied nor saved.


@dataclass(frozen=True)
class Snapshot:
    """What decides a backend's results, other than the padding and truncation that each call sets."""

    components: dict[str, bytes | None]  # Each as JSON.
    model_address: int
    model_settings: dict[str, Any]
    # Training is the one edit of a vocabulary in place. It shows in the size or in these tokens.
    vocab_size: int
    vocab_sample: list[str | None]
    added_tokens: dict[int, tokenizers.AddedToken]
    # The text that each normalised added token matches. The backend works it out when the token is
    # added or the normaliser is assigned, but not when the normaliser is edited in place.
    normalized_tokens: dict[int, str | None]
    # Keeps the model alive, so that no other can take its address.
    model: tokenizers.models.Model = field(compare=False)


def take_snapshot(backend: tokenizers.Tokenizer) -> Snapshot:
    if type(backend) is not tokenizers.Tokenizer:
        raise Declined(f"its backend is a {type(backend).__name__}, not a tokenizers.Tokenizer")
    model, (added, normalized) = backend.model, _added_tokens(backend)
    size = backend.get_vocab_size(with_added_tokens=False)
    components = {name: _state_of(backend, name) for name in _COMPONENTS}
    return Snapshot(
        components=components,
        model_address=model_address(model),
        model_settings=_settings_of(model),
        vocab_size=size,
        vocab_sample=list(map(model.id_to_token, range(size - 1, -1, -(size // _SAMPLED_TOKENS + 1)))),
        added_tokens=added,
        normalized_tokens={
            index: backend.id_to_token(index) for index in normalized if components["normalizer"]
        },
        model=model,
    )


def _added_tokens(backend: tokenizers.Tokenizer) -> tuple[dict[int, tokenizers.AddedToken], list[int]]:
    """All of them by id, and the ids of those that are normalised."""
    next_id, found = vars(backend).get(_REMEMBERED, (0, None))
    if found and backend.id_to_token(next_id) is None:  # Or one came through a method that was bound earlier.
        return found
    added = backend.get_added_tokens_decoder()
    found = added, [index for index, token in added.items() if token.normalized]
    if len(added) >= MANY_ADDED_TOKENS:
        _watch_adding_methods()
        vars(backend)[_REMEMBERED] = (
            max(backend.get_vocab_size(with_added_tokens=False), max(added) + 1),
            found,
        )
    return found


@functools.cache
def _watch_adding_methods() -> None:
    """From now on they make their backend forget its remembered tokens, and otherwise do as before."""

    def forgetting(method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def call_and_forget(
            backend: tokenizers.Tokenizer, /, *arguments: object, **keywords: object
        ) -> object:
            try:
                return method(backend, *arguments, **keywords)
            finally:
                vars(backend).pop(_REMEMBERED, None)

        return call_and_forget

    for name in _ADDING_METHODS:
        setattr(tokenizers.Tokenizer, name, forgetting(getattr(tokenizers.Tokenizer, name)))


def _state_of(backend: tokenizers.Tokenizer, name: str) -> bytes | None:
    component = getattr(backend, name)
    try:
        return None if component is None else component.__getstate__()
    except Exception as error:  # tokenizers raises nothing more specific.
        raise Declined(f"its {name} is written in Python") from error


def _settings_of(model: tokenizers.models.Model) -> dict[str, Any]:
    """A model's assignable attributes, such as `dropout` and `unk_token`."""
    members = vars(type(model)).items()
    return {
        name: getattr(model, name) for name, member in members if isinstance(member, GetSetDescriptorType)
    }


def check_plain_tokens(backend: tokenizers.Tokenizer, snapshot: Snapshot, splits: bool) -> None:
    """A special token that is added again as a plain one is listed as plain, but stays special.

    That matters to `skip_special_tokens`, and to `split_special_tokens` (`splits`). Only decoding
    shows it, and only if the token decodes as it is written.
    """
    plain = {index: token.content for index, token in snapshot.added_tokens.items() if not token.special}
    if backend.decode(list(plain), True) != backend.decode(list(plain), False):
        raise Declined("a special token was added again as a plain one")
    if splits and list(map(backend.id_to_token, plain)) != list(plain.values()):
        raise Declined("split_special_tokens is on, and the normalizer changes an added token")
