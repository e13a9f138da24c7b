"""The tokens that a folder's config files add or change, in the order in which transformers adds them.

1. Those with an id: `added_tokens_decoder`, or in older folders `added_tokens.json`.
2. Those with a role: bos, eos, unk, sep, pad, cls and mask, then others such as `image_token`.
3. The list of `extra_special_tokens`, which was once `additional_special_tokens`.

A token that the vocabulary lacks gets the next free id, whatever id a file gives it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gputok.errors import FormatError
from gputok.formats.checks import check_ids, field
from gputok.formats.classes import UNNAMED, TokenizerClass, class_of
from gputok.formats.hf_json import FLAGS
from gputok.formats.settings import ROLES, named_tokens, token_text
from gputok.spec import AddedToken, Spec

DECODER, EXTRA, ADDITIONAL = "added_tokens_decoder", "extra_special_tokens", "additional_special_tokens"
_ROLE_ORDER = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FULL_ENTRY = {"content": str, **dict.fromkeys(FLAGS, bool)}
_NO_ID = -1


def with_special_tokens_map(config: dict[str, Any], specials: dict[str, Any]) -> dict[str, Any]:
    """One config that says what the two files say. The map counts only in older folders."""
    if DECODER in config:
        return dict(config)
    merged, listed = dict(config), _extra_tokens(config)
    for key, value in specials.items():
        if key == EXTRA and isinstance(value, dict):
            merged |= {EXTRA: field(config, EXTRA, dict | list, None) or {}}
            merged |= {EXTRA: merged[EXTRA] | value} if isinstance(merged[EXTRA], dict) else value
        elif key == EXTRA:
            merged |= {name: named for name, named in named_tokens(config).items() if name not in merged}
            merged[EXTRA] = [*(listed or ()), *map(_typed, field(specials, key, list, []))]
        elif key == ADDITIONAL:
            if listed is None or (isinstance(config.get(EXTRA), dict) and config[EXTRA]):
                merged[key] = list(map(_typed, field(specials, key, list, [])))
        elif key in ROLES or not isinstance(config.get(key), str):
            merged[key] = _typed(value)
    return merged


def _typed(token: Any) -> Any:
    """A token of `special_tokens_map.json`, as `tokenizer_config.json` has to write it."""
    return {**token, "special": True, "__type": "AddedToken"} if isinstance(token, dict) else token


def _extra_tokens_key(config: Mapping[str, Any]) -> str:
    """Which of the two names holds the list of special tokens that have no role."""
    extra = config.get(EXTRA)
    return EXTRA if isinstance(extra, list) and (extra or ADDITIONAL not in config) else ADDITIONAL


def _extra_tokens(config: dict[str, Any]) -> list[Any] | None:
    key = _extra_tokens_key(config)
    return field(config, key, list, []) if key in config else None


def _token(written: Any, has_role: bool = False) -> AddedToken:
    """A plain string is a special token. An object has flags, of which some may be left out."""
    if not isinstance(written, dict):
        return AddedToken(_NO_ID, token_text(written) or "", special=True)
    special = has_role or field(written, "special", bool, False)
    flags = {flag: field(written, flag, bool, flag == "normalized" and not special) for flag in FLAGS}
    return AddedToken(_NO_ID, field(written, "content", str), **flags | {"special": special})


def numbered_tokens(config: dict[str, Any]) -> dict[int, AddedToken]:
    """The tokens of `added_tokens_decoder`, by the id that it gives them."""
    entries = field(config, DECODER, dict, {})
    if bad := [number for number in entries if not number.isdecimal() or len(number) > 18]:
        raise FormatError(f"An added token's id is {bad[0]!r:.40}.")

    def token(number: str) -> AddedToken:
        entry = entries[number]  # There can be thousands, almost always written in full.
        if isinstance(entry, dict) and {key: type(value) for key, value in entry.items()} == _FULL_ENTRY:
            return AddedToken(_NO_ID, **entry)
        return _token(field(entries, number, dict))

    return {int(number): token(number) for number in entries}


def listed_tokens(
    listed: dict[str, Any], config: dict[str, Any], specials: dict[str, Any]
) -> dict[int, AddedToken]:
    """The tokens of `added_tokens.json`, by id. Those that the other two files name are special.

    transformers reads two things too late for them to count here: the objects in the config, and
    the map's `additional_special_tokens`.
    """

    def strings(value: Any) -> Any:
        if isinstance(value, list):
            return [token for token in value if isinstance(token, str)]
        return None if isinstance(value, dict) and "content" in value else value

    config = {key: strings(value) for key, value in config.items()}
    config = with_special_tokens_map(
        config, {key: value for key, value in specials.items() if key != ADDITIONAL}
    )
    extras = config.get(EXTRA) or config.get(ADDITIONAL)
    named = set(map(token_text, [*map(config.get, ROLES), *(extras if isinstance(extras, list) else ())]))
    return {
        field(listed, text, int): AddedToken(_NO_ID, text, text in named, normalized=text not in named)
        for text in listed
    }


def _tokens_with_roles(config: dict[str, Any], kind: TokenizerClass) -> Iterator[AddedToken]:
    given = {**kind.defaults, **config}
    for role in _ROLE_ORDER:
        written, default = given.get(role), kind.defaults.get(role)
        if isinstance(written, str) and isinstance(default, dict):  # The class sets this role's flags.
            written = default | {"content": written}
        yield _token(written, has_role=True)
    unset = {name: token for name, token in kind.defaults.items() if name not in config}
    for written in (named_tokens(unset) | named_tokens(config)).values():
        yield _token(written, has_role=True)


def extra_tokens(config: dict[str, Any], kind: TokenizerClass) -> list[Any]:
    """The special tokens that have no role, as a config writes them."""
    if (listed := _extra_tokens(config)) is not None:
        return listed
    return _sentinels(config) if "<extra_id_0>" in kind.extra_tokens else list(kind.extra_tokens)


def _sentinels(config: dict[str, Any]) -> list[str]:
    """T5's tokens for masked spans."""
    check_ids([count := field(config, "extra_ids", int, 100)])
    return [f"<extra_id_{number}>" for number in range(count)]


