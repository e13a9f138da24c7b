"""Changes a source in its own format, so that the library it came from reads the change too."""

import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gputok.errors import UnsupportedError
from gputok.formats import hf_version2
from gputok.formats import sentencepiece_model as pieces
from gputok.formats.checks import field, naming, parse_json
from gputok.formats.classes import GENERIC, class_of
from gputok.formats.hf_steps import components
from gputok.formats.hf_writing import set_part
from gputok.formats.source import Source
from gputok.spec import WORD_MARK, AddedToken, Spec, Templates

EDGES = "add_bos_token", "add_eos_token"
_RANKED = "tiktoken", "tekken"


def edit_json(source: Source, edit: Callable[[dict[str, Any]], None]) -> Source:
    """Numbers keep their digits: the reference's reading of a score depends on them."""
    tag = uuid.uuid4().hex
    with naming(source.name):
        root = parse_json(source.data, lambda digits: tag + digits)
        edit(root)
    text = re.sub(f'"{tag}([^"]*)"', r"\1", json.dumps(root, ensure_ascii=False))
    return replace(source, data=text.encode(errors="backslashreplace"))


def without_lengths(source: Source) -> Source:
    """A `tokenizer.json` that neither pads nor truncates."""
    return edit_json(source, lambda root: root.update(truncation=None, padding=None))


def with_edges(source: Source, before: Mapping[str, int], after: Mapping[str, int]) -> Source:
    """Its template becomes these tokens around each text."""
    if class_of(source.config, {}).sets_template:
        source = without_class(source)
    if source.kind != "tokenizers":
        parts = {name: part for name, part in source.parts.items() if name != "post_processor"}
        return replace(source, before=list(before.values()), after=list(after.values()), parts=parts)

    def framed(text: str, kind: int) -> list[dict[str, Any]]:
        first, last = (
            [{"SpecialToken": {"id": t, "type_id": kind}} for t in side] for side in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": kind}}, *last]

    template = {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {
            t: {"id": t, "ids": [index], "tokens": [t]} for t, index in {**before, **after}.items()
        },
    }
    return edit_json(source, lambda root: set_part(root, "post_processor", template))


def with_bos_and_eos(source: Source, spec: Spec, config: Mapping[str, Any]) -> Source:
    """Its template becomes what `add_bos_token` and `add_eos_token` say. One that is left out is false."""
    ids = {text: index for index, text in spec.tokens.items()} | {t.content: t.id for t in spec.added_tokens}

    def edge(role: str) -> dict[str, int]:
        token = config.get(role) or dict(spec.roles).get(role, "")
        return {token: ids[token]} if field(config, f"add_{role}", bool, False) and token in ids else {}

    before, after = edge("bos_token"), edge("eos_token")
    is_unchanged = not before and not after and spec.templates == Templates()
    return source if is_unchanged else with_edges(source, before, after)


def without_class(source: Source) -> Source:
    """For a changed pipeline. transformers' classes build their own, and would undo the change."""
    if not source.config:
        return source
    config = {key: value for key, value in source.config.items() if key != "auto_map"}
    return replace(source, config=config | {"tokenizer_class": GENERIC.name})


def with_prefix_space(source: Source, wanted: bool) -> Source:
    if source.config:
        source = replace(source, config={**source.config, "add_prefix_space": wanted})
    if source.kind in _RANKED:
        return replace(source, add_prefix_space=wanted)
    if source.kind == "tokenizers":
        return edit_json(source, lambda root: _set_prefix_space(root, wanted))
    with naming(source.name):
        proto = pieces.parse_proto(source.data)
    proto.normalizer_spec.add_dummy_prefix = wanted
    return replace(source, data=proto.SerializeToString())


def _set_prefix_space(root: dict[str, Any], wanted: bool) -> None:
    splitters = components(root.get("pre_tokenizer"), "pretokenizers")
    takers = [node for node in splitters if node["type"] in ("ByteLevel", "Metaspace")]
    prepends = any(node["type"] == "Prepend" for node in components(root.get("normalizer"), "normalizers"))
    has_place = bool(takers) or (hf_version2.is_version2(root) and hf_version2.set_prefix_space(root, wanted))
    if not has_place and wanted != prepends:
        raise UnsupportedError("add_prefix_space needs a ByteLevel or a Metaspace pre-tokenizer.")
    decoders = [n for n in components(root.get("decoder"), "decoders") if n["type"] == "Metaspace"]
    processors = [
        n for n in components(root.get("post_processor"), "processors") if n["type"] == "RobertaProcessing"
    ]
    for node in (*takers, *decoders, *processors):
        if node["type"] == "Metaspace":
            scheme = "first" if node.get("prepend_scheme") == "first" else "always"
            node["prepend_scheme"] = scheme if wanted else "never"
            node.pop("add_prefix_space", None)
        else:
            node["add_prefix_space"] = wanted


def with_added_tokens(source: Source, tokens: Sequence[AddedToken]) -> Source:
    """New tokens must come in order of id, from the first that is free."""
    if source.kind in _RANKED:
        specials = {**source.special_tokens, **{token.content: token.id for token in tokens}}
        plain = [*source.plain_tokens, *(token.content for token in tokens if not token.special)]
        return replace(source, special_tokens=specials, plain_tokens=plain)
    if source.kind == "tokenizers":
        return edit_json(source, lambda root: _add_tokens(root, tokens))
    with naming(source.name):
        proto = pieces.parse_proto(source.data)
    for token in tokens:
        if token.id == len(proto.pieces):
            kind = pieces.CONTROL if token.special else pieces.USER_DEFINED
            text = token.content if token.special else token.content.replace(" ", WORD_MARK)
            proto.pieces.add(piece=text, score=0.0, type=kind)
        elif token.id > len(proto.pieces):
            raise UnsupportedError(
                f"{source.name}: the added token {token.content!r} leaves a gap in the ids."
            )
    return replace(source, data=proto.SerializeToString())


def token_entry(token: AddedToken) -> dict[str, Any]:
    """The token as a `tokenizer.json` writes it."""
    return {key: value for key, value in vars(token).items() if key != "verbatim"}


def _add_tokens(root: dict[str, Any], tokens: Sequence[AddedToken]) -> None:
    entries = {entry["content"]: entry for entry in field(root, "added_tokens", list, [])}
    required = {"control": False} if hf_version2.is_version2(root) else {}
    for token in tokens:
        entries[token.content] = required | entries.get(token.content, {}) | token_entry(token)
    root["added_tokens"] = list(entries.values())
