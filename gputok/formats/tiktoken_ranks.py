"""tiktoken's rank files: a line for each token, its bytes in base64 and then its rank."""

import base64
import binascii
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gputok.errors import FormatError, UnsupportedError
from gputok.formats.checks import BOM, check_ids, check_texts, reject_stand_ins
from gputok.formats.format import ModelOnlyFormat
from gputok.formats.hf_steps import read_parts
from gputok.formats.merges import merges_by_splitting
from gputok.spec import (
    PREFIX_SPACE,
    AddedToken,
    BpeModel,
    ByteChars,
    DecoderStep,
    Pattern,
    Source,
    Spec,
    Split,
)
from gputok.unicode.byte_chars import BYTE_CHARS, bytes_to_chars

# Of two tokens with one role, the later wins.
_ROLES = {"<|end_of_text|>": "eos_token", "<|endoftext|>": "eos_token", "<|begin_of_text|>": "bos_token"}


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


class Ranks(ModelOnlyFormat):
    file_name, can_end_early = "tokenizer.tiktoken", True

    def read_model(self, source: Source) -> Spec:
        return spec_of_ranks(read_ranks(source.data), source.pattern, {}, source)

    def own_tokens(self, source: Source) -> Mapping[str, int]:
        """The special tokens that the file itself holds."""
        return {}

    def write_model(self, spec: Spec) -> Source:
        own = self.own_tokens(spec.source)
        added = [token for token in spec.added_tokens if token.content not in own or not token.special]
        return replace(
            spec.source,
            special_tokens={token.content: token.id for token in added},
            plain_tokens=[token.content for token in added if not token.special],
            add_prefix_space=bool(spec.add_prefix_space),
        )

    def with_tokens(self, spec: Spec, tokens: Sequence[AddedToken]) -> Spec:
        """tiktoken's tokens have no flags."""
        added = {token.content: token for token in spec.added_tokens}
        added |= {token.content: AddedToken(token.id, token.content, token.special) for token in tokens}
        return self.with_steps(_with_added(spec, tuple(added.values())))

    def with_prefix_space(self, spec: Spec, wanted: bool) -> Spec:
        splitters = spec.pre_tokenizers[bool(spec.add_prefix_space) :]
        return spec.changed(add_prefix_space=wanted, pre_tokenizers=(PREFIX_SPACE,) * wanted + splitters)

    def with_steps(self, spec: Spec) -> Spec:
        steps = read_parts({name: part for name, part in spec.parts.items() if name != "post_processor"})
        if "pre_tokenizers" in steps:  # Ranks are of bytes, however the text is split.
            splitters = (PREFIX_SPACE,) * bool(spec.add_prefix_space) + steps["pre_tokenizers"]
            steps["pre_tokenizers"] = splitters if ByteChars() in splitters else (*splitters, ByteChars())
        return spec.changed(**steps)


def spec_of_ranks(ranks: Mapping[bytes, int], pattern: str, own: Mapping[str, int], source: Source) -> Spec:
    """`own` are the file's special tokens, which come before the source's."""
    vocab, added = (
        {bytes_to_chars(token): rank for token, rank in ranks.items()},
        {**own, **source.special_tokens},
    )
    check_texts(vocab)
    check_ids(vocab.values())
    tokens = {rank: token for token, rank in vocab.items()}
    if len(tokens) < len(vocab):
        raise FormatError("Two tokens have the same rank, so the file is corrupt or truncated.")
    if missing := [byte for byte, char in enumerate(BYTE_CHARS) if char not in vocab]:
        raise UnsupportedError(f"The ranks lack the byte {missing[0]:#04x}: is the file truncated?")
    prefix = (PREFIX_SPACE,) if source.add_prefix_space else ()
    spec = Spec(
        tokens=tokens,
        model=BpeModel(vocab, merges_by_splitting(vocab, vocab), ignore_merges=True),
        pre_tokenizers=(*prefix, Split(Pattern(pattern, "tiktoken"), "removed", invert=True), ByteChars()),
        matches_special_tokens=False,
        add_prefix_space=source.add_prefix_space,
    )
    return _with_added(
        spec, tuple(AddedToken(index, name, name not in source.plain_tokens) for name, index in added.items())
    )


def _with_added(spec: Spec, tokens: tuple[AddedToken, ...]) -> Spec:
    """With these added tokens, and the decoder and roles that follow from them."""
    names, vocab = [token.content for token in tokens], spec.model.vocab
    check_texts(names)
    check_ids(token.id for token in tokens)
    if mistakable := [name for name in names if name in vocab and not name.isascii()]:
        raise UnsupportedError(f"{mistakable[0]!r} cannot be added: it spells another token's bytes.")
    roles = {role: name for name, role in _ROLES.items() if name in names}
    return spec.changed(
        added_tokens=tokens,
        decoder=(DecoderStep("byte_level", (frozenset(name for name in names if name not in vocab),)),),
        roles=tuple((roles | dict(spec.roles)).items()),
    )