def sentinel_tokens(spec: Spec, config: dict[str, Any]) -> list[AddedToken]:
    """T5's class puts them after the pieces of a `.model`, the last first."""
    if any(token.endswith("<extra_id_0>") for token in spec.tokens.values()):
        return []
    return _with_ids(spec, list(map(_token, reversed(_sentinels(config)))))


def declared_tokens(
    spec: Spec, config: dict[str, Any], numbered: dict[int, AddedToken], kind: TokenizerClass
) -> list[AddedToken]:
    """The tokens to add to `spec`, or to replace in it, with the ids that they get."""
    own = {token.content: token for token in spec.added_tokens}
    tokens = [numbered[index] for index in sorted(numbered)]
    known = {token.content for token in tokens} | (set() if kind.rebuilds else own.keys())
    with_roles = list(_tokens_with_roles(config, kind))
    named = dict.fromkeys([*with_roles, *map(_token, extra_tokens(config, kind))])
    tokens += [token for token in named if token.content not in known]

    # A token that is named in two ways keeps its first place and its last flags. Once special, it stays so.
    # A role that only the class gives is left to `implied_specials`.
    by_config = {t.content for t in _tokens_with_roles(config, UNNAMED)}
    promoted = [token for token in with_roles if token.content in by_config or token.content not in own]
    specials = {token.content for token in (*promoted, *tokens, *own.values()) if token.special}
    wanted = {token.content: token for token in tokens if token.content}
    changed = [
        replace(token, special=text in specials)
        for text, token in wanted.items()
        if text not in own
        or vars(own[text]) != vars(token) | {"id": own[text].id, "special": text in specials}
    ]
    return _with_ids(spec, changed)


def implied_specials(spec: Spec, config: dict[str, Any], kind: TokenizerClass) -> list[str]:
    """The file's plain added tokens to which the class gives a role, such as Gemma 3's <mask>."""
    named = {token.content for token in _tokens_with_roles(config, kind)} if kind.rebuilds else ()
    return [token.content for token in spec.added_tokens if token.content in named and not token.special]


def with_extra_tokens(config: Mapping[str, Any], tokens: Sequence[str]) -> Mapping[str, Any]:
    """A config that also lists these special tokens."""
    if not config or not tokens:
        return config
    listed = extra_tokens(dict(config), class_of(config, {}))
    texts = set(map(token_text, listed))
    return {**config, _extra_tokens_key(config): [*listed, *(t for t in tokens if t not in texts)]}


def _with_ids(spec: Spec, tokens: list[AddedToken]) -> list[AddedToken]:
    if not tokens:
        return []
    ids = spec.ids_by_token()
    new = (token.content for token in tokens if token.content not in ids)
    ids |= {text: index for index, text in enumerate(new, spec.vocab_size)}
    return [replace(token, id=ids[token.content]) for token in tokens]
