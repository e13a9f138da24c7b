"""Sources from other libraries' objects. They are only read, never asked to encode."""

import os
import re
from collections.abc import Mapping
from typing import Any

from gputok.errors import InvalidTypeError, InvalidValueError, NotFoundError, UnsupportedError
from gputok.formats.checks import read_file
from gputok.formats.editing import without_lengths
from gputok.formats.settings import Settings, settings_from
from gputok.formats.source import Source
from gputok.formats.tiktoken_ranks import write_ranks


def from_sentencepiece(model: Any) -> Source:
    serialize = getattr(model, "serialized_model_proto", None) or getattr(model, "SerializeToString", None)
    if not serialize:
        raise InvalidTypeError(
            f"Expected a SentencePieceProcessor or a ModelProto, not {type(model).__name__}. "
            "For a path, use from_file."
        )
    before, after = (
        [getattr(model, f"{end}_id")()] if getattr(model, f"_add_{end}", False) else []
        for end in ("bos", "eos")
    )
    return Source("sentencepiece", serialize() or b"", "The SentencePiece model", before=before, after=after)


def from_tiktoken(encoding: Any, pattern: str | None, special_tokens: Mapping[str, int] | None) -> Source:
    if isinstance(encoding, str) and re.fullmatch(r"[\w-]+", encoding) and not os.path.isfile(encoding):
        encoding = _encoding_named(encoding)
    if hasattr(encoding, "_mergeable_ranks"):
        name, data = encoding.name, write_ranks(encoding._mergeable_ranks)
        pattern = encoding._pat_str if pattern is None else pattern
        special_tokens = encoding._special_tokens if special_tokens is None else special_tokens
    elif isinstance(encoding, str | os.PathLike):
        name, data = str(encoding), read_file(encoding)
    else:
        raise InvalidTypeError(
            f"Expected a tiktoken.Encoding, its name or a rank file's path, not {type(encoding).__name__}."
        )
    if not isinstance(pattern, str):
        raise InvalidValueError(f"{name}: a rank file does not hold its split pattern. Pass pattern=.")
    if not isinstance(special_tokens, Mapping | None):
        raise InvalidTypeError("special_tokens must map each token to its id.")
    return Source("tiktoken", data, name, pattern=pattern, special_tokens=dict(special_tokens or {}))


def _encoding_named(name: str) -> Any:
    try:
        import tiktoken
    except ImportError:
        raise NotFoundError(
            f"{name}: no such file. If it is an encoding's name, pip install tiktoken."
        ) from None
    if name not in (names := tiktoken.list_encoding_names()):
        raise NotFoundError(f"{name}: no such file or encoding. tiktoken has {', '.join(names)}.")
    try:
        return tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:  # A failed download, or one with the wrong hash.
        raise NotFoundError(
            f"tiktoken could not download {name}. Offline, set TIKTOKEN_CACHE_DIR or pass a rank file. "
            f"({type(error).__name__})"
        ) from error


def from_transformers(tokenizer: Any) -> tuple[Source, Settings]:
    name, backend = type(tokenizer).__name__, getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        if hasattr(tokenizer, "get_vocab"):
            raise UnsupportedError(f"{name} is not backed by tokenizers: its rules are Python code.")
        raise InvalidTypeError(f"Expected a transformers or tokenizers tokenizer, not {name}.")
    try:
        data = backend.to_str().encode()
    except Exception as error:  # tokenizers raises nothing more specific.
        raise UnsupportedError(f"{name} has a component written in Python: {error}") from error
    config, source = config_from(tokenizer), Source("tokenizers", data, name, exact_floats=True)
    if backend.truncation or backend.padding:  # transformers leaves its last call's there.
        source = without_lengths(source)
    if backend is tokenizer:
        config["split_special_tokens"] = getattr(backend, "encode_special_tokens", None)
    return source, settings_from(config)


def config_from(tokenizer: Any) -> dict[str, Any]:
    config = {key: getattr(tokenizer, key, None) for key in (*Settings._fields, "model_input_names")}
    return getattr(tokenizer, "special_tokens_map", {}) | config
