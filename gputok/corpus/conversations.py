"""The formats of fine-tuning data, each told by its fields and brought to one shape.

| Fields | Format |
| messages | OpenAI's: `role` and `content` |
| conversations | ShareGPT: `from` and `value` |
| prompt, completion | both text, or messages. Only the completion is labelled |
| instruction, input, output | Alpaca |
"""

import contextlib
from typing import Any, NamedTuple, TypedDict

from gputok.corpus.fields import ABSENT, BadRecord, as_text, field_names, load_json, look_up
from gputok.corpus.manifest import Record

FORMATS = ("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")
FORMATS_IN_WORDS = "messages, conversations, prompt and completion, or instruction and output"
OTHER_FIELDS = "input", "history", "system", "tools", "functions", "chat_template_kwargs"
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function"), "tool"),
}
_TEXT_PARTS = "text", "input_text", "output_text"

Message = dict[str, Any]


class ChatRecord(TypedDict):
    """As `encode_chats` takes it."""

    messages: list[Message]
    tools: list[Any] | None
    chat_template_kwargs: dict[str, Any] | None


class Completion(NamedTuple):
    """Two texts that are joined with no chat template."""

    prompt: str
    completion: str


def conversation_in(record: Record, field: str | None) -> ChatRecord | Completion:
    """`field` holds the messages, if the user named it."""
    if field is None:
        names = next((names for names in FORMATS if all(record.get(n) is not None for n in names)), None)
    else:
        names = None if look_up(record, field) is ABSENT else (field,)
    if names is None:
        wanted = FORMATS_IN_WORDS if field is None else repr(field)
        filled = field_names({name: value for name, value in record.items() if value is not None})
        raise BadRecord(f"it has no {wanted}, only {', '.join(map(repr, filled)):.400}")
    if len(names) == 1:
        messages = _messages(look_up(record, names[0]), names[0])
    elif names == ("instruction", "output"):
        messages = _alpaca(record)
    elif any(_holds_messages(record[name]) for name in names):
        prompt, completion = _turns(record, "prompt", "user"), _turns(record, "completion", "assistant")
        messages = [{**m, "weight": 0} if m["role"] in ("assistant", "model") else m for m in prompt]
        messages += completion
    else:
        return _completion(record)
    if system := record.get("system"):
        opening = _message({"role": "system", "content": system}, 0)
        if (messages[0]["role"], messages[0].get("content")) != ("system", opening["content"]):
            messages.insert(0, opening)
    tools = _nested(record, "tools", list) or _functions(record)
    return {
        "messages": messages,
        "tools": tools and [_unquoted(tool) for tool in tools],
        "chat_template_kwargs": _nested(record, "chat_template_kwargs", dict),
    }


def _functions(record: Record) -> list[dict[str, Any]] | None:
    """The tools in OpenAI's older field. Other data may have that name too."""
    functions = [_unquoted(each) for each in _listed(_unquoted(record.get("functions")))]
    if functions and all(isinstance(each, dict) and "name" in each for each in functions):
        return [{"type": "function", "function": each} for each in functions]
    return None


def _completion(record: Record) -> Completion:
    for name in ("system", "tools", "chat_template_kwargs"):
        if _unquoted(record.get(name)):
            raise BadRecord(
                f"its prompt and completion are text, which gets no chat template, so its {name!r} would "
                "be lost. Give them as lists of messages"
            )
    return Completion(as_text(record["prompt"], "prompt"), as_text(record["completion"], "completion"))


def _alpaca(record: Record) -> list[Message]:
    asked = [
        as_text(record[name], name) for name in ("instruction", "input") if record.get(name) not in (None, "")
    ]
    history = _nested(record, "history", list) or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("its 'history' is not a list of pairs of a question and an answer")
    return [
        {"role": role, "content": as_text(text, name)}
        for name, pair in [
            *(("history", pair) for pair in history),
            ("output", ["\n\n".join(asked), record["output"]]),
        ]
        for role, text in zip(("user", "assistant"), pair)
    ]


