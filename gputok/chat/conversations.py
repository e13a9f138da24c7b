"""Renders conversations, and finds what the assistant said in them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gputok.chat.guard import Guard
from gputok.chat.template import SPAN_MARKS, render
from gputok.errors import InvalidTypeError, InvalidValueError

Span = tuple[int, int]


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
    def __init__(
        self, template: str, variables: dict[str, Any], guard: Guard, continues: bool | str, finds_spans: bool
    ) -> None:
        self.template, self.variables, self.guard = template, variables, guard
        self.ending = guard.spare_char() if continues else None
        self.open_field = continues if isinstance(continues, str) else "content"
        self.derives_spans = finds_spans and not re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template)
        self.marks = (guard.spare_char(), guard.spare_char()) if finds_spans else None

    def __call__(self, row: int, messages: Sequence[Mapping[str, Any]]) -> Rendered:
        text = self._render(
            row, _continued(messages, self.open_field, self.ending, row) if self.ending else messages
        )
        if self.ending:
            if self.ending not in text:
                raise InvalidValueError(
                    f"The chat template drops the final message of conversation {row}, so it cannot be "
                    "continued."
                )
            before, _, after = text.rpartition(self.ending)
            text = before if after.startswith(" ") else before.rstrip()  # The template trims, or not.
        if self.derives_spans:
            return Rendered(text, self._derived_spans(row, messages, text))
        if not self.marks:
            return Rendered(text, [])
        places = [found.start() - k for k, found in enumerate(re.finditer("|".join(self.marks), text))]
        text = re.sub("|".join(self.marks), "", text)
        return Rendered(text, list(zip(places[::2], [*places[1::2], len(text)])))

    def _render(self, row: int, messages: Sequence[Any], **changes: Any) -> str:
        variables = {**self.variables, "messages": messages, SPAN_MARKS: self.marks or ("", ""), **changes}
        return self.guard.unescape(render(self.template, row, variables))

    def _derived_spans(self, row: int, messages: Sequence[Mapping[str, Any]], text: str) -> list[Span]:
        """A turn is what it adds to the conversation so far and the prompt for it."""
        spans = []
        for turn in (k for k, message in enumerate(messages) if message.get("role") == "assistant"):
            prompt = self._render(row, messages[:turn], add_generation_prompt=True) if turn else None
            said = self._render(row, messages[: turn + 1], add_generation_prompt=False)
            said = text if self.ending and turn + 1 == len(messages) else said
            if prompt is None or not (said.startswith(prompt) and text.startswith(said)):
                raise InvalidValueError(
                    f"The chat template does not show where message {turn} of conversation {row} lies. "
                    "Put {% generation %} and {% endgeneration %} around the assistant's text in it."
                )
            closers = [found.end() for found in self.guard.whole.finditer(said, len(prompt))]
            stops_there = closers and not said[closers[-1] :].strip()  # A newline after eos is not said.
            spans.append((len(prompt), closers[-1] if stops_there else len(said)))
        return spans


def _continued(
    messages: Sequence[Mapping[str, Any]], name: str, ending: str, row: int
) -> list[Mapping[str, Any]]:
    """The conversation with a mark, and a space, after its last text."""
    content = messages[-1].get(name)
    blocks = list(content) if isinstance(content, list | tuple) else []
    texts = [k for k, block in enumerate(blocks) if isinstance(block, Mapping) and "text" in block]
    if texts:
        blocks[texts[-1]] = {**blocks[texts[-1]], "text": f"{blocks[texts[-1]]['text']}{ending} "}
    elif not isinstance(content, str):
        raise InvalidValueError(f"The final message of conversation {row} has no {name!r} to continue.")
    return [*messages[:-1], {**messages[-1], name: blocks or f"{content}{ending} "}]
