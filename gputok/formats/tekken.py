"""Mistral's `tekken.json`, as mistral-common reads it: tiktoken's ranks, after a block of special tokens.

| special tokens, then fillers: default_num_special_tokens | the first ranks, up to default_vocab_size |
"""

import binascii
import re
from collections.abc import Mapping
from typing import Any

from gputok.errors import FormatError
from gputok.formats.checks import check_ids, field, parse_json
from gputok.formats.tiktoken_ranks import Ranks, spec_of_ranks
from gputok.spec import Source, Spec

# Files up to version 7 need not list their special tokens, and then have these.
_LAST_VERSION_WITHOUT_A_LIST = 7
_UNLISTED = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def is_tekken(data: bytes) -> bool:
    """For JSON: whether it has a tekken file's keys. A vocabulary's keys never have string values."""
    return b'"default_num_special_tokens"' in data and bool(re.search(rb'"token_bytes"\s*:\s*"', data))


class Tekken(Ranks):
    file_name, can_end_early = "tekken.json", False

    def read_model(self, source: Source) -> Spec:
        ranks, pattern, specials = tekken_parts(source.data)
        roles = tuple((role, text) for role, text in _ROLES.items() if text in specials)
        return spec_of_ranks(ranks, pattern, specials, source).changed(roles=roles)

    def own_tokens(self, source: Source) -> Mapping[str, int]:
        return tekken_parts(source.data)[2]


def tekken_parts(data: bytes) -> tuple[dict[bytes, int], str, dict[str, int]]:
    """Each ordinary token's id, the split pattern, and each special token's id."""
    root = parse_json(data)
    config, entries = field(root, "config", dict), field(root, "vocab", list)
    size, reserved = (
        field(config, "default_vocab_size", int),
        field(config, "default_num_special_tokens", int),
    )
    check_ids([size])
    if not reserved <= size <= reserved + len(entries):
        raise FormatError(f"default_vocab_size is {size:,}, which does not fit its {len(entries):,} tokens.")
    try:
        ranks = {
            binascii.a2b_base64(entry["token_bytes"], strict_mode=True): reserved + entry["rank"]
            for entry in entries[: size - reserved]
        }
    except (KeyError, TypeError, ValueError):
        raise FormatError('Each token in "vocab" needs a "rank", and "token_bytes" in base64.') from None
    if list(ranks.values()) != list(range(reserved, size)):
        raise FormatError('A token in "vocab" is repeated, or the ranks do not count up from 0.')
    return ranks, field(config, "pattern", str), _special_tokens(root, reserved)


def _special_tokens(root: dict[str, Any], count: int) -> dict[str, int]:
    if (entries := field(root, "special_tokens", list, None)) is not None:
        if [field(entry, "rank", int) for entry in entries] != list(range(len(entries))):
            raise FormatError('The ranks in "special_tokens" do not count up from 0.')
        names = [field(entry, "token_str", str) for entry in entries]
    elif (version := field(root["config"], "version", str)) in (
        f"v{number}" for number in range(1, _LAST_VERSION_WITHOUT_A_LIST + 1)
    ):
        names = _UNLISTED.split()
    else:
        raise FormatError(f'A tekken file of version {version!r:.40} must list its "special_tokens".')
    names += [f"<SPECIAL_{index}>" for index in range(len(names), count)]
    specials = {name: index for index, name in enumerate(names)}
    if len(specials) != len(names) or len(names) != count or "" in specials:
        raise FormatError(
            "A special token is empty or repeated, or there are more than default_num_special_tokens."
        )
    return specials
