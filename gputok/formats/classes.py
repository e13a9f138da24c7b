"""What transformers keeps in its tokenizer classes rather than in any file, and which class a folder gets.

The facts are frozen in a table that `generate.py` makes, so reading a folder does not need transformers.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

TABLE = "data/tokenizer_classes.json"


class TokenizerClass(NamedTuple):
    name: str
    defaults: Mapping[str, Any] = {}  # What it assumes where the config is silent, as a config says it.
    extra_tokens: Sequence[Any] = ()  # Its special tokens without a role, if the config lists none.
    rebuilds: bool = False  # It takes only the vocabulary from a tokenizer.json.
    sets_template: bool = False  # `add_bos_token` and `add_eos_token` do nothing to it.
    is_python: bool = False  # Its rules are Python code.


# It takes a tokenizer.json as it is. transformers also uses it for a name that it does not know.
GENERIC = TokenizerClass("PreTrainedTokenizerFast", {"model_input_names": ["input_ids", "attention_mask"]})
_GENERIC_NAMES = "", "PreTrainedTokenizer", "TokenizersBackend", "PythonBackend"
UNNAMED = TokenizerClass("")  # Nothing in the folder says what it holds.


@functools.cache
def _table() -> dict[str, Any]:
    return dict(json.loads(resources.files("gputok").joinpath(TABLE).read_bytes()))


def class_named(name: str) -> TokenizerClass:
    facts = _table()["classes"].get(name := name.removesuffix("Fast"))
    return GENERIC if facts is None else TokenizerClass(name, **facts)


def named_class(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    return str(config.get("tokenizer_class") or model_config.get("tokenizer_class") or "")


def remote_classes(config: Mapping[str, Any]) -> list[str]:
    """The tokenizer classes in the repository's own code, each as "module.Class"."""
    modules = config.get("auto_map")
    named = modules.get("AutoTokenizer") if isinstance(modules, dict) else modules
    return [str(name) for name in (named if isinstance(named, list) else [named]) if name]


def is_known(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> bool:
    """False if the folder names a class that is not one of transformers' own."""
    name = named_class(config, model_config).removesuffix("Fast")
    return not remote_classes(config) and (name in _GENERIC_NAMES or name in _table()["classes"])


def class_of(
    config: Mapping[str, Any], model_config: Mapping[str, Any], byte_level: bool = False
) -> TokenizerClass:
    """The class that `AutoTokenizer` picks: the one named, unless the model's type overrules it."""
    name, model_type = named_class(config, model_config), str(model_config.get("model_type") or "")
    registered = _table()["model_types"].get(model_type)
    if not name:
        return class_named(registered or "") if model_type else UNNAMED
    if not remote_classes(config):
        if registered and (registered == GENERIC.name or model_type in _table()["overruling_model_types"]):
            return class_named(registered)
        if byte_level and class_named(name).name == "LlamaTokenizer":  # A common mistake in configs.
            return GENERIC
    return class_named(name)


def family_of(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    """The named class, or else the model's type, in one spelling: "xlmroberta"."""
    name = (named_class(config, model_config) or str(model_config.get("model_type") or "")).lower()
    return name.removesuffix("fast").removesuffix("tokenizer").replace("-", "").replace("_", "")
