"""Writes `data/tokenizer_classes.json` from the installed transformers.

    python -m gputok.formats.generate

`classes.py` says what the table holds.
"""

import inspect
import json
from pathlib import Path
from typing import Any

from gputok.formats.classes import GENERIC, TABLE
from gputok.formats.hf_json import FLAGS
from gputok.formats.settings import ROLES


def _written(token: Any) -> str | dict[str, Any]:
    """A token as a config would write it."""
    if isinstance(token, str):
        return token
    return {"content": token.content, **{flag: getattr(token, flag) for flag in FLAGS}}


def _describe(kind: Any) -> dict[str, Any]:
    defaults = {"padding_side": kind.padding_side, "model_input_names": kind.model_input_names}
    facts = {"rebuilds": "__init__" in vars(kind), "sets_template": True}
    try:
        plain = kind()
    except (ValueError, TypeError, ImportError):  # It cannot be made without files or another package.
        parameters = inspect.signature(kind).parameters
        named = {role: parameters[role].default for role in ROLES if role in parameters}
        return facts | {"defaults": defaults | named}
    defaults |= {"padding_side": plain.padding_side}
    defaults |= {role: _written(token) for role, token in plain._special_tokens_map.items() if token}
    ending = {"eos_token": plain.eos_token or "</s>"}
    made = [kind(add_eos_token=adds, **ending).backend_tokenizer.encode("").ids for adds in (False, True)]
    extra_tokens = list(map(_written, plain._extra_special_tokens))
    return facts | {"defaults": defaults, "extra_tokens": extra_tokens, "sets_template": made[0] == made[1]}


def make_table() -> dict[str, Any]:
    import transformers
    from transformers.models.auto import tokenization_auto as auto

    classes = {}
    for name in dir(transformers):
        kind = auto.tokenizer_class_from_name(name) if name.endswith("Tokenizer") else None
        if not isinstance(kind, type) or name == "PreTrainedTokenizer":
            continue
        if issubclass(kind, transformers.TokenizersBackend):
            classes[name] = _describe(kind)
        elif issubclass(kind, transformers.PreTrainedTokenizerBase):
            classes[name] = {"is_python": True}
    model_types = {
        model_type: name if name in classes else GENERIC.name
        for model_type, name in auto.TOKENIZER_MAPPING_NAMES.items()
        if name
    }
    return {
        "made_by": f"python -m gputok.formats.generate, from transformers {transformers.__version__}",
        "classes": classes,
        "model_types": model_types,
        "overruling_model_types": sorted(auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS),
    }


if __name__ == "__main__":
    (Path(__file__).parents[1] / TABLE).write_text(json.dumps(make_table(), separators=(",", ":")) + "\n")
