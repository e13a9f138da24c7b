"""Decodes ids as they are generated: one stream, or a batch of them."""

import operator
from collections.abc import Iterable

import numpy as np
import torch

from gputok.decoders.id_rows import IdBatch, Ids
from gputok.decoders.machine import State
from gputok.decoders.strings import Errors, StringDecoder, UnknownIds
from gputok.errors import GputokError, InvalidTypeError, InvalidValueError, check_index
from gputok.ragged import flat_ids


class DecodeStream:
    """Made by `Tokenizer.decode_stream`. The prompt's text, the steps and `finish()` join to `decode`."""

    def __init__(
        self,
        decoder: StringDecoder,
        prompt_ids: Ids,
        skip_special_tokens: bool,
        errors: Errors,
        unknown_ids: UnknownIds,
    ) -> None:
        self._state = decoder.after_prompt(flat_ids(prompt_ids), skip_special_tokens, errors, unknown_ids)

    def step(self, id: int | np.integer | Ids) -> str:
        """The text that one more id, or several, settles. What a later id could change is held back."""
        if type(id) is int:
            text, self._state = self._state[id]
        else:
            machine = self._state.machine
            text, self._state = machine.move(self._state, machine.tokens_of(flat_ids(id).tolist()))
        return text

    def finish(self) -> str:
        """Whatever was held back, with U+FFFD if the ids stopped inside a character."""
        text, self._state = _finished(self._state)
        return text


class DecodeStreams:
    """Made by `Tokenizer.decode_streams`. Streams are numbered as the items of a list are.

    An error about one stream has that stream's number as its `stream` and its `row`, and no stream has moved.
    """

    def __init__(
        self,
        decoder: StringDecoder,
        prompts: IdBatch,
        skip_special_tokens: bool,
        errors: Errors,
        unknown_ids: UnknownIds,
    ) -> None:
        if not isinstance(prompts, Iterable) or isinstance(prompts, str | bytes):
            raise InvalidTypeError(f"Expected a list of ids for each stream, not {type(prompts).__name__}.")
        self._decoder, self._options = decoder, (skip_special_tokens, errors, unknown_ids)
        self._at_rest = decoder.machine(*self._options).at_rest
        self._plain_texts = decoder.plain_texts(bool(skip_special_tokens))
        self._states: list[State] = []
        for prompt in prompts:
            if isinstance(prompt, int) or getattr(prompt, "ndim", 1) == 0:
                raise InvalidTypeError("Expected a list of ids for each stream. For one, use decode_stream.")
            self.add(prompt)

    def __len__(self) -> int:
        return len(self._states)

    def add(self, prompt_ids: Ids = ()) -> int:
        """Opens a stream after the others, and gives its number."""
        try:
            self._states.append(self._decoder.after_prompt(flat_ids(prompt_ids), *self._options))
        except GputokError as error:
            raise _of_stream(len(self), error) from None
        return len(self) - 1

    def pop(self, stream: int = -1) -> str:
        """Removes a stream, and gives what it held back. Later streams move down by one."""
        stream = check_index("stream", stream, len(self))
        return _finished_stream(stream, self._states.pop(stream))[0]

    def step(self, ids: Ids) -> list[str]:
        """The text that each stream's next id settles. A stream with nothing new takes -100."""
        texts, states = [], self._states.copy()
        at_rest, plain_texts, size = self._at_rest, self._plain_texts, len(self._plain_texts)
        for stream, index in enumerate(self._listed(ids)):
            if not (states[stream] is at_rest and 0 <= index < size and (text := plain_texts[index])):
                try:
                    text, states[stream] = states[stream][index]
                except GputokError as error:
                    raise _of_stream(stream, error) from None
            texts.append(text)
        self._states = states
        return texts

    def finish(self) -> list[str]:
        """Whatever each stream held back."""
        moves = [_finished_stream(stream, state) for stream, state in enumerate(self._states)]
        self._states = [state for _, state in moves]
        return [text for text, _ in moves]

    def _listed(self, ids: Ids) -> list[int]:
        """Samplers give a row or a column."""
        if isinstance(ids, np.ndarray | torch.Tensor):
            ids = (ids[:, 0] if ids.shape[1:] == (1,) else ids).tolist()
        if not isinstance(ids, Iterable) or isinstance(ids, str | bytes):
            raise InvalidTypeError(f"Expected an id for each stream, not {ids!r:.60}.")
        if len(ids := list(ids)) != len(self):
            raise InvalidValueError(f"There are {len(self)} streams, but {len(ids)} ids.")
        listed: list[int] = []
        try:
            listed.extend(map(operator.index, ids))
        except TypeError:
            error = InvalidTypeError(f"An id must be a whole number, not {ids[len(listed)]!r:.60}.")
            raise _of_stream(len(listed), error) from None
        return listed


def _finished(state: State) -> tuple[str, State]:
    return state.machine.move(state, [], final=True)


def _finished_stream(stream: int, state: State) -> tuple[str, State]:
    try:
        return _finished(state)
    except GputokError as error:
        raise _of_stream(stream, error) from None


def _of_stream(stream: int, error: GputokError) -> GputokError:
    named = type(error)(f"Stream {{row}}: {error}", row=stream)
    named.stream = stream  # type: ignore[attr-defined]
    return named
