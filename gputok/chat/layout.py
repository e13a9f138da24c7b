"""Renders a conversation while noting which message each stretch of the text was written for."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from gputok.chat.codegen import Pass
from gputok.chat.control import Guard
from gputok.chat.messages import Message
from gputok.chat.template import BLOCK_END, BLOCK_START, Output, Template
from gputok.collate.parts import Span
from gputok.errors import InvalidValueError

NOBODY = -1  # The owner of a tool's result that stands inside the model's message, as Gemma allows.


class Mark(NamedTuple):
    at: int  # In the text, from which the marks have been taken out.
    opens: bool
    message: int | None  # Whose text it is around, or None for a {% generation %} block.


class ChatLayout(NamedTuple):
    text: str
    regions: dict[int, list[Span]]  # By message: what the template's loops wrote for it, in order.
    marks: Sequence[Mark]
    pieces: Sequence[str]  # The text, as the template wrote it.

    @property
    def end_of_messages(self) -> int:
        return max((spans[-1][1] for spans in self.regions.values()), default=len(self.text))


class Renderer:
    """One template, with one set of variables. Its errors are about row 0, for the caller to renumber."""

    def __init__(self, template: Template, variables: dict[str, Any], guard: Guard) -> None:
        self.template, self.variables, self.guard = template, variables, guard

    def text(self, messages: Sequence[Message], **changes: object) -> str:
        return "".join(self._output(messages, changes)[0])

    def layout(self, messages: Sequence[Message], **changes: object) -> ChatLayout:
        """Each message must have a role string of its own, as `with_own_role` gives it."""
        pieces, steps = self._output(messages, changes)
        return ChatLayout("".join(pieces), _regions(messages, pieces, steps), (), pieces)

    def marked_layout(self, messages: Sequence[Message], **changes: object) -> ChatLayout:
        """With marks around each message's text. They may change what the template does."""
        opening, closing = self.guard.mark_chars

        def marked(value: Any, index: int) -> Any:
            if isinstance(value, list | tuple):
                return [marked(part, index) for part in value]
            if isinstance(value, dict) and "text" in value:
                return value | {"text": marked(value["text"], index)}
            if not isinstance(value, str) or not (core := value.strip()):
                return value
            # Outer whitespace stays where `trim` finds it.
            return value.replace(core, f"{opening}{index};{core}{closing}{index};", 1)

        messages = [
            m | {"content": marked(m["content"], k)} if "content" in m else m for k, m in enumerate(messages)
        ]
        return self._without_marks(messages, self._output(messages, changes))

    def block_layout(self, messages: Sequence[Message]) -> ChatLayout:
        """With marks around each {% generation %} block, unless they would change the text."""
        start, end = (f"{char};" for char in self.guard.mark_chars)
        output = self._output(messages, {BLOCK_START: start, BLOCK_END: end})
        layout = self._without_marks(messages, output)
        are_unseen = output[0].count(start) + output[0].count(end) == len(layout.marks)
        return layout if are_unseen or layout.text == self.text(messages) else self.layout(messages)

    def _output(self, messages: Sequence[Message], changes: Mapping[str, object]) -> Output:
        try:
            pieces, steps = self.template.render(
                {**self.variables, **changes, "messages": messages}, self.guard
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            problem = self.guard.reveal(str(error))
            raise InvalidValueError(
                f"The chat template failed on conversation {{row}}: {problem}", row=0
            ) from error
        return self.guard.unescape(pieces), steps

    def _without_marks(self, messages: Sequence[Message], output: Output) -> ChatLayout:
        (opening, closing), pieces, marks, size = self.guard.mark_chars, [], [], 0
        pattern = re.compile(f"([{opening}{closing}])([0-9]*);")
        for piece in output[0]:
            if opening in piece or closing in piece:
                split = pattern.split(piece)
                at = size
                for before, char, number in zip(split[::3], split[1::3], split[2::3]):
                    at += len(before)
                    marks.append(Mark(at, char == opening, int(number) if number else None))
                piece = "".join(split[::3])
            pieces.append(piece)
            size += len(piece)
        return ChatLayout("".join(pieces), _regions(messages, pieces, output[1]), marks, pieces)


def _regions(
    messages: Sequence[Message], pieces: list[str], steps: list[tuple[int, Pass]]
) -> dict[int, list[Span]]:
    """A pass of a loop is for the message that is its item. Any other belongs to the pass around it."""
    edges, regions = [0, *accumulate(map(len, pieces))], {}
    owners: dict[int, int] = {}
    following = iter(steps)
    (first, current), expected = next(following, (0, [])), 0
    for last, after in following:
        start, end = edges[first], edges[last]
        if start == end:
            pass
        elif expected < len(messages) and current[1] is messages[expected] and expected not in regions:
            regions[expected] = [(start, end)]  # Mostly, the template takes the messages in order.
            expected += 1
        elif (owner := _owner_of(current, owners := owners or _owners(messages))) is not None:
            spans = regions.setdefault(owner, [])
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
            expected = owner + 1
        first, current = last, after
    return regions


def _owners(messages: Sequence[Message]) -> dict[int, int]:
    """Each message's index, by the identity of the message and of its role."""
    owners = {}
    for index, message in enumerate(messages):
        owners[id(message)] = index
        # Python shares the strings of under two characters, so their identity says nothing.
        if type(role := message.get("role")) is str and len(role) > 1:
            owners[id(role)] = index
        if type(results := message.get("tool_responses")) is list:
            owners.update(dict.fromkeys(map(id, results), NOBODY))
    return owners


def _owner_of(current: Pass | None, owners: dict[int, int]) -> int | None:
    while current:
        current, item = current
        if (
            type(item) is dict
            and (owner := owners.get(id(item), owners.get(id(item.get("role"))))) is not None
        ):
            return owner
    return None
