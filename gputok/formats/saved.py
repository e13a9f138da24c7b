"""What `save_pretrained` writes: transformers' layout, with our own record in the config."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gputok.errors import FormatError, NotFoundError, StorageError, UnsupportedError
from gputok.formats.checks import field
from gputok.formats.hub import Folder
from gputok.formats.settings import ROLES, Settings, config_of
from gputok.formats.source import Source

FOLDER_VERSION = 1
JSON, CONFIG, SPECIALS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
_FILES = {"tokenizers": JSON, "sentencepiece": "tokenizer.model", "tiktoken": "tokenizer.tiktoken"}
_SOURCE_FIELDS: dict[str, Any] = {
    "exact_floats": bool,
    "before": list,
    "after": list,
    "pattern": str,
    "special_tokens": dict,
    "plain_tokens": list,
    "add_prefix_space": bool,
}


def saved_source(folder: Folder, config: dict[str, Any], found_json: bytes | None) -> Source | None:
    """None unless we saved it. transformers keeps our record when it saves another `tokenizer.json`."""
    if (saved := field(config, "gputok", dict, None)) is None:
        return None
    if (version := field(saved, "version", int)) > FOLDER_VERSION:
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


def write_folder(path: Path, source: Source, settings: Settings, specials: Sequence[str]) -> list[Path]:
    """Each file appears whole or not at all, and the config, which names the other, comes last."""
    if source.kind != "tokenizers" and (path / JSON).exists():
        raise StorageError(f"{path} has a {JSON}, which every loader would prefer. Use another folder.")
    config = config_of(settings)
    config["gputok"] = {"version": FOLDER_VERSION, "source": source.settings(), "size": len(source.data)}
    tokens: dict[str, Any] = {role: config[role] for role in ROLES if config[role] is not None}
    if source.kind == "tokenizers":
        tokens["additional_special_tokens"] = [token for token in specials if token not in tokens.values()]
        config |= tokens | {"tokenizer_class": "PreTrainedTokenizerFast"}  # Takes the file as it is.
    elif source.kind == "sentencepiece":
        config |= {"add_bos_token": bool(source.before), "add_eos_token": bool(source.after)}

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
        with tempfile.TemporaryDirectory(dir=path) as drafts:
            for name, content in files.items():
                Path(drafts, name).write_bytes(content)
            written = [Path(drafts, name).replace(path / name) for name in files]
        for file in stale:
            file.unlink()
    except OSError as error:
        raise StorageError(f"The tokenizer could not be saved in {path}: {error.strerror}.") from error
    return written
