"""Renders a conversation while noting which message each stretch of the text was written for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gputok.chat.guard import Guard
from gputok.chat.template import LOOP_WATCHER, SPAN_MARKS, render

Message = dict[str, Any]
Span = tuple[int, int]


class Mark(NamedTuple):
    at: int  # In the text, from which the marks have been taken out.
    opens: bool
    message: int | None  # Whose text it is around, or None for a {% generation %} block.


class Layout(NamedTuple):
    text: str
    regions: dict[int, list[Span]]  # By message: what the template's loops wrote for it, in order.
    marks: list[Mark]

    @property
    def end_of_messages(self) -> int:
        return max((spans[-1][1] for spans in self.regions.values()), default=len(self.text))


@dataclass
class _Pass:
    """One run of a loop's body. With no message of its own, it belongs to the pass around it."""

    outer: "_Pass | None"
    message: int | None = None

    def owner(self) -> int | None:
        return self.outer.owner() if self.message is None and self.outer else self.message


class _LoopWatcher:
    """Follows a template's loops. Its members are private so that the sandbox hides them.

    A pass is for the message that is the loop's item. In any other loop, such as one over indices,
    it is for the first message of which it reads more than the role. A message is known by the
    identity of its role string, which survives when a template copies the message into a new dict.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        self._indices = {id(m["role"]): k for k, m in enumerate(messages) if _has_role(m)}
        self._pass = _Pass(None)

    def _index_of(self, value: Any) -> int | None:
        return self._indices.get(id(value.get("role"))) if type(value) is dict else None

    def _start_loop(self) -> None:
        self._pass = _Pass(self._pass)

    def _start_pass(self, item: Any) -> None:
        self._pass = _Pass(self._pass.outer, self._index_of(item))

    def _end_loop(self) -> None:
        self._pass = self._pass.outer or self._pass

    def _read(self, value: Any, name: Any) -> Any:
        if self._pass.message is None and self._pass.outer and name not in ("role", "get"):
            self._pass.message = self._index_of(value)
        return value


def _has_role(message: Message) -> bool:
    """Python shares strings of one character, so their identity says nothing."""
    return isinstance(role := message.get("role"), str) and len(role) > 1


class Tracer:
    """Renders one template, with one set of variables, to a `Layout`."""

    def __init__(self, template: str, variables: dict[str, Any], guard: Guard) -> None:
        self.template, self.variables, self.guard = template, variables, guard
        self._open, self._close = guard.spare_char(), guard.spare_char()
        self._mark = re.compile(f"([{self._open}{self._close}])([0-9]*);")

    def __call__(self, row: int, messages: Sequence[Message], **changes: Any) -> Layout:
        # Joining a role's characters makes a new string, with an identity of its own.
        messages = [m | {"role": "".join(list(m["role"]))} if _has_role(m) else m for m in messages]
        watcher, block_marks = _LoopWatcher(messages), (f"{self._open};", f"{self._close};")
        variables = {"messages": messages, LOOP_WATCHER: watcher, SPAN_MARKS: block_marks, **changes}
        parts, marks, written, size = [], [], [], 0
        for part in render(self.template, row, self.variables | variables):
            start, (text, *rest) = size, self._mark.split(self.guard.unescape(part))
            parts.append(text)
            size += len(text)
            for char, number, text in zip(rest[::3], rest[1::3], rest[2::3]):
                marks.append(Mark(size, char == self._open, int(number) if number else None))
                parts.append(text)
                size += len(text)
            written.append((watcher._pass, start, size))
        regions: dict[int, list[Span]] = {}
        for loop_pass, start, end in written:
            if start < end and (message := loop_pass.owner()) is not None:
                spans = regions.setdefault(message, [])
                spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
        return Layout("".join(parts), regions, marks)

    def with_marked_texts(self, messages: Sequence[Message]) -> list[Message]:
        """The messages, with marks around their text. Outer whitespace stays where `trim` finds it."""

        def marked(value: Any, index: int) -> Any:
            if isinstance(value, list | tuple):
                return [marked(part, index) for part in value]
            if isinstance(value, dict) and "text" in value:
                return value | {"text": marked(value["text"], index)}
            if not isinstance(value, str) or not (core := value.strip()):
                return value
            return value.replace(core, f"{self._open}{index};{core}{self._close}{index};", 1)

        return [
            m | {"content": marked(m["content"], k)} if "content" in m else m for k, m in enumerate(messages)
        ]
