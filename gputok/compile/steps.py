"""Turns a spec's steps into stages, fusing neighbours that one pass can do."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gputok import spec
from gputok.compile.schedule import Rewrite, Stage
from gputok.limits import MAX_GROWTH
from gputok.stages import charsmap
from gputok.stages.byte_chars import build_byte_char_map
from gputok.stages.char_map import build_char_map, compose_maps, map_growth
from gputok.stages.darts import read_darts
from gputok.stages.match import build_matcher
from gputok.stages.normal_form import build_normal_form
from gputok.stages.replace import build_replacer
from gputok.stages.rewrite import Rule
from gputok.stages.spaces import build_collapser
from gputok.unicode.tables import char_class, char_map


@dataclass(frozen=True)
class _Map:
    mapping: dict[int, str]
    why: str
    prefix: spec.Prepend | None = None
    # A decomposition is followed by a stage that reads its INSERTED marks to hand out origins. Fused
    # with an earlier map, it would also mark what that map inserted.
    decomposes: bool = False


def as_map(step: spec.Step) -> dict[int, str] | None:
    """The step as a map of characters, if it is one."""
    match step:
        case spec.MapChars(name):
            return char_map(name)
        case spec.Replace(spec.Pattern(source, "literal"), content) if len(source) == 1:
            return {ord(source): content}
    return None


def useful_splitters(whole: spec.Spec) -> tuple[spec.Step, ...]:
    """The pre-tokenizers, less any Split on text that an earlier step has replaced.

    Gemma 3 turns every space into ▁, and then splits on spaces.
    """
    absent: set[int] = set()  # Characters that the text cannot hold at this point.
    kept = []
    for number, step in enumerate((*whole.normalizers, *whole.pre_tokenizers)):
        if isinstance(step, spec.Split):
            source, dialect = step.pattern
            if dialect == "literal" and not step.invert and not absent.isdisjoint(map(ord, source)):
                continue
        elif isinstance(step, spec.Replace) and (mapping := as_map(step)):
            absent = (absent | mapping.keys()) - set(map(ord, step.content))
        else:
            absent = set()
        if number >= len(whole.normalizers):
            kept.append(step)
    return tuple(kept)


@functools.lru_cache(maxsize=32)
def stages_for(steps: tuple[spec.Step, ...]) -> tuple[Stage, ...]:
    fused: list[_Map | Stage] = []
    for part in (part for step in steps for part in _expand(step)):
        both = _fuse(fused[-1], part) if fused else None
        fused[len(fused) - bool(both) :] = [both or part]
    return tuple(_map_stage(part) if isinstance(part, _Map) else part for part in fused)


def _expand(step: spec.Step) -> Sequence[_Map | Stage]:
    if (mapping := as_map(step)) is not None:
        return [_Map(mapping, step.table if isinstance(step, spec.MapChars) else "Replace")]
    match step:
        case spec.Prepend():
            return [_Map({}, "Prepend", step)] if step.text else []
        case spec.UnicodeForm(compatible, composed, newer):
            return _normal_form(compatible, composed, newer)
        case spec.Replace(pattern, content):
            matcher = Stage(build_matcher(pattern, "find"), "finds the matches of a Replace")
            return [matcher, _rewrite(build_replacer(content), "Replace", max(len(content.encode()), 1))]
        case spec.ByteChars():
            return [_rewrite(build_byte_char_map(), "spells bytes as characters", 2)]
        case spec.GraphemeCharsmap(data):
            darts, growth, _, _ = read_darts(data)
            clusters = Stage(build_matcher(charsmap.CLUSTERS, "find"), "finds grapheme clusters")
            return [
                clusters,
                _rewrite(charsmap.build_by_grapheme(darts), "the charsmap, as in tokenizers", growth),
            ]
        case spec.LongestCharsmap(data):
            darts, growth, _, _ = read_darts(data)
            rule = charsmap.build_by_longest_key(darts, step)
            return [_rewrite(rule, "the charsmap, as in sentencepiece", growth + 1)]
        case spec.CollapseSpaces(space):
            return [_rewrite(build_collapser(step), "removes extra spaces", len(space.encode()))]
    assert isinstance(step, spec.Split)
    return [Stage(build_matcher(step.pattern, step.behavior, step.invert), "Split", step)]


@functools.cache
def _normal_form(compatible: bool, composed: bool, newer: bool) -> Sequence[_Map | Stage]:
    """A decomposed form is a map, so that it can be fused with those before it, and then a sort."""
    name = "NF" + "K" * compatible + "DC"[composed]
    mapping = char_map("newer " * newer + ("compatible" if compatible else "canonical"))
    if composed:
        return [_rewrite(build_normal_form(mapping, newer), name, map_growth(mapping))]
    order = _rewrite(build_normal_form(None, newer), f"puts the marks of {name} in order")
    return [_Map(mapping, name, decomposes=True), order]


def _fuse(first: _Map | Stage, second: _Map | Stage) -> _Map | None:
    if not (isinstance(first, _Map) and isinstance(second, _Map)):
        return None
    prefix = second.prefix
    if first.prefix:
        if second.prefix or second.decomposes or first.prefix.unless_present:
            return None
        prefix = replace(first.prefix, text=first.prefix.text.translate(second.mapping))
    # Fused, all but the first of what one character became would count as INSERTED. That is
    # harmless only for a starter between spaces, which never moves or composes.
    if second.decomposes and not all(map(_stays_apart, set(first.mapping.values()))):
        return None
    if prefix and "" in (*first.mapping.values(), *second.mapping.values()):
        return None
    if _longest(first.mapping) * _longest(second.mapping) > MAX_GROWTH:
        return None
    why = first.why if second.why in first.why else f"{first.why}, {second.why}"
    return _Map(compose_maps(first.mapping, second.mapping), why, prefix, second.decomposes)


def _stays_apart(text: str) -> bool:
    is_spaced = len(text) == 3 and text[0] == text[2] == " " and text[1] in char_class("bert chinese")
    return len(text) < 2 or is_spaced


def _longest(mapping: dict[int, str]) -> int:
    return max(map(len, mapping.values()), default=1)


def _map_stage(part: _Map) -> Stage:
    prefix = len(part.prefix.text.encode()) if part.prefix else 0
    return _rewrite(build_char_map(part.mapping, part.prefix), part.why, map_growth(part.mapping) + prefix)


def _rewrite(rule: Rule, why: str, growth: float = 1) -> Stage:
    return Stage(Rewrite(rule, rule.quick_check(), growth), why)
