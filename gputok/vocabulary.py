"""Tokens by id, and ids by token."""

import functools
from typing import Any

from gputok import spec as specs
from gputok.backends.trace import normalize_all
from gputok.compile.pipeline import matched_texts
from gputok.normalized import after_function
from gputok.spec import Spec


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
        return self.spec.ids_by_token()

    def id_of(self, token: str | None) -> int | None:
        """Finds an added token without making `ids`, which takes longer than the rest of a cached load."""
        if token is None or token in self._added:
            return self._added.get(token)
        return self.ids.get(token)

    @functools.cached_property
    def special_ids(self) -> list[int]:
        special = set(self.special_tokens)
        return [token.id for token in self.spec.added_tokens if self.tokens[token.id] in special]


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
