"""Checks conversations, and gives their messages the form in which transformers passes them to a template."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gputok.chat.plain import becomes_dict, noting, plain
from gputok.errors import InvalidTypeError, InvalidValueError, check_installed

Message: TypeAlias = dict[str, Any]

REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"  # The first that a message has is the one.
SYSTEM_ROLES = "system", "developer"
_OWN_VARIABLES = "tools", "documents"  # What one conversation may have for itself, beside its keywords.

# Samples, to try a template on. No text of theirs is likely to be part of a template.
SYSTEM: Message = {"role": "system", "content": "Qzrule"}
QUESTION: Message = {"role": "user", "content": "Qzasked"}
ANSWER: Message = {"role": "assistant", "content": "Qzanswer"}
CALL_VALUE = "Qzvalue"
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": "Qzcall001",
            "type": "function",
            "function": {"name": "Qztool", "arguments": {"Qzkey": CALL_VALUE}},
        }
    ],
}
RESULT: Message = {"role": "tool", "tool_call_id": "Qzcall001", "name": "Qztool", "content": "Qzresult"}


def as_conversations(given: object) -> tuple[Sequence[object], bool]:
    """The conversations, and whether there was just the one rather than a list of them."""
    if _has_messages(given):
        return [given], True
    items = given if isinstance(given, list | tuple) else plain(given)
    if not isinstance(items, list | tuple):
        raise InvalidTypeError("Expected a list of messages, or a list of such lists.")
    is_single = len(items) > 0 and becomes_dict(items[0]) and not _has_messages(items[0])
    return [items] if is_single else items, is_single


def _has_messages(value: object) -> bool:
    return (
        "messages" in value and "role" not in value
        if isinstance(value, Mapping)
        else hasattr(value, "messages")
    )


def is_for_each(tools: object) -> bool:
    """Whether this is a list of tools for each conversation, and not one list for all."""
    is_list = isinstance(tools, list | tuple) and len(tools) > 0
    return is_list and all(isinstance(own, list | tuple | np.ndarray | None) for own in tools)  # type: ignore[attr-defined]


def with_tools(conversations: Sequence[object], tools: Sequence[object]) -> list[object]:
    if len(tools) != len(conversations):
        raise InvalidValueError(
            f"There are {len(conversations)} conversations, but {len(tools)} lists of tools."
        )
    given = [
        one if isinstance(one, Mapping) else {"messages": own_variables(one)[0]} for one in conversations
    ]
    return [{**one, "tools": own} if one.get("tools") is None else one for one, own in zip(given, tools)]


def own_variables(conversation: object) -> tuple[object, dict[str, object]]:
    """A conversation's messages, and the template variables that it has for itself."""
    if not isinstance(conversation, Mapping):
        return getattr(conversation, "messages", conversation), {}
    keywords = conversation.get("chat_template_kwargs")
    if not isinstance(keywords, Mapping | None):
        raise InvalidTypeError("The chat_template_kwargs of conversation {row} must be a dict.", row=0)
    variables = {**(keywords or {}), **{name: conversation.get(name) for name in _OWN_VARIABLES}}
    if isinstance(tools := variables["tools"], str):  # Arrow has no type for schemas, so datasets hold JSON.
        try:
            variables["tools"] = json.loads(tools or "null")
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(
                f"The tools of conversation {{row}} are not JSON: {error}", row=0
            ) from None
    return conversation.get("messages"), {name: v for name, v in variables.items() if v is not None}


def as_messages(given: object, strings: list[str]) -> list[Message]:
    """A plain copy, with no null fields. Every string in it is appended to `strings`.

    Each role is a string of its own, by whose identity a message is known even if a template copies it.
    """
    messages = given if type(given) is list else plain(given)
    if not isinstance(messages, list | tuple) or not messages:
        raise _not_messages(given)
    copies, note = [], noting(strings)
    for message in messages:
        if type(message) is dict and len(message) == 2:
            role, content = message.get("role"), message.get("content")
            if type(role) is str and type(content) is str:  # Nearly all messages, in a third of the time.
                strings += role, content
                copies.append(copy := message.copy())
                copy["role"] = (role + " ")[:-1]
                continue
        if type(copy := plain(message, note)) is not dict:
            raise _not_messages(given)
        copy = {name: value for name, value in copy.items() if value is not None}
        if field := next((name for name in REASONING_FIELDS if name in copy), None):
            copy = {"thinking": copy[field], **copy, "reasoning_content": copy[field]}
        copies.append(with_own_role(copy))
    return copies


def with_own_role(message: Message) -> Message:
    role = message.get("role")
    return {**message, "role": (role + " ")[:-1]} if type(role) is str else message


def _not_messages(given: object) -> InvalidTypeError:
    return InvalidTypeError(f"Conversation {{row}} must be a list of one or more dicts: {given!r:.60}", row=0)


def as_variables(given: Mapping[str, object], strings: list[str]) -> dict[str, Any]:
    """A plain copy of a template's variables. Every string in it is appended to `strings`."""
    if isinstance(tools := given.get("tools"), list | tuple):
        given = {**given, "tools": list(map(_schema_of, tools))}
    variables = {
        name: plain(value, noting(strings))
        for name, value in given.items()
        if value is not None or name not in _OWN_VARIABLES
    }
    for name, needed in (("tools", "a JSON schema or a function"), ("documents", "a dict")):
        items = variables.get(name) or []
        if not isinstance(items, list | tuple) or not all(type(item) is dict for item in items):
            raise InvalidTypeError(f"{name} must be a list, in which each is {needed}.")
    return variables


def _schema_of(tool: object) -> object:
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        return tool
    check_installed("transformers", "transformers")
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise InvalidValueError(f"The tool {tool.__name__} has no schema: {error}") from error


def text_of(content: object) -> str:
    """A message's text, or its last block of text. Outer whitespace is left out, as templates trim it."""
    if isinstance(content, list | tuple):
        return next(filter(None, map(text_of, reversed(content))), "")
    if isinstance(content, dict):
        return text_of(content.get("text"))
    return content.strip() if isinstance(content, str) else ""


def leading_system(messages: Iterable[Message]) -> list[Message]:
    """The system prompt: the system and developer messages before all others."""
    leading = []
    for message in messages:
        if message.get("role") not in SYSTEM_ROLES:
            break
        leading.append(message)
    return leading


def with_open_end(messages: Sequence[Message], continues: bool | str, mark: str) -> list[Message]:
    """The conversation with a mark, and a space, after the text that is to be continued."""
    last, field = dict(messages[-1]), continues if isinstance(continues, str) else "content"
    value = last.get(field)
    blocks = list(value) if isinstance(value, list | tuple) else []
    if texts := [k for k, block in enumerate(blocks) if isinstance(block, dict) and "text" in block]:
        blocks[texts[-1]] = {**blocks[texts[-1]], "text": f"{blocks[texts[-1]]['text']}{mark} "}
        last[field] = blocks
    elif isinstance(value, str):
        names = REASONING_FIELDS if field in REASONING_FIELDS else (field,)
        last |= {name: f"{value}{mark} " for name in names if last.get(name) == value}
    else:
        raise InvalidValueError(
            f"The final message of conversation {{row}} has no {field!r} to continue.", row=0
        )
    return [*messages[:-1], last]
