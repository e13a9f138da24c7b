"""Changes to a tokenizer, each a function from one `Spec` to another."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias, TypedDict, cast

from gputok.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gputok.formats.checks import check_texts, naming
from gputok.formats.classes import GENERIC, class_of
from gputok.formats.declared import with_extra_tokens
from gputok.formats.source import format_of, marked_special
from gputok.spec import AddedToken, HostFunction, Spec, Templates
from gputok.structures import table_cache

BOS_AND_EOS = "add_bos_token", "add_eos_token"
# The base class in tokenizers of each part.
_CLASSES = {
    "normalizer": "Normalizer",
    "pre_tokenizer": "PreTokenizer",
    "post_processor": "PostProcessor",
    "decoder": "Decoder",
}


class TokenObject(Protocol):
    """Such as a `tokenizers.AddedToken`, whose flags are read too."""

    @property
    def content(self) -> str: ...


Token: TypeAlias = str | TokenObject
# A dict as in a tokenizer.json, an object of tokenizers, which has no type that we could import, or None.
PipelinePart: TypeAlias = Mapping[str, Any] | object | None


class Parts(TypedDict, total=False):
    normalizer: PipelinePart | Callable[[Any], object]
    pre_tokenizer: PipelinePart
    post_processor: PipelinePart
    decoder: PipelinePart


def with_tokens(spec: Spec, tokens: Token | Iterable[Token], special: bool) -> Spec:
    """With a caller's tokens. Those that are new get the next free ids."""
    added = _numbered(
        spec, tokens if isinstance(tokens, Iterable) and not isinstance(tokens, str) else [tokens], special
    )
    specials = [token.content for token in added if token.special]
    return with_config(with_added_tokens(spec, added), with_extra_tokens(spec.config, specials))


def with_added_tokens(spec: Spec, tokens: Sequence[AddedToken]) -> Spec:
    """Each replaces the added token with its content, if any. New ones come in order of id."""
    return _edited(spec, format_of(spec).with_tokens, tokens) if tokens else spec


def with_implied_specials(spec: Spec, contents: Sequence[str]) -> Spec:
    """With these added tokens special, though not in the file that is written, nor in the fingerprint."""
    marked = marked_special(spec, contents, True).changed(
        source=replace(spec.source, implied_specials=contents)
    )
    return table_cache.derived(marked, spec, repr(contents) if contents else "")


def with_parts(spec: Spec, given: Mapping[str, object]) -> Spec:
    """Each part is a dict, an object of tokenizers or None. A normaliser may also be a function."""
    if not given:
        return spec
    function = given.get("normalizer")
    if isinstance(function, type):
        raise InvalidTypeError(f"normalizer is the class {function.__name__}. Pass an instance of it.")
    if "normalizer" in given:
        spec = with_function(spec, None)
    if callable(function):
        return with_function(with_parts(spec, {**given, "normalizer": None}), HostFunction(function))
    parts = {name: _as_json(name, part) for name, part in given.items()}
    return _edited(_without_class(spec), format_of(spec).with_parts, parts)


def with_template(spec: Spec, before: Mapping[str, int], after: Mapping[str, int]) -> Spec:
    """Its template becomes these tokens around each text."""
    if class_of(spec.config, {}).sets_template:
        spec = _without_class(spec)
    return _edited(spec, format_of(spec).with_template, before, after)


def with_bos_and_eos(spec: Spec, config: Mapping[str, Any]) -> Spec:
    """Its template becomes what `add_bos_token` and `add_eos_token` say. One that is left out is false."""

    def added(role: str) -> dict[str, int]:
        if not config.get(f"add_{role}"):
            return {}
        token = config.get(role) or dict(spec.roles).get(role, "")
        ids = {t.content: t.id for t in spec.added_tokens if t.content == token} or spec.ids_by_token()
        return {token: ids[token]} if token in ids else {}

    before, after = added("bos_token"), added("eos_token")
    return (
        spec
        if not (before or after) and spec.templates == Templates()
        else with_template(spec, before, after)
    )


def with_prefix_space(spec: Spec, wanted: bool) -> Spec:
    if spec.config:
        spec = with_config(spec, {**spec.config, "add_prefix_space": wanted})
    return _edited(spec, format_of(spec).with_prefix_space, wanted)


def with_config(spec: Spec, config: Mapping[str, Any]) -> Spec:
    return table_cache.derived(spec.changed(config=config), spec)


def _edited(spec: Spec, edit: Callable[..., Spec], *arguments: object) -> Spec:
    """Applies a format's edit, which knows nothing of a normaliser's function or of the cache."""
    with naming(spec.source.name):
        edited = edit(with_function(spec, None), *arguments).changed(is_edited=True)
    table_cache.derived(edited, spec, repr((edit.__name__, arguments)))
    return with_function(edited, spec.host_function)


def with_function(spec: Spec, function: HostFunction | None) -> Spec:
    """With this function before its other normalisers, in place of any that it has."""
    if function is spec.host_function:
        return spec
    steps = spec.normalizers[bool(spec.host_function) :]
    return spec.changed(normalizers=(function, *steps) if function else steps)


def _without_class(spec: Spec) -> Spec:
    """For a changed pipeline. transformers' classes build their own, and would undo the change."""
    if not spec.config:
        return spec
    config = {
        key: value for key, value in spec.config.items() if key not in ("auto_map", "fix_mistral_regex")
    }
    return with_config(spec, config | {"tokenizer_class": GENERIC.name})


def _numbered(spec: Spec, tokens: Iterable[object], special: bool) -> list[AddedToken]:
    """The tokens that `spec` lacks, or has with other flags, each with the id that it gets."""
    ids, following, added = spec.ids_by_token(), spec.vocab_size, {}
    present = {token.content: token for token in spec.added_tokens}
    for token in tokens:
        content = getattr(token, "content", token)
        if not isinstance(content, str) or not content:
            raise InvalidValueError(f"A token must be a string that is not empty, not {token!r}.")
        check_texts([content])
        is_string, is_special = token is content, bool(special or getattr(token, "special", False))
        content = format_of(spec).spelling(content, is_special)
        if content in added or (is_string and content in present and present[content].special >= is_special):
            continue
        flags = {
            name: not is_string and bool(getattr(token, name, False))  # A str has `lstrip` too.
            for name in ("single_word", "lstrip", "rstrip")
        }
        index, following = (ids[content], following) if content in ids else (following, following + 1)
        normalized = bool(getattr(token, "normalized", not is_special))
        added[content] = AddedToken(index, content, is_special, normalized, **flags)
    return list(added.values())


def _as_json(name: str, part: object) -> dict[str, Any] | None:
    """A copy, so that later changes to the caller's object have no effect."""
    if part is None:
        return None
    if isinstance(part, Mapping):
        try:
            return dict(json.loads(json.dumps(dict(part))))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidTypeError(f"{name} must hold JSON values only: {error}.") from None
    if not any(
        base.__name__ == _CLASSES[name] and base.__module__.startswith("tokenizers")
        for base in type(part).__mro__
    ):
        function = ", a function" * (name == "normalizer")
        raise InvalidTypeError(
            f"{name} must be a dict as in tokenizer.json, a {_CLASSES[name]} of tokenizers{function} "
            f"or None, not {type(part).__name__}."
        )
    try:
        return dict(json.loads(cast(bytes, part.__getstate__())))
    except Exception as error:  # tokenizers raises nothing more specific.
        raise UnsupportedError(
            f"This {name} is written in Python. Only a normaliser can be, as a plain function."
        ) from error
