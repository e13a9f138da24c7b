"""The parts of a `tokenizer.json` around its model, in the spelling of either version, as steps."""

import base64
import binascii
from collections.abc import Iterator, Mapping
from typing import Any

from gputok import spec
from gputok.errors import FormatError, UnsupportedError
from gputok.formats.checks import char_field, check_ids, field
from gputok.limits import MAX_PATTERN_NODES, MAX_STEPS
from gputok.spec import FIRST_TEXT, SECOND_TEXT, DecoderStep, Pattern, Slot, Split, Step, Templates
from gputok.unicode.tables import script_classes

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# The parts of a pipeline, and what a Sequence of each calls its members.
PARTS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
_BEHAVIORS: dict[str, spec.Behavior] = {
    "Removed": "removed",
    "Isolated": "isolated",
    "MergedWithPrevious": "merged_with_previous",
    "MergedWithNext": "merged_with_next",
    "Contiguous": "contiguous",
}
_DIALECTS: dict[str, spec.Dialect] = {"oniguruma": "converted onig", "fancy_regex": "tiktoken"}


def components(node: Any, children: str) -> list[dict[str, Any]]:
    """A component, with sequences flattened."""
    found, waiting = [], [] if node is None else [node]
    while waiting:
        node = waiting.pop()
        if field(node, "type", str) == "Sequence":
            waiting += reversed(field(node, children, list))
        else:
            found.append(node)
    if len(found) > MAX_STEPS:
        raise UnsupportedError(f"A sequence has more than {MAX_STEPS} {children}.")
    return found


