"""Changes a source in its own format, so that the library it came from reads the change too."""

import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gputok.errors import UnsupportedError
from gputok.formats import sentencepiece_model as pieces
from gputok.formats.checks import field, naming, parse_json
from gputok.formats.hf_steps import components
from gputok.formats.source import Source
from gputok.spec import WORD_MARK, AddedToken


def _edit_json(source: Source, edit: Callable[[dict[str, Any]], None]) -> Source:
    """Numbers keep their digits: the reference's reading of a score depends on them."""
    tag = uuid.uuid4().hex
    with naming(source.name):
        root = parse_json(source.data, lambda digits: tag + digits)
        edit(root)
    text = re.sub(f'"{tag}([^"]*)"', r"\1", json.dumps(root, ensure_ascii=False))
    return replace(source, data=text.encode(errors="backslashreplace"))


def without_lengths(source: Source) -> Source:
    """A `tokenizer.json` that neither pads nor truncates."""
    return _edit_json(source, lambda root: root.update(truncation=None, padding=None))


def with_edges(source: Source, before: Mapping[str, int], after: Mapping[str, int]) -> Source:
    """Its template becomes these tokens around each text."""
    if source.kind != "tokenizers":
        return replace(source, before=list(before.values()), after=list(after.values()))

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
    return _edit_json(source, lambda root: root.update(post_processor=template))


def with_prefix_space(source: Source, wanted: bool) -> Source:
    if source.kind == "tiktoken":
        return replace(source, add_prefix_space=wanted)
    if source.kind == "tokenizers":
        return _edit_json(source, lambda root: _set_prefix_space(root, wanted))
    with naming(source.name):
        proto = pieces.parse_proto(source.data)
    proto.normalizer_spec.add_dummy_prefix = wanted
    return replace(source, data=proto.SerializeToString())


def _set_prefix_space(root: dict[str, Any], wanted: bool) -> None:
    splitters = components(root.get("pre_tokenizer"), "pretokenizers")
    takers = [node for node in splitters if node["type"] in ("ByteLevel", "Metaspace")]
    prepends = any(node["type"] == "Prepend" for node in components(root.get("normalizer"), "normalizers"))
    if not takers and wanted != prepends:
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
    if source.kind == "tiktoken":
        specials = {**source.special_tokens, **{token.content: token.id for token in tokens}}
        plain = [*source.plain_tokens, *(token.content for token in tokens if not token.special)]
        return replace(source, special_tokens=specials, plain_tokens=plain)
    if source.kind == "tokenizers":
        return _edit_json(source, lambda root: _add_tokens(root, tokens))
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


def _add_tokens(root: dict[str, Any], tokens: Sequence[AddedToken]) -> None:
    entries = {entry["content"]: entry for entry in field(root, "added_tokens", list, [])}
    for token in tokens:
        entries[token.content] = {key: value for key, value in vars(token).items() if key != "verbatim"}
    root["added_tokens"] = list(entries.values())
