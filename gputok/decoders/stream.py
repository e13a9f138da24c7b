"""Decodes ids as they are generated."""

import codecs
from collections.abc import Iterable
from typing import Any

from gputok.decoders.decoder import Decoder
from gputok.errors import IncompleteSequenceError, check_choice
from gputok.ragged import flat_ids

_CONTEXT = 4  # Tokens. No decoder but a Replace after a Fuse looks further back than one.


class DecodeStream:
    """Made by `Tokenizer.decode_stream`.

    Each step decodes a few tokens with and without the new one, and gives out the difference. They
    are the first tokens that made any text, which take whatever a decoder does to a start, and the
    latest few, so a step costs the same however long the stream is.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt_ids: Iterable[int],
        skip_special_tokens: bool,
        errors: str,
        unknown_ids: str,
    ) -> None:
        check_choice("errors", errors, "replace", "strict")
        self._decoder, self._fates = decoder, decoder.fates(bool(skip_special_tokens), unknown_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._opening: list[str] = []
        self._latest: list[str] = []
        self._started = False
        for token in decoder.tokens_of(flat_ids(prompt_ids).tolist(), self._fates):
            self._utf8.decode(self._advance(token))
        self._utf8.errors = errors

    def step(self, id: Any) -> str:
        """The text that one more id completes. An unfinished character is held back."""
        tokens = self._decoder.tokens_of([id] if type(id) is int else flat_ids(id).tolist(), self._fates)
        return self._text(b"".join(map(self._advance, tokens)), final=False)

    def finish(self) -> str:
        """Whatever was held back: U+FFFD, if the ids stopped inside a character."""
        return self._text(b"", final=True)

    def _text(self, data: bytes, final: bool) -> str:
        try:
            return self._utf8.decode(data, final)
        except UnicodeDecodeError:
            raise IncompleteSequenceError('The ids stop inside a character. Pass errors="replace".') from None

    def _advance(self, token: str) -> bytes:
        context = self._opening + self._latest
        before, after = self._bytes(context), self._bytes([*context, token])
        if self._started:
            self._latest = [*self._latest, token][-_CONTEXT:]
        else:
            self._opening, self._started = [*self._opening, token][-4 * _CONTEXT :], bool(after)
        while not after.startswith(before):
            before = before[:-1]
        return after[len(before) :]

    def _bytes(self, tokens: list[str]) -> bytes:
        return self._decoder.chain.decode_tokens(tokens, "surrogateescape").encode(errors="surrogateescape")