def read_parts(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Spec` for those of the PARTS that `parts` has."""
    nodes = {name: components(parts[name], children) for name, children in PARTS.items() if name in parts}
    read: dict[str, Any] = {}
    if "normalizer" in nodes:
        read["normalizers"] = tuple(step for node in nodes["normalizer"] for step in normalizer_steps(node))
    if "pre_tokenizer" in nodes:
        read["pre_tokenizers"] = tuple(
            step for node in nodes["pre_tokenizer"] for step in pre_tokenizer_steps(node)
        )
    if "post_processor" in nodes:
        read["templates"] = templates(nodes["post_processor"])
    if "decoder" in nodes:
        read["decoder"] = (
            tuple(map(decoder_step, nodes["decoder"])) if parts["decoder"] else (DecoderStep("spaced"),)
        )
    return read


def normalizer_steps(node: dict[str, Any]) -> Iterator[Step]:
    match kind := node["type"]:
        case "NFC" | "NFD" | "NFKC" | "NFKD":
            yield spec.UnicodeForm(compatible="K" in kind, composed=kind.endswith("C"))
        case "Lowercase" | "Nmt":
            yield spec.MapChars(kind.lower())
        case "StripAccents":
            yield spec.MapChars("combining mark")
        case "Strip":
            yield from strip_steps(field(node, "strip_left", bool), field(node, "strip_right", bool))
        case "Prepend":
            if not field(node, "prepend", str):
                raise UnsupportedError("A Prepend normaliser with nothing to prepend.")
            yield spec.Prepend(node["prepend"])
        case "Replace":
            yield spec.Replace(pattern_of(node), field(node, "content", str))
        case "ByteLevel":
            yield spec.ByteChars()
        case "Precompiled":
            try:
                yield spec.GraphemeCharsmap(
                    base64.b64decode(field(node, "precompiled_charsmap", str), validate=True)
                )
            except (binascii.Error, ValueError):
                raise FormatError("The Precompiled normaliser's charsmap is missing or not base64.") from None
        case "BertNormalizer":
            lowercase = field(node, "lowercase", bool)
            if field(node, "clean_text", bool):
                yield spec.MapChars("bert clean")
            if field(node, "handle_chinese_chars", bool):
                yield spec.MapChars("bert chinese")
            if field(node, "strip_accents", bool, lowercase):
                yield from (spec.UnicodeForm(False, False), spec.MapChars("bert accent"))
            if lowercase:
                yield spec.MapChars("lowercase")
        case _:
            raise UnsupportedError(f"The normaliser {kind!r} is not supported.")


def strip_steps(left: bool, right: bool) -> list[Step]:
    sides = [r"\A\s+"] * left + [r"\s+\z"] * right
    return [spec.Replace(Pattern("|".join(sides), "builtin"), "")] if sides else []


def pre_tokenizer_steps(node: dict[str, Any]) -> Iterator[Step]:
    match kind := node["type"]:
        case "ByteLevel":
            if field(node, "add_prefix_space", bool):
                yield spec.PREFIX_SPACE
            if field(node, "use_regex", bool, True):
                yield Split(Pattern(GPT2_PATTERN))
            yield spec.ByteChars()
        case "Metaspace":
            mark, scheme = char_field(node, "replacement"), prepend_scheme(node)
            yield spec.Replace(Pattern(" ", "literal"), mark)
            if scheme != "never":
                yield spec.Prepend(mark, unless_present=True, first_only=scheme == "first")
            if field(node, "split", bool, True):
                yield Split(Pattern(mark, "literal"), "merged_with_next")
        case "Split":
            yield Split(
                pattern_of(node), _behavior(field(node, "behavior", str)), field(node, "invert", bool)
            )
        case "Digits":
            each = field(node, "individual_digits", bool)
            yield Split(Pattern(r"\p{numeric}", "builtin"), "isolated" if each else "contiguous")
        case "Punctuation":
            behavior = _behavior(field(node, "behavior", str, "Isolated"))
            yield Split(Pattern(r"\p{punctuation}", "builtin"), behavior)
        case "CharDelimiterSplit":
            yield Split(Pattern(char_field(node, "delimiter"), "literal"), "removed")
        case "Whitespace":
            yield _keep(r"\p{rust word}+|[^\p{rust word}\s]+")
        case "WhitespaceSplit":
            yield _keep(r"\S+")
        case "BertPreTokenizer":
            yield _keep(r"\p{punctuation}|[^\p{punctuation}\s]+")
        case "FixedLength":
            if not 0 < (length := field(node, "length", int, 5)) < MAX_PATTERN_NODES:
                raise UnsupportedError(f"FixedLength with a length of {length}.")
            yield _keep(rf"[\s\S]{{1,{length}}}")
        case "UnicodeScripts":
            names = [name for name in script_classes() if name != "script any"]
            yield _keep("|".join(rf"\p{{{n}}}[\p{{{n}}}\p{{script any}}]*" for n in names))
        case _:
            raise UnsupportedError(f"The pre-tokenizer {kind!r} is not supported.")


def _keep(source: str) -> Split:
    """A split that keeps the matches and nothing else."""
    return Split(Pattern(source, "builtin"), "removed", invert=True)


def pattern_of(node: dict[str, Any]) -> Pattern:
    pattern = field(node, "pattern", dict)
    if "String" in pattern:
        return Pattern(field(pattern, "String", str), "literal")
    regex = field(pattern, "Regex", str | dict)
    if isinstance(regex, str):
        return Pattern(regex)
    source, syntax = field(regex, "pattern", str), field(regex, "syntax", str)
    if syntax not in _DIALECTS:
        raise UnsupportedError(f"The pattern syntax {syntax!r} is not supported.")
    # GPT-2's pattern means the same in both, and is one pattern to all that follows.
    return Pattern(source) if source == GPT2_PATTERN else Pattern(source, _DIALECTS[syntax])


def _behavior(name: str) -> spec.Behavior:
    if name not in _BEHAVIORS:
        raise UnsupportedError(f"The split behaviour {name!r} is not supported.")
    return _BEHAVIORS[name]


def prepend_scheme(node: dict[str, Any]) -> str:
    implied = "always" if field(node, "add_prefix_space", bool, True) else "never"
    if (scheme := field(node, "prepend_scheme", str, implied)) not in ("always", "first", "never"):
        raise UnsupportedError(f"The prepend scheme {scheme!r} is not supported.")
    return str(scheme)


def templates(nodes: list[dict[str, Any]]) -> Templates:
    found: list[tuple[Any, Any]] = []
    trims = []
    for node in nodes:
        kind = node["type"]
        if kind in ("ByteLevel", "RobertaProcessing") and field(node, "trim_offsets", bool, True):
            if found:
                raise UnsupportedError("A post-processor that trims offsets after a template.")
            trims.append(field(node, "add_prefix_space", bool, True))
        if kind == "TemplateProcessing":
            found.append((_template(node, "single"), _template(node, "pair")))
        elif kind in ("BertProcessing", "RobertaProcessing"):
            cls, sep = (_special_id(node, name) for name in ("cls", "sep"))
            single = Slot(cls), Slot(FIRST_TEXT), Slot(sep)
            bert, roberta = ((Slot(SECOND_TEXT, 1), Slot(sep, 1)), (Slot(sep), Slot(SECOND_TEXT), Slot(sep)))
            found.append((single, single + (bert if kind == "BertProcessing" else roberta)))
        elif kind != "ByteLevel":
            raise UnsupportedError(f"The post-processor {kind!r} is not supported.")
    if len(found) > 1:
        raise UnsupportedError("A sequence of post-processors with more than one template.")
    return Templates(*found[0], tuple(trims)) if found else Templates(trims=tuple(trims))


def _special_id(node: dict[str, Any], name: str) -> int:
    entry = field(node, name, list)
    check_ids(entry[1:] if len(entry) == 2 else [None])
    return int(entry[1])


def _template_piece(node: dict[str, Any], piece: Any) -> list[Slot]:
    if (text := field(piece, "seq", str, None)) or "ids" in piece:  # Version 2.0's spelling.
        type_id, ids = field(piece, "type_id", int, 0), [] if text else field(piece, "ids", list)
    elif content := field(piece, "Sequence", dict, None):
        text, type_id, ids = field(content, "id", str), field(content, "type_id", int), []
    else:
        content = field(piece, "SpecialToken", dict)
        entry = field(field(node, "special_tokens", dict), field(content, "id", str), dict)
        text, type_id, ids = None, field(content, "type_id", int), field(entry, "ids", list)
    check_ids([type_id, *ids])
    if text is not None:
        ids = [FIRST_TEXT if text == "A" else SECOND_TEXT]
    return [Slot(index, type_id) for index in ids]


def _template(node: dict[str, Any], name: str) -> tuple[Slot, ...]:
    slots = [slot for piece in field(node, name, list) for slot in _template_piece(node, piece)]
    texts = [slot.id for slot in slots if slot.id < 0]
    if name == "single" and texts != [FIRST_TEXT]:
        raise UnsupportedError("A template for a single text that does not hold it exactly once.")
    return tuple(slots)


def decoder_step(node: dict[str, Any]) -> DecoderStep:
    match kind := node["type"]:
        case "ByteLevel":
            return DecoderStep("byte_level")
        case "ByteFallback":
            return DecoderStep("byte_fallback")
        case "Fuse":
            return DecoderStep("fuse")
        case "WordPiece":
            return DecoderStep("word_piece", (field(node, "prefix", str), field(node, "cleanup", bool)))
        case "Metaspace":
            return DecoderStep(
                "metaspace", (char_field(node, "replacement"), prepend_scheme(node) != "never")
            )
        case "BPEDecoder":
            return DecoderStep("word_suffix", (field(node, "suffix", str),))
        case "Replace":
            return DecoderStep("replace", (pattern_of(node), field(node, "content", str)))
        case "Strip":
            return DecoderStep(
                "strip", (char_field(node, "content"), field(node, "start", int), field(node, "stop", int))
            )
        case "CTC":
            names = field(node, "pad_token", str), field(node, "word_delimiter_token", str)
            return DecoderStep("ctc", (*names, field(node, "cleanup", bool)))
    raise UnsupportedError(f"The decoder {kind!r} is not supported.")
