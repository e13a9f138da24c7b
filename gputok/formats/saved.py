"""What `save_pretrained` writes: transformers' layout, with our own record in the config."""

import contextlib
import json
from pathlib import Path
from typing import Any

from gputok.errors import FormatError, NotFoundError, StorageError, UnsupportedError
from gputok.files import atomic_writer
from gputok.formats.checks import field
from gputok.formats.classes import GENERIC
from gputok.formats.declared import DECODER
from gputok.formats.editing import token_entry
from gputok.formats.hub import Folder
from gputok.formats.settings import ROLES, Settings, config_of, settings_from
from gputok.formats.source import STORAGE_VERSION, Source
from gputok.spec import Spec

JSON, CONFIG, SPECIALS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
TEKKEN, FINDS_SPECIALS = "tekken.json", "finds_special_tokens"
_FILES = {
    "tokenizers": JSON,
    "sentencepiece": "tokenizer.model",
    "tiktoken": "tokenizer.tiktoken",
    "tekken": TEKKEN,
}
_SOURCE_FIELDS: dict[str, Any] = {
    "exact_floats": bool,
    "before": list,
    "after": list,
    "pattern": str,
    "special_tokens": dict,
    "plain_tokens": list,
    "add_prefix_space": bool,
    "parts": dict,
}


def saved_source(folder: Folder, config: dict[str, Any], found_json: bytes | None) -> Source | None:
    """None unless we saved it. transformers keeps our record when it saves another `tokenizer.json`."""
    if (saved := field(config, "gputok", dict, None)) is None:
        return None
    if (version := field(saved, "version", int)) > STORAGE_VERSION:
        raise UnsupportedError(f"It was saved in format {version}, by a newer gputok. Upgrade.")
    settings, size = field(saved, "source", dict), field(saved, "size", int)
    if (name := _FILES.get(field(settings, "kind", str))) is None:
        raise FormatError(f"It names an unknown kind of tokenizer, {settings['kind']!r}.")
    if found_json is not None and (name, size) != (JSON, len(found_json)):
        return None
    if (data := found_json or folder.read([name]).get(name)) is None:
        raise NotFoundError(f"{folder.name}/{name}: no such file.")
    if settings["kind"] == "tiktoken" and len(data) < size:
        raise FormatError(f"{name} is truncated.")
    fields = {key: field(settings, key, kind, kind()) for key, kind in _SOURCE_FIELDS.items()}
    return Source(settings["kind"], data, f"{folder.name}/{name}", **fields)


def _config(source: Source, spec: Spec, settings: Settings) -> dict[str, Any]:
    """The config that the source came with, rewritten only where the tokenizer now differs from it."""
    config, now = dict(source.config), config_of(settings)
    then = config_of(settings_from(config))
    config |= {key: value for key, value in now.items() if key not in config or then.get(key) != value}
    config |= dict.fromkeys(then.keys() - now.keys())
    if DECODER in config:
        listed = {entry.get("content"): entry for entry in field(config, DECODER, dict, {}).values()}
        entries = [listed.get(token.content, {}) | token_entry(token) for token in spec.added_tokens]
        config[DECODER] = {str(entry.pop("id")): entry for entry in entries}
    if source.kind != "tokenizers":
        config |= {"add_bos_token": bool(source.before), "add_eos_token": bool(source.after)}
    elif "tokenizer_class" not in config:
        named = [now[role] for role in ROLES]
        extras = [t.content for t in spec.added_tokens if t.special and t.content not in named]
        config = {"additional_special_tokens": extras, "tokenizer_class": GENERIC.name} | config
    record = {"version": source.version, "source": source.settings(), "size": len(source.data)}
    if settings.split_special_tokens is False:  # In a config, that only means "as the reference does".
        record[FINDS_SPECIALS] = True
    return config | {"gputok": record}


def write_folder(path: Path, source: Source, spec: Spec, settings: Settings) -> list[Path]:
    """Each file appears whole or not at all, and the config, which names the other, comes last."""
    if source.normalizer_function:
        raise UnsupportedError(
            "A normaliser that is a Python function cannot be saved. Save the tokenizer without it, "
            "and call with_pipeline after loading."
        )
    if callable(settings.chat_template):
        raise UnsupportedError(
            "A chat template that is a Python function cannot be saved. Set chat_template to a string or "
            "None first, and assign the function again after loading."
        )
    if source.kind != "tokenizers" and (path / JSON).exists():
        raise StorageError(f"{path} has a {JSON}, which every loader would prefer. Use another folder.")
    config = _config(source, spec, settings)
    tokens = {
        key: config[key] for key in (*ROLES, "additional_special_tokens") if config.get(key) is not None
    }

    # These would outrank the config, so any that the folder has are replaced or removed.
    outranking, stale = {SPECIALS: json.dumps(tokens, indent=2)}, []
    if isinstance(settings.chat_template, str):
        outranking[TEMPLATE], stale = settings.chat_template, [*path.glob(NAMED_TEMPLATES)]
    elif settings.chat_template:
        stale = [*path.glob(TEMPLATE), *path.glob(NAMED_TEMPLATES)]
    files = {
        _FILES[source.kind]: source.data,
        **{name: text.encode() for name, text in outranking.items() if (path / name).exists()},
        CONFIG: json.dumps(config, indent=2).encode(),
    }
    try:
        path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as drafts:  # No file is replaced until all are written.
            for name, content in reversed(files.items()):
                draft = drafts.enter_context(atomic_writer(path / name))
                draft.write(content)
                draft.flush()
        for file in stale:
            file.unlink()
    except OSError as error:
        raise StorageError(f"The tokenizer could not be saved in {path}: {error.strerror}.") from error
    return [path / name for name in files]
