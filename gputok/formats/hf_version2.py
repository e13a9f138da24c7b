"""What version 2.0 of `tokenizer.json`, which tokenizers 1.0 writes, says differently.

| Version 1.0 | Version 2.0 |
|---|---|
| a ByteLevel pre-tokenizer | `byte_level` in the model, a Split, and perhaps a PrefixSpace |
| a Metaspace pre-tokenizer | a Metaspace in `piece_normalizer`, and perhaps a Split |
| a pattern, always Oniguruma's | a pattern with its `syntax` |
| several post-processors, which name tokens | one template, which holds ids |
| Unicode 9 for normalisation | Unicode 17 |

The piece normaliser rewrites the text between added tokens, just before the pre-tokenizers.
`hf_steps` reads patterns and templates in either spelling; the rest is here.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gputok import spec
from gputok.errors import UnsupportedError
from gputok.formats.checks import char_field, field
from gputok.formats.hf_steps import PARTS, components, read_parts, strip_steps
from gputok.spec import AddedToken, DecoderStep, Pattern, Spec, Split, Step

_NO_LIMIT = 1 << 31  # More characters than any word can have.


def is_version2(root: Mapping[str, Any]) -> bool:
    if (version := root.get("version")) not in (None, "1.0", "2.0"):
        raise UnsupportedError(
            f"This tokenizer.json has version {version!r:.40}, and gputok reads 1.0 and 2.0. Upgrade."
        )
    return bool(version == "2.0")


def fill_split_defaults(pre_tokenizer: Any) -> None:
    defaults: dict[str, dict[str, Any]] = {
        "Split": {"behavior": "Isolated", "invert": False},
        "Digits": {"individual_digits": False},
    }
    for node in components(pre_tokenizer, "pretokenizers"):
        node |= {key: value for key, value in defaults.get(node["type"], {}).items() if node.get(key) is None}


def model_node(node: dict[str, Any]) -> dict[str, Any]:
    """A model as version 1.0 would say it."""
    if node.get("type") == "WordPiece" and node.get("max_input_chars_per_word") is None:
        return node | {"max_input_chars_per_word": _NO_LIMIT}
    # A byte-level model reads bytes already, and has no fallback to them.
    return node | {"byte_fallback": False} if is_byte_level(node) else node


def is_byte_level(node: dict[str, Any]) -> bool:
    return "merges" in node and bool(field(node, "byte_level", bool, False))


def roles(root: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    named = field(root, "role_to_token", dict, {})
    return tuple((role, field(named, role, str)) for role in named)


def with_steps(read: Spec) -> Spec:
    """With the steps that `read.parts` means in version 2.0."""
    _refuse_overlaps(read.added_tokens)
    parts = copy.deepcopy(dict(read.parts))
    fill_split_defaults(parts.get("pre_tokenizer"))
    read = read.changed(**read_parts({name: parts.get(name) for name in PARTS}))
    steps, decoder = read.pre_tokenizers, read.decoder
    if (node := field(parts, "piece_normalizer", dict, None)) is not None:
        steps = (*_piece_normalizer_steps(node, read), *steps)
    if parts["byte_level"]:
        steps += () if spec.ByteChars() in steps else (spec.ByteChars(),)
        # Such a model decodes to its own bytes, whatever decoder the file names.
        plain = frozenset(t.content for t in read.added_tokens if t.content not in read.model.vocab)
        decoder = (DecoderStep("byte_level", (plain,)),)
    return read.changed(
        normalizers=tuple(map(_with_newer_unicode, read.normalizers)),
        pre_tokenizers=tuple(map(_with_newer_unicode, steps)),
        decoder=decoder,
    )


def _with_newer_unicode(step: Step) -> Step:
    match step:
        case spec.UnicodeForm():
            return replace(step, newer=True)
        case spec.MapChars("lowercase"):
            return spec.MapChars("newer lowercase")
        case Split(Pattern(source, "builtin"), behavior):
            source = source.replace("{numeric}", "{newer numeric}")
            if behavior in ("isolated", "removed"):  # For the others it still has its older table.
                source = source.replace("{punctuation}", "{newer punctuation}")
            return replace(step, pattern=Pattern(source, "builtin"))
    return step


def _refuse_overlaps(tokens: Sequence[AddedToken]) -> None:
    """After a match, tokenizers 1.0 searches on from another place than 0.23 and our kernels do.

    It skips the spaces that `rstrip` took, and looks again inside a match that `single_word` turned
    down. That only shows if another token can start there.
    """
    for token in (token for token in tokens if token.rstrip or token.single_word):
        ends = [token.content[at:] for at in range(1, len(token.content))] if token.single_word else []
        for other in (other for other in tokens if other.normalized == token.normalized):
            is_inside = any(end.startswith(other.content) or other.content.startswith(end) for end in ends)
            if is_inside or (token.rstrip and other.content[0].isspace()):
                raise UnsupportedError(
                    f"In version 2.0, the added token {other.content!r:.60} cannot go with "
                    f"{token.content!r:.60}, which has {'single_word' if is_inside else 'rstrip'}."
                )


def _piece_normalizer_steps(node: dict[str, Any], read: Spec) -> list[Step]:
    if (kind := field(node, "type", str)) == "PrefixSpace":
        return [spec.PREFIX_SPACE]
    if kind != "Metaspace":
        raise UnsupportedError(f"The piece normaliser {kind!r} is not supported.")
    mark, scheme = char_field(node, "replacement"), field(node, "prepend", str)
    spaces = field(node, "whitespace_match", str)
    if scheme not in ("always", "first", "never") or spaces not in ("only_space", "any_unicode"):
        raise UnsupportedError(f"A Metaspace with {scheme!r} and {spaces!r} is not supported.")
    prefix = [spec.Prepend(mark, unless_present=True, first_only=scheme == "first")] * (scheme != "never")
    steps: list[Step]
    if spaces == "only_space":
        steps = [spec.Replace(Pattern(" ", "literal"), mark)]
    elif scheme == "always" and read.pre_tokenizers[:1] == (
        Split(Pattern(mark, "literal"), "merged_with_next"),
    ):
        # T5's kind. Every word is split off next anyway, so version 1.0's cheaper steps do the same.
        steps = [Split(Pattern(r"\S+", "builtin"), "removed", invert=True)]
    else:
        before_mark = Pattern(rf"\s+(?=\x{{{ord(mark):x}}})", "builtin")
        steps = [*strip_steps(True, True), spec.Replace(before_mark, "")]
        steps.append(spec.Replace(Pattern(r"\s+", "builtin"), mark))
    if scheme == "first" and _may_remove_characters([*read.normalizers, *steps]):
        # Our `first_only` looks for the text's own first character, as tokenizers 0.23 does.
        raise UnsupportedError(
            'In version 2.0, a Metaspace with "first" cannot follow a step that removes characters.'
        )
    return steps + prefix


def _may_remove_characters(steps: Sequence[Step]) -> bool:
    def only_rewrites(step: Step) -> bool:
        if isinstance(step, spec.Replace):
            return bool(step.content) and step.pattern.dialect == "literal" and len(step.pattern.source) == 1
        return isinstance(step, spec.UnicodeForm | spec.Prepend | spec.ByteChars) or step == spec.MapChars(
            "lowercase"
        )

    return not all(map(only_rewrites, steps))


def set_prefix_space(root: dict[str, Any], wanted: bool) -> bool:
    """Sets it in the piece normaliser. False if the file has no place for it there."""
    node = field(root, "piece_normalizer", dict, {})
    if node.get("type") == "Metaspace":
        node["prepend"] = ("first" if node.get("prepend") == "first" else "always") if wanted else "never"
    elif node or root["byte_level"]:
        root["piece_normalizer"] = {"type": "PrefixSpace"} if wanted else None
    else:
        return False
    return True
