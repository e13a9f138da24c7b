"""What can be assigned on a tokenizer, and how transformers' config files say it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypedDict

from gputok.errors import FormatError, InvalidTypeError, InvalidValueError, check_choice, check_count
from gputok.formats.checks import check_texts, field
from gputok.spec import Spec

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "cls", "sep", "mask"))
_UNLIMITED = 10**15  # transformers writes 1e30 for "no limit".
# Jinja text, several such texts by name, or a function that returns a conversation's parts.
ChatTemplate: TypeAlias = str | Mapping[str, str] | Callable[..., Iterable[object]]
IdFinder: TypeAlias = Callable[[str | None], int | None]


class Settings(NamedTuple):
    bos_token: str | None = None
    eos_token: str | None = None
    unk_token: str | None = None
    pad_token: str | None = None
    cls_token: str | None = None
    sep_token: str | None = None
    mask_token: str | None = None
    padding_side: str = "right"
    truncation_side: str = "right"
    model_max_length: int | None = None
    chat_template: ChatTemplate | None = None
    uses_type_ids: bool | None = None  # None: if pairs are framed as BERT frames them.
    split_special_tokens: bool | None = None  # None: as the reference does.
    clean_up_tokenization_spaces: bool = False  # Only `as_transformers` acts on this.
    named_tokens: dict[str, str] | None = None  # Beyond ROLES, such as `image_token`, for chat templates.
    # The added tokens that structure a chat, beside the special ones. None: those that the template spells.
    chat_control_tokens: list[str] | None = None
    sanitize_control_tokens: bool | None = None  # The config's default for `as_transformers`.


class Assignable(TypedDict, total=False):
    """The attributes of a tokenizer that can be assigned. Every loader takes them as keywords."""

    bos_token: str | None
    eos_token: str | None
    unk_token: str | None
    pad_token: str | None
    cls_token: str | None
    sep_token: str | None
    mask_token: str | None
    bos_token_id: int | None
    eos_token_id: int | None
    unk_token_id: int | None
    pad_token_id: int | None
    cls_token_id: int | None
    sep_token_id: int | None
    mask_token_id: int | None
    padding_side: str
    truncation_side: str
    model_max_length: int | None
    chat_template: ChatTemplate | None
    chat_control_tokens: list[str] | None


class LoaderOptions(Assignable, total=False):
    add_prefix_space: bool | None


def assigned(settings: Settings, name: str, value: Any, spec: Spec, id_of: IdFinder) -> Settings:
    """The settings once one of the `Assignable` attributes has a new value, which is checked."""
    if name.endswith("_side"):
        check_choice(name, value, "right", "left")
    elif value is None or (name == "chat_template" and callable(value)):
        pass
    elif name == "model_max_length":
        value = check_count(name, value, least=1)
    elif name == "chat_control_tokens":
        if not isinstance(value, list | tuple) or not all(isinstance(token, str) for token in value):
            raise InvalidTypeError(f"{name} must be a list of strings, not {value!r:.60}.")
        value = list(value)
    elif name.endswith("_id"):
        index = check_count(name, value)
        value = {known: token for token, known in spec.ids_by_token().items()}.get(index)
        if value is None:
            raise InvalidValueError(f"{name}={index} is not in this vocabulary of size {spec.vocab_size}.")
    elif name == "chat_template" and isinstance(value, Mapping):
        if not all(isinstance(text, str) for text in (*value, *value.values())):
            raise InvalidTypeError("Named chat templates, and their names, must be strings.")
        value = dict(value)
    elif not isinstance(value, str):
        others = ", a dict of strings or a function" * (name == "chat_template")
        raise InvalidTypeError(f"{name} must be a string{others}, not {type(value).__name__}.")
    elif name in ROLES and id_of(value) is None:
        raise InvalidValueError(
            f"{value!r} is not in the vocabulary. Add it first: "
            f"tok = tok.with_tokens([{value!r}], special=True)."
        )
    return settings._replace(**{name.removesuffix("_id"): value})


def settled(settings: Settings, spec: Spec, id_of: IdFinder, default_roles: Mapping[str, str]) -> Settings:
    """With nothing left open. A role with no token in the vocabulary gets its default, if it has one."""
    roles: dict[str, Any] = {
        role: default_roles.get(role) for role in ROLES if id_of(getattr(settings, role)) is None
    }
    uses_type_ids = _is_framed_like_bert(spec) if settings.uses_type_ids is None else settings.uses_type_ids
    return settings._replace(**roles, uses_type_ids=uses_type_ids)


def _is_framed_like_bert(spec: Spec) -> bool:
    slots = spec.templates.pair
    separated = len(slots) == 5 and slots[0].id != slots[2].id == slots[4].id >= 0
    return separated and any(slot.type_id for slot in slots)


class Loaded(NamedTuple):
    """What every loader makes."""

    spec: Spec
    settings: Settings = Settings()
    default_roles: Mapping[str, str] | None = None  # For the roles that are left open. None: the spec's.


def token_text(value: Any) -> str | None:
    """A special token is written as a string, or as an object with its content."""
    return (
        field(value, "content", str)
        if isinstance(value, dict)
        else field({"token": value}, "token", str, None)
    )


def named_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """The special tokens whose role is not in ROLES, such as `image_token`, in transformers' order."""
    named = {
        name: token
        for name, token in config.items()
        if name.endswith("_token") and name not in (*ROLES, "use_auth_token")
    }
    objects = {name: token for name, token in named.items() if isinstance(token, dict)}
    strings = {name: token for name, token in named.items() if isinstance(token, str)}
    extras, saved = config.get("extra_special_tokens"), config.get("model_specific_special_tokens")
    strings |= extras if isinstance(extras, dict) else {}
    return objects | (strings or (saved if isinstance(saved, dict) else {}))


