"""The two kinds of decoder.

Each can decode token strings, has stages for a stream, and may have surfaces for `gather`.
"""

import codecs
import functools
import re
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from typing import Any

from gputok.backends.cpu.trace import normalize_all
from gputok.compile.plan import plan_stages
from gputok.decoders import steps
from gputok.decoders.gather import Surfaces, build_surfaces
from gputok.decoders.rewriting import Denormalizer, Stage
from gputok.decoders.stages import stages_of
from gputok.errors import IncompleteSequenceError, InvalidTypeError, UnsupportedError, check_choice
from gputok.normalized import NormalizedString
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

    def stages(self) -> list[Stage]:
        return stages_of(self.chain)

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
        strips_start_only = all(name == "strip" and not arguments[2] for name, arguments in self.after)
        if not (self._can_gather and strips_start_only) or "word_suffix" in dict(self.singly):
            return []
        for name, arguments in self.singly:
            tokens = steps.TOKENWISE[name](tokens, False, False, *arguments)
        if self.join.name == "byte_level":
            return [_if_whole(steps.bytes_of(t, *self.join.arguments)) for t in tokens]  # type: ignore[arg-type]
        return [t if steps.byte_of(t) is None else "" for t in tokens] if self.has_bytes else tokens

    @property
    def _can_gather(self) -> bool:
        return self.join.name == "fuse" or (self.join.name == "byte_level" and not self.has_bytes)

    def surfaces(self, tokens: list[str]) -> Surfaces | None:
        if not self._can_gather:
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


class PieceChain(Stage):
    """sentencepiece's decoding.

    As a stage, its state is whether the text is yet to begin, and the bytes of an unfinished character.
    """

    start = True, b""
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
        return self.finish(["".join(self.advance(self.start, tokens, errors, True)[1])], errors)[0]

    def stages(self) -> list[Stage]:
        return [self, Denormalizer(self.decoder.denormalizer)] if self.decoder.denormalizer else [self]

    def advance(self, state: Any, tokens: list[str], errors: str, final: bool) -> tuple[Any, list[str]]:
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

    def surfaces(self, tokens: list[str]) -> Surfaces:
        surface = functools.cache(functools.partial(self.token_bytes, tokens))
        return build_surfaces(lambda first, last: surface(first), self.decoder.strips == "all spaces")

    def finish(self, texts: list[str], errors: str) -> list[str]:
        return normalize_all(self.decoder.denormalizer, texts)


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
