"""What is stored of a tokenizer: saved folders and pickles.

Both hold the spec as `source.write` gives it: a file that its own library reads, and a record of what
that file has no place for. A folder has transformers' layout, with the record in its config.

Version 2 added tekken files and replaced parts. Version 3 added Kimi's ranks, `implied_specials`, and
the settings for chat.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from gputok.errors import FormatError, NotFoundError, StorageError, UnsupportedError
from gputok.files import atomic_writer
from gputok.formats import edits
from gputok.formats.checks import check_texts, field
from gputok.formats.classes import GENERIC
from gputok.formats.declared import DECODER
from gputok.formats.hf_json import TokenizerJson, token_entry
from gputok.formats.hub import Folder
from gputok.formats.settings import ROLES, Loaded, Settings, config_of, settings_from
from gputok.formats.source import FORMATS, format_of, read, record_of, write
from gputok.spec import HostFunction, Source, Spec

VERSION = 3
JSON, CONFIG, SPECIALS = TokenizerJson.file_name, "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
FINDS_SPECIALS = "finds_special_tokens"
_RECORD_FIELDS: dict[str, Any] = {
    "exact_floats": bool,
    "implied_specials": list,
    "before": list,
    "after": list,
    "pattern": str,
    "special_tokens": dict,
    "plain_tokens": list,
    "add_prefix_space": bool,
    "parts": dict,
}


def pickled(spec: Spec, settings: Settings) -> dict[str, Any]:
    source = write(spec)
    return {
        "version": VERSION,
        "data": source.data,
        "source": record_of(source),
        "normalizer_function": spec.host_function and spec.host_function.function,
        "config": dict(spec.config),
        "settings": settings._asdict(),
    }


def unpickled(state: dict[str, Any]) -> Loaded:
    if state["version"] > VERSION:
        raise UnsupportedError(
            f"This tokenizer was pickled in format {state['version']}, by a newer gputok. Upgrade."
        )
    spec = edits.with_config(read(Source(data=state["data"], **state["source"])), state.get("config", {}))
    if (function := state.get("normalizer_function")) is not None:
        spec = edits.with_function(spec, HostFunction(function))
    return Loaded(spec, Settings(**state["settings"]), {})


def saved_source(folder: Folder, config: dict[str, Any], found_json: bytes | None) -> Source | None:
    """None unless we saved it. transformers keeps our record when it saves another `tokenizer.json`."""
    if (saved := field(config, "gputok", dict, None)) is None:
        return None
    if (version := field(saved, "version", int)) > VERSION:
        raise UnsupportedError(f"It was saved in format {version}, by a newer gputok. Upgrade.")
    record, size = field(saved, "source", dict), field(saved, "size", int)
    if (kind := field(record, "kind", str)) not in FORMATS:
        raise FormatError(f"It names an unknown kind of tokenizer, {kind!r}.")
    name = FORMATS[kind].file_name
    if found_json is not None and (name, size) != (JSON, len(found_json)):
        return None
    if (data := found_json or folder.read([name]).get(name)) is None:
        raise NotFoundError(f"{folder.name}/{name}: no such file.")
    if len(data) < size and FORMATS[kind].can_end_early:
        raise FormatError(f"{name} is truncated.")
    fields = {key: field(record, key, type_, type_()) for key, type_ in _RECORD_FIELDS.items()}
    check_texts([*fields["implied_specials"], *fields["plain_tokens"]])
    return Source(kind, data, f"{folder.name}/{name}", **fields)


def _config(source: Source, spec: Spec, settings: Settings) -> dict[str, Any]:
    """The config that the source came with, rewritten only where the tokenizer now differs from it."""
    config, now = dict(spec.config), config_of(settings)
    then = config_of(settings_from(config))
    config |= {key: value for key, value in now.items() if key not in config or then.get(key) != value}
    config |= dict.fromkeys(then.keys() - now.keys())
    if DECODER in config:
        listed = {entry.get("content"): entry for entry in field(config, DECODER, dict, {}).values()}
        entries = [listed.get(token.content, {}) | token_entry(token) for token in spec.added_tokens]
        config[DECODER] = {str(entry.pop("id")): entry for entry in entries}
    if not format_of(spec).holds_template:
        config |= {"add_bos_token": bool(source.before), "add_eos_token": bool(source.after)}
    elif "tokenizer_class" not in config:
        named = [now[role] for role in ROLES]
        extras = [t.content for t in spec.added_tokens if t.special and t.content not in named]
        config = {"additional_special_tokens": extras, "tokenizer_class": GENERIC.name} | config
    record = {"version": VERSION, "source": record_of(source), "size": len(source.data)}
    if settings.split_special_tokens is False:  # In a config, that only means "as the reference does".
        record[FINDS_SPECIALS] = True
    return config | {"gputok": record}


def write_folder(path: Path, spec: Spec, settings: Settings) -> list[Path]:
    """Each file appears whole or not at all, and the config, which names the other, comes last."""
    if spec.host_function:
        raise UnsupportedError(
            "A normaliser that is a Python function cannot be saved. Save the tokenizer without it, "
            "and call with_pipeline after loading."
        )
    if callable(settings.chat_template):
        raise UnsupportedError(
            "A chat template that is a Python function cannot be saved. Set chat_template to a string or "
            "None first, and assign the function again after loading."
        )
    source, file_name = write(spec), format_of(spec).file_name
    if file_name != JSON and (path / JSON).exists():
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
        file_name: source.data,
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
