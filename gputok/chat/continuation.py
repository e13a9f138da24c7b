"""Finds the tokens that a template writes between the model's turn and its next one.

The real history is never rendered. A short stand-in takes its place, with the real system prompt and
tools, and the new messages follow it:

    <system> … <user> Qzasked </user> <model> Qzanswer </model> <user> And then? </user> <model>
                                                       ╰─ stop ─╯╰──────────── bridge ───────────╯

That is right only if the bridge does not depend on the history, so a longer stand-in must give the same.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from gputok.chat.control import Guard, pop_guard
from gputok.chat.habits import Form
from gputok.chat.messages import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    Message,
    as_messages,
    as_variables,
    leading_system,
    own_variables,
)
from gputok.chat.omissions import check_written, unseen_messages
from gputok.chat.rendering import Chat, prepare, render
from gputok.chat.template import choose_template
from gputok.chat.turns import Turns
from gputok.collate.options import CALL_OPTIONS
from gputok.collate.parts import Encodes
from gputok.errors import GputokError, InvalidTypeError, InvalidValueError, UnsupportedError

_RESULT_ROLES = "tool", "ipython", "function", "observation", "tool_results"
_USUAL_FORM = Form()
_SAMPLE_TEXT = re.compile("Qz(?:tool|call|key|value|asked|answer|result)")
_NEEDED_FIELDS = {"Qztool": "name", "Qzcall": "tool_call_id"}  # What a tool's message lacks if these show.


class _Bridge(NamedTuple):
    prompt: str  # The text up to the model's turn.
    stop: str  # What the model writes to end it.
    text: str  # What follows.


@dataclass(frozen=True)
class Continuation:
    """All that has to be known of a conversation to continue it."""

    tok: Encodes
    template: object
    variables: Mapping[str, Any]
    guard_type: type[Guard]
    errors: str
    system: Sequence[Message]
    has_results: bool  # Whether any tool has answered so far,
    follows_result: bool  # and whether the model's open turn follows such an answer.
    form: Form = _USUAL_FORM

    @classmethod
    def start(cls, tok: Encodes, given: object, keywords: Mapping[str, Any]) -> tuple[Self, list[int]]:
        """Also returns the ids of these first messages, with the generation prompt."""
        given, own = own_variables(given)
        variables = {**keywords, **own}
        template, errors = variables.pop("chat_template", None), variables.pop("errors", "strict")
        guard_type = pop_guard(variables)
        if refused := variables.keys() & {*CALL_OPTIONS, "continue_final_message", "tokenize"}:
            raise InvalidTypeError(f"A growing conversation has no option {min(refused)!r}.")
        if variables.pop("add_generation_prompt", True) is not True:
            raise InvalidValueError("A growing conversation always ends with the generation prompt.")
        variables = as_variables(variables | {"add_generation_prompt": True}, [])
        messages = as_messages(given, [])
        roles = [message.get("role") for message in messages]
        self = cls(
            tok,
            choose_template(template, tok._state[0].settings.chat_template, "tools" in variables),
            variables,
            guard_type,
            errors,
            leading_system(messages),
            has_results=any(role in _RESULT_ROLES for role in roles),
            follows_result=roles[-1] in _RESULT_ROLES,
        )
        (chat,) = self._prepared(messages)
        ids = self._ids(chat, render(chat, None, False).text)
        return replace(self, form=chat.habits.form()), ids

    def step(self, sampled: Sequence[int], given: object) -> tuple[Self, list[int]]:
        """The ids that follow a turn which ends with `sampled`, and the state after them."""
        messages = as_messages([given] if isinstance(given, Mapping) else given, [])
        results = [message for message in messages if message.get("role") in _RESULT_ROLES]
        try:
            chat, bridge = self._bridge(messages, _turn_before(results, len(results)))
        except InvalidValueError:
            if len(results) < 2:
                raise
            chat, bridge = self._bridge(messages, _turn_before(results, 1))  # It allows one call in a turn.
        stop = self._ids(chat, bridge.stop)
        ids = self._ids(chat, bridge.stop + bridge.text)
        # The model may have gone on past its stop, as with the line break that the template writes there.
        overlaps = [n for n in range(len(stop) + 1, len(sampled) + 1) if list(sampled[-n:]) == ids[:n]]
        if stop and overlaps:
            ids = ids[overlaps[-1] :]
        elif self._is_closed(chat, sampled, bridge.stop):
            # A stop of plain text may share a token with what follows it.
            ids = ids[len(stop) :] if ids[: len(stop)] == stop else self._ids(chat, bridge.text)
        has_results, follows_result = self.has_results or bool(results), messages[-1] in results
        return replace(self, has_results=has_results, follows_result=follows_result), ids

    def _prepared(self, *conversations: Sequence[Message]) -> list[Chat]:
        def fail(error: GputokError, row: int) -> None:
            raise error

        chats = prepare(self.tok, conversations, self.template, self.variables, self.guard_type, fail)
        return [chat for chat in chats if chat]

    def _ids(self, chat: Chat, text: str) -> list[int]:
        return chat.guard.ids(text, {"errors": self.errors})

    def _bridge(self, messages: list[Message], turn: Message) -> tuple[Chat, _Bridge]:
        """`turn` stands in for the model's."""
        exchange = [QUESTION, CALL, RESULT, ANSWER] if self.has_results else [QUESTION, ANSWER]
        opening = [QUESTION, CALL, RESULT] if self.follows_result else [QUESTION]
        earlier = exchange if self.has_results and not self.follows_result else []
        short, long = (
            [*self.system, *map(self.form.of, before + opening)] for before in (earlier, earlier + exchange)
        )
        turn = self.form.of(turn)
        chat, longer = self._prepared([*short, turn, *messages], [*long, turn, *messages])
        if any(chat.habits.is_model(message.get("role")) for message in messages):
            raise InvalidValueError(
                "add_messages takes user and tool messages. For the model's, use add_completion."
            )
        bridge = _bridge_in(chat, len(short), checks=True)

        if (found := _SAMPLE_TEXT.search(bridge.text)) and found[0] not in repr(messages):
            field = _NEEDED_FIELDS.get(found[0])
            advice = f' Give each tool message a "{field}".' if field else ""
            raise _cannot_continue("repeats something of an earlier turn with these messages", advice)
        if bridge[1:] != _bridge_in(longer, len(long), checks=False)[1:]:
            raise _cannot_continue(
                "writes these messages differently after a longer history, as by numbering them"
            )
        if not bridge.prompt.startswith(_settled_text(chat, len(short))):
            raise _cannot_continue("rewrites earlier messages, as by moving the system prompt or the tools")
        return chat, bridge

    def _is_closed(self, chat: Chat, sampled: Sequence[int], stop: str) -> bool:
        """Whether the model ended its turn itself. Spelling a control token in plain text does not."""
        if not chat.guard.control.delimiter.fullmatch(stop):
            return self.tok.decode(sampled).rstrip().endswith(chat.guard.readable(stop).strip())
        # Another closer will do, unless this stop also opens the next turn.
        closing = chat.habits.closing()
        is_opener = closing.by_opener or (
            not chat.habits.call_closer() and stop == chat.habits.last_stop(True).strip()
        )
        closers = [stop] if is_opener else [stop, *closing.tokens, chat.habits.call_closer()]
        ends = [self._ids(chat, closer)[-1:] for closer in closers if closer]
        return list(sampled[-1:]) in ends


