"""Kimi's folders: tiktoken's ranks in `tiktoken.model`, and a Python class whose facts are here.

| the ranks | 256 reserved ids, which the config's `added_tokens_decoder` may name |
"""

from collections.abc import Mapping
from typing import Any

from gputok.errors import FormatError
from gputok.formats.classes import TokenizerClass, remote_classes
from gputok.formats.tiktoken_ranks import Ranks
from gputok.spec import AddedToken, RowCuts, Source, Spec

# Han is set apart. Otherwise words, with their case, are as in o200k.
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CLASS = TokenizerClass(
    "TikTokenTokenizer",
    {"bos_token": "[BOS]", "eos_token": "[EOS]", "model_input_names": ["input_ids", "attention_mask"]},
    sets_template=True,  # It has none, whatever the config says.
)
_MODULES = "tokenization_kimi", "tokenization_moonshot"
_RESERVED = 256


class Kimi(Ranks):
    file_name = "tiktoken.model"

    def read_model(self, source: Source) -> Spec:
        cuts = RowCuts(every=400_000, longest_run=25_000)
        return super().read_model(source).changed(row_cuts=cuts, matches_special_tokens=True)


def is_kimi(config: Mapping[str, Any]) -> bool:
    """Other models have a class of the same name, with other rules, so the module's name decides."""
    if not (classes := remote_classes(config)):
        return config.get("tokenizer_class") == CLASS.name
    return all(name.rpartition("--")[2] in [f"{m}.{CLASS.name}" for m in _MODULES] for name in classes)


def reserved_tokens(first: int, named: Mapping[int, AddedToken]) -> list[AddedToken]:
    """`first` is the number of ranks, and `named` has the config's tokens by id."""
    end = first + _RESERVED
    last = end + sum(index >= end for index in named)  # Tokens that were added later follow with no gap.
    if misplaced := [index for index in named if not first <= index < last]:
        raise FormatError(
            f"The id {misplaced[0]} does not follow {first:,} ranks: is {Kimi.file_name} truncated?"
        )
    if len({token.content for token in named.values()} - {""}) < len(named):
        raise FormatError("An added token is empty or repeated.")
    return [
        AddedToken(index, named[index].content, named[index].special)
        if index in named
        else AddedToken(index, f"<|reserved_token_{index}|>", special=True)
        for index in range(first, end)
    ]
