"""The two kinds of decoder.

Each can decode token strings all at once, and has incremental steps for a stream.
"""

import codecs
import re
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypeAlias

from gputok.backends.trace import normalize_all
from gputok.compile.steps import stages_for
from gputok.decoders import steps
from gputok.decoders.incremental import Advanced, Denormalizer, IncrementalStep, incremental_steps
from gputok.errors import IncompleteSequenceError, InvalidTypeError, UnsupportedError, check_choice
from gputok.normalized import NormalizedString
from gputok.patterns.automaton import compile_pattern
from gputok.spec import WORD_MARK, DecoderStep, Pattern, PieceDecoder

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class ChainParts(NamedTuple):
    """A chain of steps, as a table of tokens sees it."""

    singly: list[DecoderStep]  # The first steps, which change each token by itself.
    join: DecoderStep | None  # The step that then joins a row's bytes, unless another comes between.
    left: list[DecoderStep]


def _parts_of(chain: Sequence[DecoderStep]) -> ChainParts:
    singly = list(takewhile(lambda step: step.name in steps.TOKENWISE, chain))
    join, *rest = *chain[len(singly) :], DecoderStep("fuse")
    if join.name in ("fuse", "byte_level") or (join.name, rest[0].name) == ("byte_fallback", "fuse"):
        return ChainParts(singly, join, [step for step in rest if step.name != "fuse"])
    return ChainParts(singly, None, list(chain[len(singly) :]))


class StepChain:
    """tokenizers' decoders."""

    control_ids: frozenset[int] = frozenset()

    def __init__(self, chain: Sequence[DecoderStep]) -> None:
        for name, arguments in chain:
            if name == "replace" and isinstance(pattern := arguments[0], Pattern):
                if not pattern.source:
                    raise UnsupportedError("A Replace decoder with an empty pattern.")
                compile_pattern(pattern, "find")
        self.chain, self.parts = chain, _parts_of(chain)

    def decode_tokens(self, tokens: list[str], errors: str) -> str:
        return steps.run_chain(self.chain, tokens, errors)

    def incremental_steps(self) -> list[IncrementalStep[Any]]:
        return incremental_steps(self.chain)

    def token_bytes(self, tokens: list[str]) -> list[bytes]:
        """What each token gives in the middle of a text. Until the end, a stray byte is a surrogate."""
        is_fused = False
        for name, arguments in self.chain:
            if name in steps.TOKENWISE and not is_fused:
                tokens = steps.TOKENWISE[name](tokens, False, False, *arguments)
            elif name in steps.TOKENWISE and name != "strip":
                tokens = _inside_text(DecoderStep(name, arguments), tokens)
            elif name not in ("fuse", "strip"):
                step = steps.JOINING[name]
                tokens = ["".join(step([token], "surrogateescape", *arguments)) for token in tokens]
            is_fused |= name in ("fuse", "byte_level")
        return [token.encode(errors="surrogateescape") for token in tokens]

    def plain_texts(self, tokens: list[str]) -> list[str]:
        """What each token gives in a stream at rest, if it leaves the stream at rest; or else nothing."""
        singly, join, left = self.parts
        strips_start_only = all(name == "strip" and not arguments[2] for name, arguments in left)
        if not (join and strips_start_only) or "word_suffix" in dict(singly):
            return []
        for name, arguments in singly:
            tokens = steps.TOKENWISE[name](tokens, False, False, *arguments)
        if join.name == "byte_level":
            verbatim = steps.verbatim_tokens(join)
            return [_if_whole(steps.bytes_of(token, verbatim)) for token in tokens]
        return tokens if join.name == "fuse" else [t if steps.byte_of(t) is None else "" for t in tokens]


_PieceState: TypeAlias = tuple[bool, bytes]