def _turn_before(results: Sequence[Message], most_calls: int) -> Message:
    """A turn of the model's that these results could answer."""
    calls = []
    for result in results[:most_calls]:
        call = CALL["tool_calls"][0]
        function = call["function"] | {"name": result.get("name", call["function"]["name"])}
        calls.append(call | {"id": result.get("tool_call_id", call["id"]), "function": function})
    return CALL | {"tool_calls": calls} if calls else ANSWER


def _bridge_in(chat: Chat, turn: int, checks: bool) -> _Bridge:
    messages, habits = chat
    layout = habits.renderer.layout(messages)
    unseen = unseen_messages(layout, messages, habits)
    if checks:
        check_written(layout, messages, [index for index in unseen if index > turn], habits, first=turn + 1)
    try:
        start, end = Turns(layout, messages, habits, is_plain=not unseen).spans_of(turn)[0]
    except InvalidValueError:
        raise _cannot_continue("does not show where the model's turn ends") from None
    text = layout.text
    if stop := habits.token_before(text, start, end):
        return _Bridge(text[:start], stop[0], text[stop.end() :])
    said = text.rfind(ANSWER["content"], start, end) + len(ANSWER["content"])
    if said < len(ANSWER["content"]):
        raise _cannot_continue("ends a tool call with no control token, so the call's end cannot be told")
    plain_stop = text[said:end].rstrip()
    return _Bridge(text[:start], plain_stop, text[said + len(plain_stop) :])


def _settled_text(chat: Chat, turn: int) -> str:
    """The history as it was given to the model, up to the end of the last user's text."""
    text = chat.habits.renderer.text(chat.messages[:turn])
    return text[: text.rfind(QUESTION["content"]) + len(QUESTION["content"])]


def _cannot_continue(reason: str, advice: str = "") -> UnsupportedError:
    advice = advice or " Render the whole history with apply_chat_template instead."
    return UnsupportedError(
        f"This conversation cannot be continued by tokens: its template {reason}.{advice}"
    )
