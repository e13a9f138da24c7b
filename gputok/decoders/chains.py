"""The two kinds of decoder. Each can decode token strings, and may have surfaces for `gather`."""

import functools
import re
from collections.abc import Sequence
from itertools import groupby, takewhile

from gputok.backends.cpu.trace import normalize_all
from gputok.compile.plan import plan_stages
from gputok.decoders import steps
from gputok.decoders.gather import Surfaces, build_surfaces
from gputok.errors import UnsupportedError
from gputok.patterns.automaton import compile_pattern
from gputok.spec import WORD_MARK, DecoderStep, Pattern, PieceDecoder

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class StepChain:
    """tokenizers' decoders. Bytes can be gathered if tokens are changed singly and then joined."""

    silent: frozenset[int] = frozenset()

    def __init__(self, chain: Sequence[DecoderStep]) -> None:
        for name, arguments in chain:
            if name == "replace" and isinstance(pattern := arguments[0], Pattern):
                if not pattern.source:
                    raise UnsupportedError("A Replace decoder with an empty pattern.")
                compile_pattern(pattern, "find")
        self.chain = chain
        self.singly = list(takewhile(lambda step: step.name in steps.TOKENWISE, chain))
        rest = list(chain[len(self.singly) :])
        self.has_bytes = bool(rest) and rest[0].name == "byte_fallback"
        self.join, *self.after = rest[self.has_bytes :] or [DecoderStep("fuse")]

    def decode_tokens(self, tokens: list[str], errors: str) -> str:
        return steps.run_chain(self.chain, tokens, errors)

    def surfaces(self, tokens: list[str]) -> Surfaces | None:
        if self.join.name != "fuse" and (self.join.name != "byte_level" or self.has_bytes):
            return None

        @functools.cache
        def surface(first: bool, last: bool) -> list[bytes]:
            texts = tokens
            for name, arguments in self.singly:
                texts = steps.TOKENWISE[name](texts, first, last, *arguments)
            if self.join.name == "byte_level":
                return [steps.bytes_of(text, *self.join.arguments) for text in texts]  # type: ignore[arg-type]
            values = map(steps.byte_of, texts) if self.has_bytes else [None] * len(texts)
            return [text.encode() if byte is None else bytes([byte]) for text, byte in zip(texts, values)]

        return build_surfaces(surface if self.singly else lambda first, last: surface(False, False))

    @property
    def replaces_like_python(self) -> bool:
        return not self.has_bytes

    def finish(self, texts: list[str], errors: str) -> list[str]:
        return [steps.run_chain(self.after, [text], errors) for text in texts] if self.after else texts


class PieceChain:
    """sentencepiece's decoding."""

    replaces_like_python = False  # It gives one U+FFFD for each faulty byte.

    def __init__(self, decoder: PieceDecoder, tokens: Sequence[str | None]) -> None:
        plan_stages(decoder.denormalizer)
        self.decoder, self.silent = decoder, decoder.control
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
        parts, first = [], True
        for are_bytes, run in groupby(tokens, self.bytes.__contains__):
            if are_bytes:
                text = bytes(map(self.bytes.__getitem__, run)).decode(
                    errors="strict" if errors == "strict" else "surrogateescape"
                )
                parts.append(_ESCAPED_BYTE.sub("\ufffd", text) if errors == "replace" else text)
                first = False
                continue
            for token in run:
                parts.append(self._text(token, first))
                first &= not parts[-1] and (token in self.fixed or self.decoder.strips == "all spaces")
        return self.finish(["".join(parts)], errors)[0]

    def surfaces(self, tokens: list[str]) -> Surfaces:
        @functools.cache
        def surface(first: bool) -> list[bytes]:
            return [
                bytes([self.bytes[t]]) if t in self.bytes else self._text(t, first).encode() for t in tokens
            ]

        return build_surfaces(lambda first, last: surface(first), self.decoder.strips == "all spaces")

    def finish(self, texts: list[str], errors: str) -> list[str]:
        return normalize_all(self.decoder.denormalizer, texts)
