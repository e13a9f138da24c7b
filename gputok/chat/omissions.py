"""Checks that a template has left out no message and no tool call."""

import re
from collections.abc import Sequence
from typing import Any

from gputok.chat.habits import Habits
from gputok.chat.layout import ChatLayout
from gputok.chat.messages import REASONING_FIELDS, SYSTEM_ROLES, Message, text_of
from gputok.errors import InvalidValueError

_TAIL = 24  # The characters at a text's end by which it is recognised. Templates often drop its beginning.
_SAID = "content", "tool_calls", *REASONING_FIELDS
_ABOUT = "role", "name", "tool_call_id", "weight", "id"  # Fields that only describe a message.
_NOT_SAID = "type", "id"  # Keys whose values steer a template, and are often not written.


def unseen_messages(layout: ChatLayout, messages: Sequence[Message], habits: Habits) -> list[int]:
    """The messages whose text or calls are not plainly to be seen in the place that is theirs."""
    text, regions, unseen = layout.text, layout.regions, []
    pieces = () if regions else set(layout.pieces)
    for index, message in enumerate(messages):
        content = message.get("content", "")
        tail = (content if type(content) is str else text_of(content))[-_TAIL:].strip()
        if not tail and _other_fields(message):
            is_seen = False
        elif spans := regions.get(index):
            start, end = spans[0][0], spans[-1][1]
            is_seen = text.rfind(tail, start, end) >= 0 if tail else _is_blank(content)
            if is_seen and "tool_calls" in message:
                is_seen = _shows_calls(message["tool_calls"], text[start:end], habits)
        elif message.get("tool_calls"):
            is_seen = False
        elif not tail:
            is_seen = _is_blank(content)
        elif type(content) is str and content in pieces:
            is_seen = True
        else:
            is_first = not index and message.get("role") in SYSTEM_ROLES
            is_seen = is_first and tail in text and habits.shows_first(message["role"])
        if not is_seen:
            unseen.append(index)
    return unseen


def _other_fields(message: Message) -> list[str]:
    """Where a message has its text, if it has none of the usual fields, as ShareGPT's have `value`."""
    if message.keys() & _SAID:
        return []
    return [name for name, value in message.items() if name not in _ABOUT and _marked(value, "x") != value]


def _is_blank(content: object) -> bool:
    return not content.strip() if isinstance(content, str) else content in ([], (), {})


def _shows_calls(calls: object, region: str, habits: Habits) -> bool:
    """Whether the template writes such calls, and each of these has its name there."""
    if not isinstance(calls, list | tuple) or (calls and not habits.shows_calls(len(calls) > 1)):
        return False
    at = 0
    for call in calls:
        function = call.get("function", call) if type(call) is dict else None
        name = function.get("name") if type(function) is dict else None
        if not isinstance(name, str) or not name or not (at := region.find(name, at) + 1):
            return False
    return True


def check_written(
    layout: ChatLayout, messages: Sequence[Message], unseen: Sequence[int], habits: Habits, first: int = 0
) -> None:
    """Renders the conversation again with a mark in each string of those messages, and looks for them.

    Errors count messages from `first`.
    """
    renderer = habits.renderer
    if not unseen or not renderer.template.mentions("messages"):
        return
    char, marked = renderer.guard.mark_chars[0], list(messages)
    for index in unseen:
        message = marked[index] = dict(messages[index])
        for name in message.keys() & _SAID or _other_fields(message):
            if name == "tool_calls" and isinstance(calls := message[name], list | tuple):
                message[name] = [_marked(call, f"{char}{index}{char}{k};") for k, call in enumerate(calls)]
            else:
                message[name] = _marked(message[name], f"{char}{index}{char};")
    try:
        found = re.findall(f"{char}([0-9]+){char}([0-9]*);", renderer.text(marked))
    except InvalidValueError:  # It objects to a mark, so it has read that text.
        return
    shown, shown_calls = {int(index) for index, _ in found}, set(found)
    for index in unseen:
        message = messages[index]
        calls = message.get("tool_calls")
        for number in range(len(calls) if isinstance(calls, list | tuple) else 0):
            if (str(index), str(number)) not in shown_calls:
                raise _left_out(f"tool call {number} of message {index - first}", "may not support tools")
        if index not in shown and (fields := _other_fields(message)):
            names = renderer.guard.reveal(", ".join(map(repr, fields)))
            raise _left_out(f"message {index - first}", f"reads no {names:.60}: use 'role' and 'content'")
        # A message with no text, such as an image, is there if anything was written for it.
        has_text = bool(text_of(message.get("content")))
        if index not in shown and (has_text or not _has_effect(layout, messages, index, habits)):
            role = renderer.guard.reveal(repr(message.get("role")))
            raise _left_out(
                f"message {index - first}", f"may not support the role {role:.60} there, or that content"
            )


def _marked(value: Any, mark: str) -> Any:
    if isinstance(value, dict):
        return {key: item if key in _NOT_SAID else _marked(item, mark) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_marked(item, mark) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return f"{mark}{value}{mark}" if isinstance(value, str) and value.strip() else value


def _has_effect(layout: ChatLayout, messages: Sequence[Message], index: int, habits: Habits) -> bool:
    try:
        others = [*messages[:index], *messages[index + 1 :]]
        return index in layout.regions or habits.renderer.text(others) != layout.text
    except InvalidValueError:
        return True


def _left_out(what: str, reason: str) -> InvalidValueError:
    return InvalidValueError(
        f"The chat template leaves out {what} of conversation {{row}}. It {reason}.", row=0
    )