def settings_from(config: dict[str, Any]) -> Settings:
    length_key = "model_max_length" if "model_max_length" in config else "max_len"
    longest = field(config, length_key, int | float, _UNLIMITED)
    inputs = field(config, "model_input_names", list, None)
    template = config.get("chat_template")
    template = template if callable(template) else field(config, "chat_template", str | list | dict, None)
    control = field(config, "chat_control_tokens", list | tuple, None)
    check_texts(control or ())
    if isinstance(template, list):
        template = {field(entry, "name", str): field(entry, "template", str) for entry in template}
    sides = {name: field(config, name, str, "right") for name in ("padding_side", "truncation_side")}
    if not set(sides.values()) <= {"left", "right"}:
        raise FormatError(f'A side must be "left" or "right": {sides}.')
    roles: dict[str, Any] = {role: token_text(config.get(role)) for role in ROLES}
    named = {name: text for name, token in named_tokens(config).items() if (text := token_text(token))}
    roles |= {role: named.pop(role) for role in ROLES if role in named}
    return Settings(
        named_tokens=named or None,
        **roles,
        **sides,
        model_max_length=int(longest) if 0 < longest < _UNLIMITED else None,
        chat_template=template,
        uses_type_ids=None if inputs is None else "token_type_ids" in inputs,
        split_special_tokens=field(config, "split_special_tokens", bool, False) or None,
        clean_up_tokenization_spaces=field(config, "clean_up_tokenization_spaces", bool, False),
        chat_control_tokens=None if control is None else list(control),
        sanitize_control_tokens=field(config, "sanitize_control_tokens", bool, False) or None,
    )


def config_of(settings: Settings) -> dict[str, Any]:
    """The inverse of `settings_from`."""
    config = {name: value for name, value in settings._asdict().items() if value is not None or name in ROLES}
    if isinstance(template := settings.chat_template, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    config |= config.pop("named_tokens", {})
    types = ["token_type_ids"] if config.pop("uses_type_ids", None) else []
    return config | {"model_input_names": ["input_ids", *types, "attention_mask"]}
