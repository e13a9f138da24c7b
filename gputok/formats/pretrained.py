"""Reads a tokenizer's folder, in the layouts that transformers has saved."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gputok.errors import FormatError, NotFoundError
from gputok.formats import vocab_files
from gputok.formats.checks import check_ids, decode_text, field, naming, parse_json
from gputok.formats.editing import with_added_tokens
from gputok.formats.hub import Folder
from gputok.formats.saved import CONFIG, JSON, NAMED_TEMPLATES, SPECIALS, TEMPLATE, saved_source
from gputok.formats.settings import (
    Settings,
    family_of,
    settings_from,
    token_text,
    with_family_defaults,
)
from gputok.formats.source import Source, source_of
from gputok.spec import AddedToken

_MODEL_CONFIG = "config.json"
_MODELS = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model")
_T5_SENTINELS = 100


def read_folder(folder: Folder) -> tuple[Source, Settings, list[AddedToken]]:
    """The last are the tokens that the config declares, some of which the source may lack."""
    named = folder.matching(NAMED_TEMPLATES, "tool_use", "rag")
    files = folder.read([JSON, CONFIG, SPECIALS, _MODEL_CONFIG, TEMPLATE, *named])

    def parsed(name: str, parse: Callable[[bytes], Any] = parse_json) -> Any:
        with naming(f"{folder.name}/{name}"):
            return parse(files[name]) if name in files else {}

    config = parsed(CONFIG)
    config = parsed(SPECIALS) | config if "added_tokens_decoder" in config else config | parsed(SPECIALS)
    templates = {
        "default" if name == TEMPLATE else Path(name).stem: parsed(name, decode_text).replace("\r\n", "\n")
        for name in (TEMPLATE, *named)
        if name in files
    }
    if templates:
        config["chat_template"] = templates["default"] if list(templates) == ["default"] else templates
    with naming(f"{folder.name}/{CONFIG}"):
        if source := saved_source(folder, config, files.get(JSON)):
            return source, settings_from(config), []
    family = family_of(config, parsed(_MODEL_CONFIG))
    if JSON in files:
        source = source_of(files[JSON], f"{folder.name}/{JSON}")
    else:
        source, family = _older_source(folder, config, family)
    with naming(f"{folder.name}/{CONFIG}"):
        return source, settings_from(with_family_defaults(config, family)), _added_tokens(config, {})


def _older_source(folder: Folder, config: dict[str, Any], family: str) -> tuple[Source, str]:
    models = list(dict.fromkeys([*_MODELS, *folder.matching("*.model")]))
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
        if family == "t5" and not added:
            added = _sentinels(source, field(config, "extra_ids", int, _T5_SENTINELS))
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


def _sentinels(source: Source, count: int) -> list[AddedToken]:
    """T5's class puts these after the pieces, the last first."""
    spec = source.read()
    if any(token.endswith("<extra_id_0>") for token in spec.tokens.values()):
        return []
    check_ids([spec.vocab_size + count])
    return [
        AddedToken(spec.vocab_size + k, f"<extra_id_{count - 1 - k}>", special=True) for k in range(count)
    ]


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
