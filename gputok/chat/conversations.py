"""Checks conversations, chooses their template and renders them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gputok.chat.guard import Guard
from gputok.chat.layout import Message, Span, Tracer
from gputok.chat.template import render
from gputok.chat.turns import Turns
from gputok.errors import InvalidTypeError, InvalidValueError


class Rendered(NamedTuple):
    text: str  # Still with the guard's stand-ins.
    assistant: list[Span]  # In characters, if they were asked for.


def as_conversations(given: Any) -> tuple[list[Any], bool]:
    """The conversations, and whether there was just the one rather than a list of them."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise InvalidTypeError("Expected a list of messages, or a list of such lists.")
    is_single = bool(given) and isinstance(given[0], Mapping)
    conversations = [given] if is_single else list(given)
    for row, messages in enumerate(conversations):
        if (
            not isinstance(messages, Sequence)
            or not messages
            or not all(isinstance(m, Mapping) for m in messages)
        ):
            raise InvalidTypeError(
                f"Conversation {row} must be a list of one or more dicts: {messages!r:.60}"
            )
    return conversations, is_single


def choose_template(given: str | None, own: str | Mapping[str, str] | None, has_tools: bool) -> str:
    """`given` is a template, or the name of one of the tokenizer's."""
    named = own if isinstance(own, Mapping) else {"default": own}
    if given is not None:
        return named.get(given) or given
    if template := (named.get("tool_use") if has_tools else None) or named.get("default"):
        return template
    raise InvalidValueError("This tokenizer has no default chat template. Pass or assign chat_template.")


class Renderer:
    """Renders each conversation of a call. `continues` is `continue_final_message`."""

    def __init__(
        self, template: str, variables: dict[str, Any], guard: Guard, continues: bool | str, finds_spans: bool
    ) -> None:
        self.template, self.variables, self.guard = template, variables, guard
        self.ending = guard.spare_char() if continues else None
        self.open_field = continues if isinstance(continues, str) else "content"
        self.tracer = Tracer(template, variables, guard) if finds_spans else None

    def __call__(self, row: int, messages: list[Message]) -> Rendered:
        if self.ending:
            messages = _continued(messages, self.open_field, self.ending, row)
        if self.tracer:
            turns = Turns(self.tracer, row, messages)
            text = self._left_open(turns.text, row)
            return Rendered(text, [(start, min(end, len(text))) for start, end in turns.spans()])
        text = "".join(render(self.template, row, self.variables | {"messages": messages}))
        return Rendered(self._left_open(self.guard.unescape(text), row), [])

    def _left_open(self, text: str, row: int) -> str:
        """Cuts off whatever closes the final message, if that is to be continued."""
        if not self.ending:
            return text
        if self.ending not in text:
            raise InvalidValueError(
                f"The chat template drops the final message of conversation {row}, so it cannot be continued."
            )
        before, _, after = text.rpartition(self.ending)
        return before if after.startswith(" ") else before.rstrip()  # The template trims, or not.


def _continued(messages: list[Message], name: str, ending: str, row: int) -> list[Message]:
    """The conversation with a mark, and a space, after its last text."""
    content = messages[-1].get(name)
    blocks = list(content) if isinstance(content, list | tuple) else []
    texts = [k for k, block in enumerate(blocks) if isinstance(block, Mapping) and "text" in block]
    if texts:
        blocks[texts[-1]] = {**blocks[texts[-1]], "text": f"{blocks[texts[-1]]['text']}{ending} "}
    elif not isinstance(content, str):
        raise InvalidValueError(f"The final message of conversation {row} has no {name!r} to continue.")
    return [*messages[:-1], {**messages[-1], name: blocks or f"{content}{ending} "}]
