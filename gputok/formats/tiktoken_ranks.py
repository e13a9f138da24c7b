"""tiktoken's rank files: a line for each token, its bytes in base64 and then its rank."""

import base64
import binascii
import re
from collections.abc import Collection, Mapping

from gputok import spec
from gputok.errors import FormatError, UnsupportedError
from gputok.formats.checks import BOM, check_ids, check_texts, reject_stand_ins
from gputok.formats.splits import merges_by_splitting
from gputok.spec import AddedToken, DecoderStep, Pattern, Spec
from gputok.unicode.byte_chars import BYTE_CHARS, bytes_to_chars


def is_rank_file(data: bytes) -> bool:
    return bool(re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", data[:200].removeprefix(BOM)))


def write_ranks(ranks: Mapping[bytes, int]) -> bytes:
    ordered = sorted(ranks.items(), key=lambda item: item[1])
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ordered)


def read_ranks(data: bytes) -> dict[bytes, int]:
    reject_stand_ins(data)
    ranks = {}
    for number, line in enumerate(data.removeprefix(BOM).splitlines(), 1):
        try:
            if fields := line.split():
                token, rank = fields
                ranks[b"" if token == b"=" else binascii.a2b_base64(token, strict_mode=True)] = int(rank)
        except ValueError:
            raise FormatError(
                f"Line {number} is not a base64 token and a rank, so the file is corrupt or truncated."
            ) from None
    return ranks


def spec_of_ranks(
    ranks: Mapping[bytes, int],
    pattern: str,
    special_tokens: Mapping[str, int],
    plain_tokens: Collection[str],
    add_prefix_space: bool,
) -> Spec:
    vocab = {bytes_to_chars(token): rank for token, rank in ranks.items()}
    check_texts([*vocab, *special_tokens])
    check_ids([*vocab.values(), *special_tokens.values()])
    tokens = {rank: token for token, rank in vocab.items()}
    if len(tokens) < len(vocab):
        raise FormatError("Two tokens have the same rank, so the file is corrupt or truncated.")
    if missing := [byte for byte, char in enumerate(BYTE_CHARS) if char not in vocab]:
        raise UnsupportedError(f"The ranks lack the byte {missing[0]:#04x}: is the file truncated?")
    if mistakable := [name for name in special_tokens if name in vocab and not name.isascii()]:
        raise UnsupportedError(f"{mistakable[0]!r} cannot be added: it spells another token's bytes.")
    prefix = (spec.PREFIX_SPACE,) if add_prefix_space else ()
    ends = [name for name in ("<|endoftext|>", "<|end_of_text|>") if name in special_tokens]
    roles = [("eos_token", name) for name in ends[:1]]
    roles += [("bos_token", name) for name in ["<|begin_of_text|>"] if name in special_tokens]
    return Spec(
        tokens=tokens,
        model=spec.BpeModel(vocab, merges_by_splitting(vocab, vocab), ignore_merges=True),
        pre_tokenizers=(
            *prefix,
            spec.Split(Pattern(pattern, "tiktoken"), "removed", invert=True),
            spec.ByteChars(),
        ),
        added_tokens=tuple(
            AddedToken(index, name, special=name not in plain_tokens)
            for name, index in special_tokens.items()
        ),
        decoder=(DecoderStep("byte_level", (frozenset(special_tokens) - vocab.keys(),)),),
        matches_special_tokens=False,
        roles=tuple(roles),
    )
