"""Specs from other libraries' objects. They are only read, never asked to encode."""

import os
import re
from collections.abc import Mapping
from typing import Any

from gputok.errors import InvalidTypeError, InvalidValueError, NotFoundError, UnsupportedError
from gputok.formats.checks import check_ids, check_texts, read_file
from gputok.formats.hf_json import without_padding_and_truncation
from gputok.formats.settings import Loaded, Settings, settings_from
from gputok.formats.source import read
from gputok.formats.tiktoken_ranks import write_ranks
from gputok.spec import Source


def from_sentencepiece(model: object) -> Loaded:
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
    source = Source(
        "sentencepiece", serialize() or b"", "The SentencePiece model", before=before, after=after
    )
    return Loaded(read(source))


def from_tiktoken(encoding: Any, pattern: str | None, special_tokens: Mapping[str, int] | None) -> Loaded:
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
    check_texts(special_tokens := dict(special_tokens or {}))
    check_ids(special_tokens.values())
    return Loaded(read(Source("tiktoken", data, name, pattern=pattern, special_tokens=special_tokens)))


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


def from_transformers(tokenizer: Any) -> Loaded:
    name, backend = type(tokenizer).__name__, getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        if type(backend).__module__.partition(".")[0] == "tokenizers":
            raise UnsupportedError(
                f"This {name} cannot be written out. Pass the Tokenizer that it came from."
            )
        if hasattr(tokenizer, "get_vocab"):
            raise UnsupportedError(f"{name} is not backed by tokenizers: its rules are Python code.")
        raise InvalidTypeError(f"Expected a transformers or tokenizers tokenizer, not {name}.")
    try:
        data = backend.to_str().encode()
    except Exception as error:  # tokenizers raises nothing more specific.
        raise UnsupportedError(f"{name} has a component written in Python: {error}") from error
    if backend.truncation or backend.padding:  # transformers leaves its last call's there.
        data = without_padding_and_truncation(data)
    config, spec = config_from(tokenizer), read(Source("tokenizers", data, name, exact_floats=True))
    if backend is not tokenizer:
        return Loaded(spec, settings_from(config), {})
    splits = getattr(backend, "encode_special_tokens", None)
    return Loaded(spec, settings_from(config | {"split_special_tokens": splits}))


def config_from(tokenizer: Any) -> dict[str, Any]:
    config = {key: getattr(tokenizer, key, None) for key in (*Settings._fields, "model_input_names")}
    return getattr(tokenizer, "special_tokens_map", {}) | config
