"""What Mistral's folders need beyond their files, as transformers and mistral-common know it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gputok.formats import edits
from gputok.formats.classes import TokenizerClass
from gputok.spec import Spec

CLASS = TokenizerClass("", {"padding_side": "left"})  # For a folder with only a tekken.json.
FIX_REGEX = "fix_mistral_regex"
# The pattern of tekken.json. Some `tokenizer.json` files were converted from it with another.
_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MODEL_TYPES = None, "mistral", "mistral3", "ministral", "pixtral", "voxtral"
_LARGEST_UNAFFECTED = 100_000  # Tokens.


def newest_models(names: Iterable[str]) -> list[str]:
    """Those of the names that are like "tokenizer.model.v3", the highest version first."""
    versions = {
        name: int(found[1]) for name in names if (found := re.search(r"\.model\.v(\d+)(m\d+)?$", name))
    }
    return sorted(versions, key=versions.__getitem__, reverse=True)


def with_fixed_regex(spec: Spec, model_config: Mapping[str, Any]) -> Spec:
    """What `fix_mistral_regex` does. Like transformers, it leaves alone a file that cannot have the fault."""
    major = str(model_config.get("transformers_version") or 0).partition(".")[0]
    is_old_mistral = model_config.get("model_type") in _MODEL_TYPES and major.isdecimal() and int(major) < 5
    old = spec.parts.get("pre_tokenizer")
    if not (is_old_mistral and old and spec.vocab_size > _LARGEST_UNAFFECTED):
        return spec
    if old["type"] == "Sequence":
        rest = old["pretokenizers"][1:]
    elif old["type"] == "Metaspace":
        rest = [{"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}]
    else:
        rest = [old]
    split = {"type": "Split", "pattern": {"Regex": _PATTERN}, "behavior": "Isolated", "invert": False}
    return edits.with_parts(spec, {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, *rest]}})