def _holds_messages(value: object) -> bool:
    """A text prompt may happen to be JSON, so one in a string counts only if it has roles."""
    if not isinstance(value, str | bytes):
        return isinstance(value, list)
    items = _unquoted(value)
    has_roles = isinstance(items, list) and all(
        isinstance(m, dict) and ("role" in m or ("value" in m and "from" in m)) for m in items
    )
    return has_roles and bool(items)


def _turns(record: Record, name: str, role: str) -> list[Message]:
    if _holds_messages(record[name]):
        return _messages(record[name], name)
    return [{"role": role, "content": as_text(record[name], name)}]


def _messages(value: object, name: str) -> list[Message]:
    messages = _unquoted(value)
    if not isinstance(messages, list) or not messages:
        raise BadRecord(f"its {name!r} is not a list of one or more messages")
    return [_message(message, number) for number, message in enumerate(messages, 1)]


def _message(given: object, number: int) -> Message:
    if isinstance(given, dict) and len(given) == 2:  # Nearly all are just a role and a text.
        if type(given.get("role")) is str and type(given.get("content")) is str:
            return given
        if given.get("from") in ("human", "gpt") and type(given.get("value")) is str:
            return {"role": _SHAREGPT_ROLES[given["from"]], "content": given["value"]}
    given = _unquoted(given)
    if not isinstance(given, dict) or not isinstance(given.get("role") or given.get("from"), str):
        raise BadRecord(f"its message {number} has no 'role': {given!r:.80}")
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message:
        speaker = message.pop("from").lower()
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
        if "value" in message:
            message["function_call" if speaker == "function_call" else "content"] = message.pop("value")
    if "function_call" in message and not message.get("tool_calls"):  # The older way, and ShareGPT's.
        functions = _unquoted(message.pop("function_call"))
        message["tool_calls"] = [{"type": "function", "function": each} for each in _listed(functions)]
    if calls := _listed(_unquoted(message.pop("tool_calls", None))):
        message["tool_calls"] = [_tool_call(call, number) for call in calls]
    content = message.get("content")
    if isinstance(content, list) and (texts := _texts_of_parts(content)) is not None:
        message["content"] = "".join(texts)
    elif not isinstance(content, str | list | dict) and (content is not None or not calls):
        raise BadRecord(f"its message {number} has no text as its 'content': {given!r:.80}")
    return message


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] * bool(value)


def _texts_of_parts(parts: list[Any]) -> list[str] | None:
    """None unless all the parts are text."""
    texts: list[Any] = [
        part.get("text") if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS else part
        for part in parts
    ]
    return texts if all(isinstance(text, str) for text in texts) else None


def _tool_call(given: object, number: int) -> dict[str, Any]:
    """OpenAI's API holds arguments as a string of JSON, but templates expect an object."""
    call = _unquoted(given)
    function = _unquoted(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadRecord(f"its message {number} has a tool call with no name: {given!r:.80}")
    arguments = _unquoted(function.get("arguments") or {})
    if not isinstance(arguments, dict | list):
        raise BadRecord(f"its message {number} has arguments that are not a JSON object: {arguments!r:.80}")
    function = function | {"arguments": arguments}
    return call | {"function": function} if "function" in call else function


def _nested(record: Record, name: str, kind: type) -> Any:
    """A field that holds a list or an object, or None if it is missing or empty."""
    value = _unquoted(record.get(name)) or None
    if not isinstance(value, kind | None):
        raise BadRecord(f"its {name!r} is not {'a list' if kind is list else 'an object'}: {value!r:.80}")
    return value


def _unquoted(value: object) -> Any:
    """A list or an object may be stored as a string of JSON, as it must be in a CSV file."""
    if isinstance(value, str | bytes):
        with contextlib.suppress(BadRecord):
            if (text := as_text(value, "")).lstrip().startswith(("[", "{", "null")):
                return load_json(text)
    return value
