"""Replaces parts of a source's pipeline, for `Tokenizer.with_pipeline`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gputok.errors import InvalidTypeError, UnsupportedError
from gputok.formats.checks import naming
from gputok.formats.editing import edit_json, without_class
from gputok.formats.hf_writing import set_part
from gputok.formats.sentencepiece_model import parse_proto
from gputok.formats.source import Source

# The base class in tokenizers of each part.
_CLASSES = {
    "normalizer": "Normalizer",
    "pre_tokenizer": "PreTokenizer",
    "post_processor": "PostProcessor",
    "decoder": "Decoder",
}


def with_parts(source: Source, given: Mapping[str, Any]) -> Source:
    """Each part is a dict, an object of tokenizers or None. A normaliser may also be a function."""
    if "normalizer" in given:
        function = given["normalizer"] if callable(given["normalizer"]) else None
        if isinstance(function, type):
            raise InvalidTypeError(f"normalizer is the class {function.__name__}. Pass an instance of it.")
        source = replace(source, normalizer_function=function)
        given = {**given, "normalizer": None} if function else given
    parts = {name: _as_json(name, part) for name, part in given.items()}
    source = without_class(source)

    def set_parts(root: dict[str, Any]) -> None:
        for name, part in parts.items():
            with naming(f"the new {name}"):
                set_part(root, name, part)

    if source.kind == "tokenizers":
        return edit_json(source, set_parts)
    if source.kind == "sentencepiece":
        if parts.pop("pre_tokenizer", None):
            raise UnsupportedError("A SentencePiece model has no pre-tokenizer: it reads each text whole.")
        source = _without_charsmap(source) if "normalizer" in parts else source
    if "post_processor" in parts:
        source = replace(source, before=(), after=())
    set_parts(kept := dict(source.parts))
    return replace(source, parts=kept)


def _as_json(name: str, part: Any) -> dict[str, Any] | None:
    """A copy, so that later changes to the caller's object have no effect."""
    if part is None:
        return None
    if isinstance(part, Mapping):
        try:
            return dict(json.loads(json.dumps(dict(part))))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidTypeError(f"{name} must hold JSON values only: {error}.") from None
    if not any(
        base.__name__ == _CLASSES[name] and base.__module__.startswith("tokenizers")
        for base in type(part).__mro__
    ):
        function = ", a function" * (name == "normalizer")
        raise InvalidTypeError(
            f"{name} must be a dict as in tokenizer.json, a {_CLASSES[name]} of tokenizers{function} "
            f"or None, not {type(part).__name__}."
        )
    try:
        return dict(json.loads(part.__getstate__()))
    except Exception as error:  # tokenizers raises nothing more specific.
        raise UnsupportedError(
            f"This {name} is written in Python. Only a normaliser can be, as a plain function."
        ) from error


def _without_charsmap(source: Source) -> Source:
    with naming(source.name):
        proto = parse_proto(source.data)
    proto.normalizer_spec.name, proto.normalizer_spec.precompiled_charsmap = "identity", b""
    return replace(source, data=proto.SerializeToString())
