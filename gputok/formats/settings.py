"""What can be assigned on a tokenizer, and how transformers' config files say it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from gputok.errors import FormatError
from gputok.formats.checks import check_texts, field

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "cls", "sep", "mask"))
_UNLIMITED = 10**15  # transformers writes 1e30 for "no limit".
# Jinja text, several such texts by name, or a function that returns a conversation's parts.
ChatTemplate: TypeAlias = str | dict[str, str] | Callable[..., Iterable[Any]]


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
    uses_type_ids: bool | None = None  # None: if the template for pairs has more than one type.
    split_special_tokens: bool | None = None  # None: as the reference does.
    clean_up_tokenization_spaces: bool = False  # Only `as_transformers` acts on this.
    named_tokens: dict[str, str] | None = None  # Beyond ROLES, such as `image_token`, for chat templates.
    # The added tokens that structure a chat, beside the special ones. None: those that the template spells.
    chat_control_tokens: list[str] | None = None
    sanitize_control_tokens: bool | None = None  # The config's default for `as_transformers`.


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
