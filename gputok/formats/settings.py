"""What can be assigned on a tokenizer, and how transformers' config files say it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gputok.errors import FormatError
from gputok.formats.checks import field

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "cls", "sep", "mask"))
_UNLIMITED = 10**15  # transformers writes 1e30 for "no limit".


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
    chat_template: str | dict[str, str] | None = None
    uses_type_ids: bool | None = None  # None: if the template for pairs has more than one type.
    split_special_tokens: bool | None = None  # None: as the reference does.
    clean_up_tokenization_spaces: bool = False  # Only `as_transformers` acts on this.
    named_tokens: dict[str, str] | None = None  # Beyond ROLES, such as `image_token`, for chat templates.


def _roles(tokens: str, *roles: str) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in zip(roles, tokens.split())}


_BERT = _roles("[UNK] [PAD] [CLS] [SEP] [MASK]", "unk", "pad", "cls", "sep", "mask")
_GPT2 = _roles("<|endoftext|> " * 3, "bos", "eos", "unk") | {"uses_type_ids": False}
_ROBERTA = _roles("<s> </s> <unk> <pad> <s> </s> <mask>", "bos", "eos", "unk", "pad", "cls", "sep", "mask")
_LLAMA = _roles("<s> </s> <unk>", "bos", "eos", "unk") | {"padding_side": "left", "add_bos_token": True}
_T5 = _roles("</s> <unk> <pad>", "eos", "unk", "pad") | {"add_eos_token": True}

# What transformers keeps in its classes rather than in any file.
_FAMILIES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("bert", "electra", "mobilebert", "convbert"), _BERT | {"uses_type_ids": True}),
    "distilbert": _BERT,
    **{family: {"uses_type_ids": True} for family in ("albert", "deberta", "debertav2", "xlnet")},
    **dict.fromkeys(("gpt2", "gptneo", "gptj", "gptneox", "codegen"), _GPT2),
    **dict.fromkeys(("roberta", "xlmroberta", "bart", "longformer", "camembert"), _ROBERTA),
    **dict.fromkeys(("llama", "codellama", "mistral", "mixtral"), _LLAMA),
    **dict.fromkeys(("t5", "mt5"), _T5),
    "gemma": _roles("<bos> <eos> <unk> <pad>", "bos", "eos", "unk", "pad") | {"padding_side": "left"},
    "clip": _roles("<|startoftext|>" + " <|endoftext|>" * 3, "bos", "eos", "unk", "pad"),
}


def family_of(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    names = (
        config.get("tokenizer_class"),
        model_config.get("tokenizer_class"),
        model_config.get("model_type"),
    )
    name = str(next(filter(None, names), "")).lower()
    return name.removesuffix("fast").removesuffix("tokenizer").replace("-", "").replace("_", "")


def with_family_defaults(config: Mapping[str, Any], family: str) -> dict[str, Any]:
    """A model that is known to be of no listed family gets no type ids, as in transformers."""
    return {"uses_type_ids": False if family else None, **_FAMILIES.get(family, {}), **config}


def token_text(value: Any) -> str | None:
    """A special token is written as a string, or as an object with its content."""
    return (
        field(value, "content", str)
        if isinstance(value, dict)
        else field({"token": value}, "token", str, None)
    )


def settings_from(config: dict[str, Any]) -> Settings:
    longest = field(config, "model_max_length", int | float, _UNLIMITED)
    inputs = field(config, "model_input_names", list, None)
    template = field(config, "chat_template", str | list | dict, None)
    if isinstance(template, list):
        template = {field(entry, "name", str): field(entry, "template", str) for entry in template}
    sides = {name: field(config, name, str, "right") for name in ("padding_side", "truncation_side")}
    if not set(sides.values()) <= {"left", "right"}:
        raise FormatError(f'A side must be "left" or "right": {sides}.')
    roles: dict[str, Any] = {role: token_text(config.get(role)) for role in ROLES}
    extras = config.get("extra_special_tokens")
    named = {
        name: str(token_text(token))
        for name, token in (config | (extras if isinstance(extras, dict) else {})).items()
        if name.endswith("_token")
        and name not in (*ROLES, "use_auth_token")
        and isinstance(token, str | dict)
    }
    return Settings(
        named_tokens=named or None,
        **roles,
        **sides,
        model_max_length=int(longest) if 0 < longest < _UNLIMITED else None,
        chat_template=template,
        uses_type_ids=config.get("uses_type_ids") if inputs is None else "token_type_ids" in inputs,
        split_special_tokens=field(config, "split_special_tokens", bool, False) or None,
        clean_up_tokenization_spaces=field(config, "clean_up_tokenization_spaces", bool, False),
    )


def config_of(settings: Settings) -> dict[str, Any]:
    """The inverse of `settings_from`."""
    config = {name: value for name, value in settings._asdict().items() if value is not None or name in ROLES}
    if isinstance(template := settings.chat_template, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    config |= config.pop("named_tokens", {})
    types = ["token_type_ids"] if config.pop("uses_type_ids", None) else []
    return config | {"model_input_names": ["input_ids", *types, "attention_mask"]}
