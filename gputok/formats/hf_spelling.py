"""Spells a part of a pipeline as a `tokenizer.json` of a given version does.

A part may come in either spelling, and gputok would read a mixture. No release of tokenizers would.
"""

import copy
from collections.abc import Mapping
from typing import Any

from gputok.errors import UnsupportedError
from gputok.formats import hf_steps
from gputok.formats.checks import field, naming
from gputok.formats.hf_steps import GPT2_PATTERN, PARTS, components, templates
from gputok.formats.hf_version2 import fill_split_defaults, is_version2, set_prefix_space
from gputok.patterns.parser import parse
from gputok.spec import FIRST_TEXT, Pattern, Slot


def with_spelt_parts(parts: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A `Spec.parts` with the given PARTS in place of its own."""
    root = dict(parts)
    for name, part in given.items():
        with naming(f"the new {name}"):
            _set_part(root, name, copy.deepcopy(part))
    return root


def with_spelt_prefix_space(parts: Mapping[str, Any], wanted: bool) -> dict[str, Any]:
    """A `Spec.parts` in which every component that has a say in the prefix space agrees."""
    root = copy.deepcopy(dict(parts))
    splitters = components(root.get("pre_tokenizer"), "pretokenizers")
    takers = [node for node in splitters if node["type"] in ("ByteLevel", "Metaspace")]
    prepends = any(node["type"] == "Prepend" for node in components(root.get("normalizer"), "normalizers"))
    has_place = bool(takers) or (is_version2(root) and set_prefix_space(root, wanted))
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
    return root


def template_part(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, Any]:
    """The post-processor that puts these tokens around each text."""

    def framed(text: str, kind: int) -> list[dict[str, Any]]:
        first, last = (
            [{"SpecialToken": {"id": t, "type_id": kind}} for t in side] for side in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": kind}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {
            t: {"id": t, "ids": [index], "tokens": [t]} for t, index in {**before, **after}.items()
        },
    }


def _set_part(root: dict[str, Any], name: str, part: dict[str, Any] | None) -> None:
    if name == "pre_tokenizer":
        fill_split_defaults(part)
    hf_steps.read_parts({name: part})  # Whatever is wrong with it is said before it is rewritten.
    version2 = is_version2(root)
    if name == "post_processor" and part:
        part = _version2_template(part) if version2 else _version1_templates(part)
    elif name == "pre_tokenizer" and version2:
        part = _version2_pre_tokenizer(root, components(part, PARTS[name]))
    root[name] = _with_patterns(part, version2)


def _with_patterns(node: Any, version2: bool) -> Any:
    if isinstance(node, list):
        return [_with_patterns(member, version2) for member in node]
    if not isinstance(node, dict):
        return node
    regex = node.get("Regex")
    if version2 and isinstance(regex, str):
        return {"Regex": {"pattern": regex, "syntax": "oniguruma"}}
    if not version2 and isinstance(regex, dict):
        pattern = hf_steps.pattern_of({"pattern": node})
        if parse(pattern) != parse(Pattern(pattern.source)):
            raise UnsupportedError(
                f"The pattern {pattern.source!r:.200} means something else to Oniguruma, "
                "which is the only syntax that this tokenizer's file can hold."
            )
        return {"Regex": pattern.source}
    return {key: _with_patterns(value, version2) for key, value in node.items()}


def _version2_template(part: dict[str, Any]) -> dict[str, Any]:
    """Version 2.0 has no offsets, and so no way to trim them."""

    def piece(slot: Slot) -> dict[str, Any]:
        content = {"ids": [slot.id]} if slot.id >= 0 else {"seq": _text_name(slot)}
        return {**content, "type_id": slot.type_id}

    read = templates(components(part, "processors"))
    return {
        "type": "TemplateProcessing",
        "single": list(map(piece, read.single)),
        "pair": list(map(piece, read.pair)),
    }


def _version1_templates(part: dict[str, Any]) -> dict[str, Any]:
    """A template of version 2.0 has ids without names, so each id is its own name."""
    if part["type"] != "TemplateProcessing" or "special_tokens" in part:
        return part

    def piece(slot: Slot) -> dict[str, Any]:
        kind, name = ("SpecialToken", str(slot.id)) if slot.id >= 0 else ("Sequence", _text_name(slot))
        return {kind: {"id": name, "type_id": slot.type_id}}

    read = templates([part])
    ids = sorted({slot.id for slot in (*read.single, *read.pair) if slot.id >= 0})
    return {
        "type": "TemplateProcessing",
        "single": list(map(piece, read.single)),
        "pair": list(map(piece, read.pair)),
        "special_tokens": {str(k): {"id": str(k), "ids": [k], "tokens": [str(k)]} for k in ids},
    }


def _text_name(slot: Slot) -> str:
    return "A" if slot.id == FIRST_TEXT else "B"


def _version2_pre_tokenizer(root: dict[str, Any], nodes: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Version 2.0 has no ByteLevel and no Metaspace. What they do to text goes to the piece normaliser."""
    splits = []
    for place, node in enumerate(nodes):
        rewrite: dict[str, Any] | None = None
        if node["type"] == "ByteLevel":
            if place + 1 < len(nodes) or not root["byte_level"]:
                raise UnsupportedError(
                    "In version 2.0, ByteLevel must come last, and needs a byte-level model."
                )
            rewrite = {"type": "PrefixSpace"} if node["add_prefix_space"] else None
            splits += [_split({"Regex": GPT2_PATTERN}, "Isolated")] * field(node, "use_regex", bool, True)
        elif node["type"] == "Metaspace":
            rewrite = {"type": "Metaspace", "replacement": node["replacement"]}
            rewrite |= {"prepend": hf_steps.prepend_scheme(node), "whitespace_match": "only_space"}
            splits += [_split({"String": node["replacement"]}, "MergedWithNext")] * field(
                node, "split", bool, True
            )
        else:
            splits.append(node)
            continue
        if rewrite and place:
            raise UnsupportedError(f"In version 2.0, a {node['type']} that changes the text must come first.")
        if rewrite or not any(earlier["type"] == "Metaspace" for earlier in nodes[:place]):
            root["piece_normalizer"] = rewrite
    return {"type": "Sequence", "pretokenizers": splits} if splits else None


def _split(pattern: dict[str, str], behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}
