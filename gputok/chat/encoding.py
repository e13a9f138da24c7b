"""`apply_chat_template` and `encode_chats`: from conversations to ids and labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gputok.batch import Batch
from gputok.chat.control import Guard, NoGuard, pop_guard, with_special
from gputok.chat.fitting import exchange_starts, first_that_fits
from gputok.chat.labels import labelled_rows
from gputok.chat.messages import as_conversations, is_for_each, with_tools
from gputok.chat.plain import noting, plain
from gputok.chat.rendering import Chat, Rendered, bare_text, prepare, render
from gputok.chat.turns import model_turns
from gputok.collate.options import CALL_OPTIONS, RAGGED_OPTIONS, check_keywords
from gputok.collate.parts import READING_OPTIONS, Encodes, Row, encode_rows
from gputok.errors import DeviceError, GputokError, InvalidTypeError, InvalidValueError, check_choice
from gputok.garbage import collection_paused
from gputok.ragged import Ragged

_WHILE_READING = *READING_OPTIONS, "return_offsets_mapping", "return_word_ids"
_TOKENS_PER_MESSAGE = 4  # About what a template writes around each.


def apply_chat_template(
    tok: Encodes, given: object, tokenize: bool, keywords: Mapping[str, Any]
) -> Batch | str | list[str]:
    with collection_paused():
        call = ChatCall(tok, given, keywords, CALL_OPTIONS, tokenize)
        if tokenize:
            return tok._encoder.fitted_from(call.rows(), call.plan).padded()
        texts = call.texts()
    return texts[0] if call.is_single else texts


def encode_chats(
    tok: Encodes, given: object, on_error: Callable[[GputokError], object] | None, keywords: Mapping[str, Any]
) -> Ragged:
    with collection_paused():
        call = ChatCall(tok, given, keywords, RAGGED_OPTIONS, on_error=on_error)
        return tok._encoder.fitted_from(call.rows(), call.plan).joined()


def _check(options: Mapping[str, Any], variables: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    check_keywords(options, [*known, "return_labels"])
    check_choice("return_labels", options.get("return_labels"), "assistant", "last", True, False, None)
    if variables.get("continue_final_message") and variables["add_generation_prompt"]:
        raise InvalidValueError("Pass add_generation_prompt or continue_final_message, not both.")
    if variables.get("return_assistant_tokens_mask"):
        raise InvalidTypeError('For return_assistant_tokens_mask, pass return_labels="assistant".')
    if variables.get("tokenizer_kwargs"):
        raise InvalidTypeError("Pass what is in tokenizer_kwargs as keywords of this call.")
    if options.get("is_split_into_words") or "messages" in variables:
        raise InvalidTypeError("A chat call takes neither is_split_into_words nor messages.")


def _fits_by_default(options: Mapping[str, Any]) -> bool:
    """`max_length` drops turns, unless the call asks for another truncation or for windows."""
    has_other_way = options.get("truncation") is not None or options.get("return_overflowing_tokens")
    return options.get("max_length") is not None and not has_other_way


class ChatCall:
    """One call. `keywords` are chat's own, then the options in `known`; the rest go to the template."""

    def __init__(
        self,
        tok: Encodes,
        given: object,
        keywords: Mapping[str, Any],
        known: Mapping[str, Any],
        tokenize: bool = True,
        on_error: Callable[[GputokError], object] | None = None,
    ) -> None:
        options = {name: value for name, value in keywords.items() if name in CALL_OPTIONS}
        variables: dict[str, Any] = {"add_generation_prompt": False}
        variables |= {name: value for name, value in keywords.items() if name not in CALL_OPTIONS}
        _check(options, variables, known)
        self._tok, self._on_error = tok, on_error
        labels = options.pop("return_labels", None)
        self._labels = labels if tokenize else None
        self._continues = variables.pop("continue_final_message", False)
        self._fits_turns = options.get("truncation") == "turns" or (tokenize and _fits_by_default(options))
        self._reading = {name: options[name] for name in _WHILE_READING if name in options}
        self._reading["split_special_tokens"] = bool(options.get("split_special_tokens"))
        options |= {"truncation": True} if self._fits_turns else {}
        self.plan = tok._plan({"add_special_tokens": False, **options}, known)

        template, guard_type = variables.pop("chat_template", None), pop_guard(variables)
        if not tokenize and not (self._fits_turns and guard_type is Guard):
            guard_type = NoGuard
        conversations, self.is_single = as_conversations(given)
        if is_for_each(variables.get("tools")):
            conversations = with_tools(conversations, variables.pop("tools"))
        self._chats = prepare(tok, conversations, template, variables, guard_type, self._fail)

    def texts(self) -> list[str]:
        rendered, _ = self._rendered()
        return [chat.guard.readable(one.text) for chat, one in zip(self._chats, rendered) if chat]

    def rows(self) -> Ragged:
        """Whole, and without the tokenizer's template."""
        rendered, rows = self._rendered()
        if self._labels in ("assistant", "last"):
            spans = [one.spans for one in rendered]
            return self._retrying(rows, lambda tok: labelled_rows(tok, rows, spans, self._reading))
        encoded = self._retrying(rows, lambda tok: encode_rows(tok, rows, self._reading))
        encoded.labels = encoded.ids.to(torch.int64, copy=True) if self._labels else None
        return encoded

    def _fail(self, error: GputokError, row: int) -> None:
        """Raises an error about one conversation, unless the caller asked to be told instead."""
        if error.row is None:
            error = type(error)(f"Conversation {{row}}: {error}", row=row)
        error.move_to(row)
        if self._on_error is None or isinstance(error, DeviceError):
            raise error
        self._on_error(error)

    def _rendered(self) -> tuple[list[Rendered], list[Row]]:
        """A conversation that has failed is empty."""
        rendered, rows = [Rendered("")] * len(self._chats), [Row("")] * len(self._chats)

        def fill(number: int, chat: Chat, tokens: int | None = None) -> None:
            try:
                if tokens is not None:
                    chat = self._fitted(chat, tokens, rendered[number].stop)
                rendered[number] = render(chat, self._labels, self._continues, checks=tokens is None)
                rows[number] = chat.guard.row(rendered[number].text, self._reading)
            except GputokError as error:
                self._fail(error, number)
                rendered[number], rows[number] = Rendered(""), Row("")

        for number, chat in enumerate(self._chats):
            if chat:
                fill(number, chat)
        if self._fits_turns:
            counts = self._retrying(rows, lambda tok: encode_rows(tok, rows, self._counting)).lengths.tolist()
            for number, (chat, tokens) in enumerate(zip(self._chats, counts)):
                if chat and tokens > self.plan.budget:
                    fill(number, chat, tokens)
        return rendered, rows

    @property
    def _counting(self) -> dict[str, object]:
        return {name: value for name, value in self._reading.items() if not name.startswith("return_")}

    def _tokenizer_for(self, rows: Sequence[Row]) -> Encodes:
        """One in which all control tokens are special, if some row must keep them from matching."""
        controls = {
            chat.guard.control for chat, row in zip(self._chats, rows) if chat and row.trusted is not None
        }
        return (
            with_special(self._tok, frozenset().union(*(c.tokens for c in controls)))
            if controls
            else self._tok
        )

    def _retrying(self, rows: list[Row], encode: Callable[[Encodes], Ragged]) -> Ragged:
        """If the caller asked to be told of errors, the rows that cannot be encoded are emptied."""
        tok = self._tokenizer_for(rows)
        try:
            return encode(tok)
        except GputokError as error:
            if self._on_error is None or error.row is None:
                raise
        for number, row in enumerate(rows):
            try:
                encode_rows(tok, [row], self._counting)
            except GputokError as error:
                self._fail(error, number)
                rows[number] = Row("")
        return encode(tok)

    def _fitted(self, chat: Chat, tokens: int, stop: str) -> Chat:
        """The conversation without as many of its oldest exchanges as have to go."""
        messages = chat.messages
        turns = model_turns(messages, chat.habits) if self._labels in ("assistant", "last") else []
        starts = exchange_starts(messages, turns[-1] if turns else len(messages) - 1)

        def kept(number: int) -> Chat:
            return chat._replace(messages=messages[: starts[0]] + messages[starts[number] :])

        def count(number: int) -> int:
            return len(chat.guard.ids(bare_text(kept(number), self._continues) + stop, self._counting))

        texts = []
        for message in messages if len(starts) > 1 else ():
            strings: list[str] = []
            plain(list(message.values()), noting(strings))
            texts.append(Row(" ".join(strings)))
        sizes = (
            encode_rows(self._tok, texts, {"errors": "replace"}).lengths.cpu().numpy() + _TOKENS_PER_MESSAGE
        )
        after = np.append(sizes[::-1].cumsum()[::-1], 0)
        return kept(first_that_fits(after[np.minimum(starts, len(sizes))], tokens, self.plan.budget, count))
