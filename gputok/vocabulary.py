"""Tokens by id, and ids by token."""

import functools
from collections.abc import Iterable
from typing import Any

from gputok import spec as specs
from gputok.backends.cpu.trace import normalize_all
from gputok.compile.pipeline import matched_texts
from gputok.errors import InvalidValueError
from gputok.formats.checks import check_texts
from gputok.normalized import after_function
from gputok.spec import WORD_MARK, AddedToken, Spec


class Vocabulary:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.size = spec, spec.vocab_size
        self._added: dict[str | None, int] = {token.content: token.id for token in spec.added_tokens}
        self.special_tokens = [token.content for token in spec.added_tokens if token.special]

    @functools.cached_property
    def tokens(self) -> list[str | None]:
        """None at a gap in the ids. As in the reference, a normalised token reads normalised."""
        tokens = list(map(self.spec.tokens.get, range(self.size)))
        for group in matched_texts(after_function(self.spec), normalize_all):
            for text, token in group:
                tokens[token.id] = text
        return tokens

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        # Several tokens may share an id. In a SentencePiece model they cannot, and its BPE
        # vocabulary has characters that are no tokens.
        model = self.spec.model
        has_pieces = isinstance(self.spec.decoder, specs.PieceDecoder) or getattr(model, "hidden_from", None)
        shared = {} if has_pieces else model.vocab
        listed = {token: index for index, token in self.spec.tokens.items()}
        return {**shared, **listed, **{token.content: token.id for token in self.spec.added_tokens}}

    def id_of(self, token: str | None) -> int | None:
        """Finds an added token without making `ids`, which takes longer than the rest of a cached load."""
        if token is None or token in self._added:
            return self._added.get(token)
        return self.ids.get(token)

    @functools.cached_property
    def special_ids(self) -> list[int]:
        special = set(self.special_tokens)
        return [token.id for token in self.spec.added_tokens if self.tokens[token.id] in special]

    def additions(self, tokens: str | Iterable[Any], special: bool, marks_spaces: bool) -> list[AddedToken]:
        """The added tokens for `with_tokens`. With `marks_spaces`, a plain token has `▁` for each space."""
        ids, following, added = self.ids, self.size, {}
        for token in tokens if isinstance(tokens, Iterable) and not isinstance(tokens, str) else [tokens]:
            content = getattr(token, "content", token)
            if not isinstance(content, str) or not content:
                raise InvalidValueError(f"A token must be a string that is not empty, not {token!r}.")
            is_special = bool(special or getattr(token, "special", False))
            check_texts([content])
            is_plain = token is content
            if marks_spaces and not is_special:
                content = content.replace(" ", WORD_MARK)
            if content in added or (is_plain and self._has_added(content, is_special)):
                continue
            flags = {
                name: not is_plain and bool(getattr(token, name, False))  # A str has `lstrip` too.
                for name in ("single_word", "lstrip", "rstrip")
            }
            index, following = (ids[content], following) if content in ids else (following, following + 1)
            added[content] = AddedToken(
                index, content, is_special, getattr(token, "normalized", not is_special), **flags
            )
        return list(added.values())

    def _has_added(self, content: str, special: bool) -> bool:
        return any(t.content == content and t.special >= special for t in self.spec.added_tokens)


def model_details(model: specs.Model) -> dict[str, Any]:
    def details(kind: str, *names: str) -> dict[str, Any]:
        return {"model_type": kind, **{name: getattr(model, name) for name in names}}

    match model:
        case specs.BpeModel():
            names = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk")
            return details("bpe", *names) | {"byte_fallback": bool(model.byte_ids)}
        case specs.WordPieceModel():
            return details("wordpiece", "unk_token", "continuing_subword_prefix", "max_input_chars_per_word")
        case specs.WordLevelModel():
            return details("wordlevel", "unk_token")
    return details("unigram", "min_score")
