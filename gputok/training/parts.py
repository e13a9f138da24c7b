"""Writes a pipeline as the parts of a `tokenizer.json`, for a `like` that came in another format."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gputok import spec as specs
from gputok.errors import UnsupportedError
from gputok.patterns.parser import parse
from gputok.spec import FIRST_TEXT, WORD_MARK, Pattern, Slot, Spec, Step, Templates

Component = dict[str, Any]  # As in a tokenizer.json.
BYTE_LEVEL: Component = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_DUMMY_SPACE: Component = {"type": "Prepend", "prepend": " "}
_POSSESSIVE_COUNT = re.compile(r"((?:\\p\{\w+\}|\\[dsw])\{[\d,]+\})\+")


def sequence(children: str, nodes: Sequence[Component]) -> Component | None:
    return {"type": "Sequence", children: list(nodes)} if nodes else None


def split(pattern: dict[str, str], behavior: str = "Isolated", invert: bool = False) -> Component:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def parts_of(spec: Spec, names: Mapping[int, str]) -> dict[str, Component | None]:
    """`names` has the token for each id in the templates."""
    splitters = [pre_tokenizer_of(step) for step in spec.pre_tokenizers]
    normalizers = [node for step in spec.normalizers for node in _normalizers_of(step)]
    if isinstance(spec.model, specs.SentencePieceBpeModel):
        if _DUMMY_SPACE in normalizers and any(token.verbatim for token in spec.added_tokens):
            # As a normaliser it would be put before each user-defined piece too, and after it.
            normalizers.remove(_DUMMY_SPACE)
            splitters.append(pre_tokenizer_of(specs.Prepend(WORD_MARK, unless_present=True, first_only=True)))
        # sentencepiece reads each text whole, but it trains on words, and so no token crosses their starts.
        splitters.append(split({"String": WORD_MARK}, "MergedWithNext"))
    return {
        "normalizer": sequence("normalizers", normalizers),
        "pre_tokenizer": sequence("pretokenizers", splitters),
        "post_processor": _template_of(spec.templates, names),
        "decoder": _decoder_of(spec),
    }


def _refusal(what: object) -> UnsupportedError:
    return UnsupportedError(
        f"like has {what!r:.200}, which cannot be written to a tokenizer.json of version 1.0. "
        "Pass a tokenizer that was loaded from one."
    )


def _replace(pattern: dict[str, str], content: str) -> Component:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _pattern_of(pattern: Pattern) -> dict[str, str]:
    """In Oniguruma's syntax, to which tiktoken's `$` and `x{1,3}+` mean something else."""
    if pattern.dialect == "literal":
        return {"String": pattern.source}
    rewritten = re.sub(r"\$(?=[|)]|\Z)", r"\\z", _POSSESSIVE_COUNT.sub(r"(?>\1)", pattern.source))
    for source in (pattern.source, rewritten) if pattern.dialect != "builtin" else ():
        try:
            if parse(Pattern(source)) == parse(pattern):
                return {"Regex": source}
        except UnsupportedError:
            continue
    raise _refusal(pattern)


def _normalizers_of(step: Step) -> Iterator[Component]:
    dummy_space = [_DUMMY_SPACE] * (getattr(step, "dummy_space", None) == "before")
    match step:
        case specs.UnicodeForm(compatible, composed):
            yield {"type": "NF" + "K" * compatible + ("C" if composed else "D")}
        case specs.MapChars("lowercase"):
            yield {"type": "Lowercase"}
        case specs.Prepend(text, unless_present=False):
            yield {"type": "Prepend", "prepend": text}
        case specs.Replace(pattern, content):
            yield _replace(_pattern_of(pattern), content)
        case specs.GraphemeCharsmap(data) | specs.LongestCharsmap(data, dummy_space="before" | None):
            if data:
                yield {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(data).decode()}
            yield from [] if getattr(step, "trims", False) else dummy_space
        case specs.CollapseSpaces(space):
            yield _replace({"Regex": r"\A +| +\z"}, "")
            yield from dummy_space
            yield _replace({"Regex": " +"}, space)
        case _:
            raise _refusal(step)


def pre_tokenizer_of(step: Step) -> Component:
    def metaspace(mark: str, scheme: str) -> Component:
        return {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme, "split": False}

    match step:
        case specs.ByteChars():
            return BYTE_LEVEL
        case specs.Split(pattern, behavior, invert):
            return split(_pattern_of(pattern), behavior.title().replace("_", ""), invert)
        case specs.Replace(Pattern(" ", "literal"), mark):
            return metaspace(mark, "never")
        case specs.Prepend(mark, unless_present=True):  # With a space for its mark, Metaspace only prepends.
            return metaspace(mark, "first" if step.first_only else "always")
    raise _refusal(step)


def _template_of(templates: Templates, names: Mapping[int, str]) -> Component | None:
    def piece(slot: Slot) -> Component:
        if slot.id >= 0:
            return {"SpecialToken": {"id": names[slot.id], "type_id": slot.type_id}}
        return {"Sequence": {"id": "A" if slot.id == FIRST_TEXT else "B", "type_id": slot.type_id}}

    if not (used := [slot.id for slot in (*templates.single, *templates.pair) if slot.id >= 0]):
        return None
    return {
        "type": "TemplateProcessing",
        "single": list(map(piece, templates.single)),
        "pair": list(map(piece, templates.pair)),
        "special_tokens": {names[k]: {"id": names[k], "ids": [k], "tokens": [names[k]]} for k in used},
    }


def _decoder_of(spec: Spec) -> Component | None:
    """The inverse of what the pipeline does to bytes, or else to spaces."""
    if specs.ByteChars() in spec.pre_tokenizers:
        return BYTE_LEVEL
    nodes = [_replace({"String": WORD_MARK}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    steps = *spec.normalizers, *spec.pre_tokenizers
    if any(isinstance(step, specs.Prepend) or getattr(step, "dummy_space", None) for step in steps):
        nodes.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return sequence("decoders", nodes)
