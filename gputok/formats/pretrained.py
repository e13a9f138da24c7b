"""A tokenizer's folder: the layout that transformers saves, and that `save_pretrained` writes."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from gputok.errors import FormatError, NotFoundError, StorageError, UnsupportedError
from gputok.formats import vocab_files
from gputok.formats.checks import decode_text, field, naming, parse_json
from gputok.formats.editing import with_added_tokens
from gputok.formats.hub import Folder
from gputok.formats.settings import (
    Settings,
    config_of,
    family_of,
    settings_from,
    token_text,
    with_family_defaults,
)
from gputok.formats.source import Source, source_of
from gputok.spec import AddedToken

FOLDER_VERSION = 1
_JSON, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_SPECIALS, _MODEL_CONFIG = "special_tokens_map.json", "config.json"
_FILES = {"tokenizers": _JSON, "sentencepiece": "tokenizer.model", "tiktoken": "tokenizer.tiktoken"}
_MODELS = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model")


def read_folder(folder: Folder) -> tuple[Source, Settings]:
    files = folder.read([_JSON, _CONFIG, _SPECIALS, _MODEL_CONFIG, _TEMPLATE])

    def parsed(name: str) -> dict[str, Any]:
        with naming(f"{folder.name}/{name}"):
            return parse_json(files[name]) if name in files else {}

    config = parsed(_CONFIG)
    if "gputok" in config:
        with naming(f"{folder.name}/{_CONFIG}"):
            return _saved_source(folder, config), settings_from(config)
    family = family_of(config, parsed(_MODEL_CONFIG))
    config = parsed(_SPECIALS) | config if "added_tokens_decoder" in config else config | parsed(_SPECIALS)
    if _TEMPLATE in files:
        with naming(f"{folder.name}/{_TEMPLATE}"):
            config["chat_template"] = decode_text(files[_TEMPLATE]).replace("\r\n", "\n")
    if _JSON in files:
        source = source_of(files[_JSON], f"{folder.name}/{_JSON}")
    else:
        source, family = _older_source(folder, config, family)
    with naming(f"{folder.name}/{_CONFIG}"):
        return source, settings_from(with_family_defaults(config, family))


def _older_source(folder: Folder, config: dict[str, Any], family: str) -> tuple[Source, str]:
    models = list(dict.fromkeys([*_MODELS, *folder.other_models()]))
    files = folder.read([*models, "vocab.txt", "vocab.json", "merges.txt", "added_tokens.json"])
    if name := next((name for name in models if name in files), None):
        source = source_of(files[name], f"{folder.name}/{name}")
    else:
        with naming(folder.name):
            if "vocab.txt" in files:
                family = family or "bert"
                data = vocab_files.wordpiece_json(
                    files["vocab.txt"], with_family_defaults(config, family), family
                )
            elif "vocab.json" in files and "merges.txt" in files:
                family = family or "gpt2"
                data = vocab_files.byte_level_json(
                    files["vocab.json"], files["merges.txt"], with_family_defaults(config, family), family
                )
            else:
                raise NotFoundError(f"No tokenizer at {folder.name!r}: {folder.explain_absence()}.")
        source = Source("tokenizers", data, folder.name)
    with naming(folder.name):
        added = _added_tokens(config, parse_json(files.get("added_tokens.json", b"{}")))
    source = with_added_tokens(source, added) if added else source
    return _with_template(source, with_family_defaults(config, family)), family


def _added_tokens(config: dict[str, Any], listed: dict[str, Any]) -> list[AddedToken]:
    tokens = {field(listed, text, int): AddedToken(listed[text], text, normalized=True) for text in listed}
    for number, entry in field(config, "added_tokens_decoder", dict, {}).items():
        if not number.isdecimal():
            raise FormatError(f"An added token's id is {number!r}.")
        flags = {
            name: field(entry, name, bool, False)
            for name in ("special", "normalized", "single_word", "lstrip", "rstrip")
        }
        tokens[int(number)] = AddedToken(int(number), field(entry, "content", str), **flags)
    return [tokens[index] for index in sorted(tokens)]


def _with_template(source: Source, config: dict[str, Any]) -> Source:
    """A `.model` has no template, but the config beside it says whether to add bos and eos."""
    if source.kind != "sentencepiece":
        return source
    ids = {text: index for index, text in source.read().tokens.items()}
    before, after = (
        [ids[text]] if config.get(f"add_{role}") and (text := token_text(config.get(role))) in ids else []
        for role in ("bos_token", "eos_token")
    )
    return replace(source, before=before, after=after)


def _saved_source(folder: Folder, config: dict[str, Any]) -> Source:
    saved = field(config, "gputok", dict)
    if (version := field(saved, "version", int)) > FOLDER_VERSION:
        raise UnsupportedError(f"It was saved in format {version}, by a newer gputok. Upgrade.")
    settings = field(saved, "source", dict)
    name = _FILES.get(field(settings, "kind", str), _JSON)
    if name not in (files := folder.read([name])):
        raise NotFoundError(f"{folder.name}/{name}: no such file.")
    if settings["kind"] == "tiktoken" and len(files[name]) < field(saved, "size", int):
        raise FormatError(f"{name} is truncated.")
    return Source(
        settings["kind"] if settings["kind"] in _FILES else "tokenizers",
        files[name],
        f"{folder.name}/{name}",
        **{key: field(settings, key, kind, kind()) for key, kind in _SOURCE_FIELDS.items()},
    )


_SOURCE_FIELDS: dict[str, Any] = {
    "exact_floats": bool,
    "before": list,
    "after": list,
    "pattern": str,
    "special_tokens": dict,
    "plain_tokens": list,
    "add_prefix_space": bool,
}


def write_folder(path: Path, source: Source, settings: Settings) -> list[Path]:
    """Each file appears whole or not at all, and the config, which names the other, comes last."""
    config = config_of(settings)
    config["gputok"] = {"version": FOLDER_VERSION, "source": source.settings(), "size": len(source.data)}
    if source.kind == "tokenizers":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # Takes tokenizer.json as it is.
    elif source.kind == "sentencepiece":
        config |= {"add_bos_token": bool(source.before), "add_eos_token": bool(source.after)}
    files = {_FILES[source.kind]: source.data}
    if isinstance(settings.chat_template, str) and (path / _TEMPLATE).exists():
        files[_TEMPLATE] = settings.chat_template.encode()  # transformers would prefer the old one.
    files[_CONFIG] = json.dumps(config, indent=2).encode()
    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path) as drafts:
            for name, content in files.items():
                Path(drafts, name).write_bytes(content)
            return [Path(drafts, name).replace(path / name) for name in files]
    except OSError as error:
        raise StorageError(f"The tokenizer could not be saved in {path}: {error.strerror}.") from error
