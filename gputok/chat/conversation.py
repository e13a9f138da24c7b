"""A conversation that grows by tokens, and keeps the model's ids exactly as they were sampled."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from gputok.backends.request import IGNORED_ID
from gputok.chat.options import Messages
from gputok.collate.parts import Encodes, check_ids
from gputok.errors import InvalidValueError
from gputok.ragged import flat_ids

_LONGEST_STOP = 32  # In tokens: a turn may be closed by plain text.


class Conversation:
    """Made by `Tokenizer.conversation`. Call `add_completion` and `add_messages` in turn.

    The history is never rendered again, so a step costs the same however long it has grown.
    """

    def __init__(self, tok: Encodes, messages: Messages, keywords: Mapping[str, Any]) -> None:
        from gputok.chat.continuation import Continuation  # Jinja takes a while to import.

        self._tok = tok
        self._continuation, ids = Continuation.start(tok, messages, keywords)
        # The ids, and under them their labels. It doubles as it fills, and what is filled never changes.
        self._tokens = torch.empty(2, 0, dtype=torch.int64, device=tok.device)
        self._length = 0
        self._sampled: list[int] | None = None  # The last ids of the model's turn, once it has begun.
        self._append(ids, is_sampled=False)

    @property
    def ids(self) -> torch.Tensor:
        """All so far: int64, flat, on the tokenizer's device. It is a view, so do not write to it."""
        return self._tokens[0, : self._length]

    @property
    def labels(self) -> torch.Tensor:
        """Like `ids`, with -100 for each id that was not sampled."""
        return self._tokens[1, : self._length]

    def add_completion(self, ids: Iterable[int] | np.ndarray | torch.Tensor) -> None:
        """Appends sampled ids exactly as they are. A turn may come in several calls."""
        sampled = flat_ids(ids)
        check_ids(sampled, self._tok.vocab_size)
        self._append(sampled, is_sampled=True)
        self._sampled = [*(self._sampled or ()), *sampled[-_LONGEST_STOP:].tolist()][-_LONGEST_STOP:]

    def add_messages(self, messages: Messages) -> torch.Tensor:
        """Closes the model's turn if it was cut off, then appends the messages and the generation prompt.

        Returns the new ids. If it raises, the conversation is unchanged.
        """
        if self._sampled is None:
            raise InvalidValueError(
                "It is the model's turn. Call add_completion first, and pass all the messages that come "
                "before its next turn in one call of add_messages."
            )
        self._continuation, ids = self._continuation.step(self._sampled, messages)
        self._append(ids, is_sampled=False)
        self._sampled = None
        return self.ids[self._length - len(ids) :].clone()

    def copy(self) -> Self:
        """A branch, which grows apart from this one."""
        branch = copy.copy(self)
        branch._tokens = self._tokens.clone()
        return branch

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Conversation(tokens={self._length})"

    def _append(self, ids: Sequence[int] | np.ndarray, is_sampled: bool) -> None:
        start, end = self._length, self._length + len(ids)
        if end > self._tokens.shape[1]:
            larger = self._tokens.new_empty(2, 2 * end)
            larger[:, :start] = self._tokens[:, :start]
            self._tokens = larger
        labels = ids if is_sampled else np.full(len(ids), IGNORED_ID)
        self._tokens[:, start:end] = torch.from_numpy(np.array([ids, labels], np.int64))
        self._length = end
