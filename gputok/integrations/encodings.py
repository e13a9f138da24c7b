"""What a `BatchEncoding` asks of each row for `word_ids`, `char_to_token` and the like.

Few callers ask, so a batch is tokenized again with its offsets only when one does.
"""

from collections.abc import Callable
from typing import Any

Columns = dict[str, list[list[Any]]]


class LazyColumns:
    def __init__(self, compute: Callable[[], Columns]) -> None:
        self._compute: Callable[[], Columns] | None = compute
        self._columns: Columns = {}

    def __getitem__(self, name: str) -> list[list[Any]]:
        return self.__getstate__()["_columns"][name]

    def __getstate__(self) -> dict[str, Any]:
        if compute := self._compute:
            self._columns, self._compute = compute(), None
        return vars(self)


def _column(name: str) -> Any:
    return property(lambda self: self._columns[name][self._row])


class RowEncoding:
    """The reading half of `tokenizers.Encoding`."""

    ids = _column("input_ids")
    type_ids = _column("token_type_ids")
    tokens = _column("tokens")
    offsets = _column("offset_mapping")
    word_ids = _column("word_ids")
    sequence_ids = _column("sequence_ids")
    attention_mask = _column("attention_mask")
    special_tokens_mask = _column("special_tokens_mask")

    def __init__(self, columns: LazyColumns, row: int, n_sequences: int) -> None:
        self._columns, self._row, self.n_sequences = columns, row, n_sequences

    def __len__(self) -> int:
        return len(self.ids)

    def _tokens_of(self, sequence: int) -> list[int]:
        return [token for token, text in enumerate(self.sequence_ids) if text == sequence]

    def token_to_sequence(self, token: int) -> int | None:
        return self.sequence_ids[token] if token < len(self) else None

    def token_to_word(self, token: int) -> int | None:
        return self.word_ids[token] if token < len(self) else None

    def token_to_chars(self, token: int) -> tuple[int, int] | None:
        return None if self.token_to_sequence(token) is None else self.offsets[token]

    def word_to_tokens(self, word: int, sequence: int = 0) -> tuple[int, int] | None:
        tokens = [token for token in self._tokens_of(sequence) if self.word_ids[token] == word]
        return (tokens[0], tokens[-1] + 1) if tokens else None

    def word_to_chars(self, word: int, sequence: int = 0) -> tuple[int, int] | None:
        span = self.word_to_tokens(word, sequence)
        return span and (self.offsets[span[0]][0], self.offsets[span[1] - 1][1])

    def char_to_token(self, char: int, sequence: int = 0) -> int | None:
        return next(
            (k for k in self._tokens_of(sequence) if self.offsets[k][0] <= char < self.offsets[k][1]), None
        )

    def char_to_word(self, char: int, sequence: int = 0) -> int | None:
        token = self.char_to_token(char, sequence)
        return None if token is None else self.word_ids[token]