class PieceChain(IncrementalStep[_PieceState]):
    """sentencepiece's decoding.

    Its state in a stream is whether the text is yet to begin, and the bytes of an unfinished character.
    """

    start = True, b""

    def __init__(self, decoder: PieceDecoder, tokens: Sequence[str | None]) -> None:
        stages_for(decoder.denormalizer)
        self.decoder, self.control_ids = decoder, decoder.control
        self.bytes = {tokens[index]: byte for byte, index in enumerate(decoder.byte_ids)}
        self.fixed = {tokens[index]: "" for index in decoder.control} | {
            tokens[decoder.unk_id]: decoder.unk_surface
        }

    def _text(self, token: str, first: bool) -> str:
        if token in self.fixed:
            return self.fixed[token]
        strips = first and self.decoder.strips != "nothing"
        return (token.removeprefix(WORD_MARK) if strips else token).replace(WORD_MARK, " ")

    def decode_tokens(self, tokens: list[str], errors: str) -> str:
        text = "".join(self.advance(self.start, tokens, errors, True)[1])
        return normalize_all(self.decoder.denormalizer, [text])[0]

    def incremental_steps(self) -> list[IncrementalStep[Any]]:
        return [self, Denormalizer(self.decoder.denormalizer)] if self.decoder.denormalizer else [self]

    def advance(
        self, state: _PieceState | None, tokens: list[str], errors: str, final: bool
    ) -> Advanced[_PieceState]:
        (first, data), parts = state or (False, b""), []
        for are_bytes, run in groupby(tokens, self.bytes.__contains__):
            if are_bytes:
                first, data = False, data + bytes(map(self.bytes.__getitem__, run))
                continue
            if data:
                parts.append(_read_bytes(data, errors, True)[0])
                data = b""
            for token in run:
                parts.append(self._text(token, first))
                first &= not parts[-1] and (token in self.fixed or self.decoder.strips == "all spaces")
        text, data = _read_bytes(data, errors, final)
        return (first, data) if first or data else None, [*parts, text]

    def token_bytes(self, tokens: list[str], first: bool = False) -> list[bytes]:
        return [bytes([self.bytes[t]]) if t in self.bytes else self._text(t, first).encode() for t in tokens]

    def plain_texts(self, tokens: list[str]) -> list[str]:
        return [] if self.decoder.denormalizer else list(map(_if_whole, self.token_bytes(tokens)))


def decode_strings(chain: StepChain | PieceChain, tokens: Iterable[str], errors: str) -> str:
    """Decodes token strings that a caller gave."""
    check_choice("errors", errors, "replace", "strict")
    listed = list(tokens) if isinstance(tokens, Iterable) else [tokens]
    for place, token in enumerate(listed):
        if not isinstance(token, str):
            raise InvalidTypeError(
                f"Token {place} is {type(token).__name__}, but tokens are strings. For ids, use a "
                "tokenizer's decode."
            )
    try:
        return chain.decode_tokens([NormalizedString(token).original for token in listed], errors)
    except UnicodeDecodeError:
        raise IncompleteSequenceError('The tokens stop inside a character. Pass errors="replace".') from None


def _inside_text(step: DecoderStep, tokens: list[str]) -> list[str]:
    """A step's effect on each token as a part of fused text. NULs keep it away from the text's ends."""
    changed = steps.TOKENWISE[step.name]([f"\0{token}\0" for token in tokens], True, True, *step.arguments)
    return [
        # A pattern cannot read a stray byte, and loses it.
        old
        if _ESCAPED_BYTE.search(old) and not _ESCAPED_BYTE.search(new)
        else new.removeprefix("\0").removesuffix("\0")
        for old, new in zip(tokens, changed)
    ]


def _read_bytes(data: bytes, errors: str, final: bool) -> tuple[str, bytes]:
    """The text, with one U+FFFD for each faulty byte, and the bytes of an unfinished character."""
    text, used = codecs.utf_8_decode(data, "surrogateescape" if errors == "replace" else errors, final)
    return _ESCAPED_BYTE.sub("\ufffd", text), data[used:]


def _if_whole(data: bytes) -> str:
    """The text of bytes that are whole characters, or else nothing."""
    text = data.decode(errors="replace")
    return "" if "\ufffd" in text else text
