"""Finds the model's turns in a rendered conversation.

Many templates write a turn one way while it is the last and another way later, so turns are looked
for in the final rendering. Usually that is the only one. Where a message's text is not plainly in its
place, a second rendering with marks shows where each text lies.
"""

import bisect
import functools
from collections.abc import Sequence

from gputok.chat.habits import Habits, Header, shared_length
from gputok.chat.layout import NOBODY, ChatLayout, Mark
from gputok.chat.messages import SYSTEM_ROLES, Message
from gputok.collate.parts import Span
from gputok.errors import InvalidTypeError, InvalidValueError

_NOT_SAID = "role", "content", "weight", "name"  # Any other field may hold more of what was said.


def model_turns(messages: Sequence[Message], habits: Habits) -> list[int]:
    return [
        index
        for index, message in enumerate(messages)
        if (role := message.get("role")) == "assistant" or (role != "user" and habits.is_model(role))
    ]


class Turns:
    """One conversation. `is_plain` says that each message's text was seen in the place that is its own."""

    def __init__(
        self, layout: ChatLayout, messages: Sequence[Message], habits: Habits, is_plain: bool
    ) -> None:
        self._layout, self._messages, self._habits, self._is_plain = layout, messages, habits, is_plain
        self._text, self._renderer = layout.text, habits.renderer
        self._turns = model_turns(messages, habits)
        self.stop = ""  # What the text lacks at its end for the last turn to be closed. `spans` sets it.

    def spans(self, only_last: bool) -> list[Span]:
        """What to label, in order. The last may reach into `stop`."""
        if not self._turns:
            roles = ", ".join(dict.fromkeys(repr(message.get("role")) for message in self._messages))
            raise InvalidValueError(
                f"Conversation {{row}} has no turn of the assistant's to label. Its roles are {roles:.100}.",
                row=0,
            )
        turns = self._turns[-1:] if only_last else self._turns
        learnt = [turn for turn in turns if "weight" not in self._messages[turn] or self._has_weight(turn)]
        if not self._layout.marks:
            return self._spans_of_all(learnt)
        edges = [mark.at for mark in self._layout.marks]
        blocks = list(zip(edges[::2], [*edges[1::2], len(self._text)]))
        return blocks if learnt == self._turns else self._blocks_of(set(learnt), blocks)

    def _spans_of_all(self, turns: list[int]) -> list[Span]:
        """Most turns are written just as a sample's answer is, which takes two comparisons to see."""
        text, regions, spans = self._text, self._layout.regions, []
        frames = self._habits.frames() if self._is_plain else ()
        for turn in turns:
            own = regions.get(turn, [])
            is_usual = len(own) == 1 and turn and self._messages[turn - 1].get("role") == "user"
            for header, ending, spaces in frames if is_usual else ():
                start, end = own[0]
                if text.startswith(header, start) and text.endswith(ending, start, end):
                    spans.append((start + len(header), end - spaces))
                    break
            else:
                spans += self.spans_of(turn)
        spans.sort()
        return spans

    def _has_weight(self, turn: int) -> bool:
        weight = self._messages[turn]["weight"]
        if type(weight) not in (int, float, bool):
            raise InvalidTypeError(
                f"The weight of message {turn} of conversation {{row}} is no number: {weight!r:.60}", row=0
            )
        return weight != 0

    def _blocks_of(self, learnt: set[int], blocks: list[Span]) -> list[Span]:
        """The {% generation %} blocks of some turns. A block is of the latest turn that has begun."""
        regions = self._layout.regions
        starts = sorted(
            (regions[turn][0][0] if turn in regions else self._texts[turn][0].at, turn)
            for turn in self._turns
            if turn in regions or turn in self._texts
        )
        if len(starts) < len(self._turns):
            if len(blocks) != len(self._turns):
                raise _cannot_tell(min(set(self._turns) - {turn for _, turn in starts}))
            return [block for block, turn in zip(blocks, self._turns) if turn in learnt]
        kept = []
        for start, end in blocks:
            first, last = (bisect.bisect_left(starts, (at, -1)) for at in (start, end))
            turns = [turn for _, turn in starts[min(first, max(last - 1, 0)) : last]]
            if learnt.issuperset(turns):
                kept.append((start, end))
            elif not learnt.isdisjoint(turns):
                raise _cannot_tell(turns[-1])
        return kept

    def spans_of(self, turn: int) -> list[Span]:
        """What the model writes in a turn, up to and with the token that stops it.

        There are several spans where a tool's result stands inside the turn.
        """
        spans = (
            self._from_loop(turn)
            or self._from_neighbours(turn)
            or self._from_text(turn, needs_closer=True)
            or self._from_prefixes(turn)
            or self._from_text(turn, needs_closer=False)
        )
        if not spans:
            raise _cannot_tell(turn)
        if self._text.endswith(self._habits.closing().tokens, *spans[0]):
            return spans
        return [self._with_stop(turn, *spans[0]), *spans[1:]]

    def _with_stop(self, turn: int, start: int, end: int) -> Span:
        """Where nothing closes a turn, the model stops by writing the token that opens the next."""
        habits, text = self._habits, self._text
        if habits.is_closed(text, start, end):
            return start, end
        has_results = NOBODY in self._layout.regions and self._messages[turn].get("tool_responses")
        if has_results or turn + 1 < len(self._messages):
            is_own = not has_results and turn + 1 in self._turn_set
            opener = None if is_own else habits.token_after(text, end)
            return start, opener.end() if opener else end
        stop = habits.last_stop(bool(self._messages[turn].get("tool_calls")))
        if text[end:].strip() or text.endswith(stop.strip(), start, end):
            return start, end
        self.stop = stop.removeprefix(text[end:])
        return start, len(text) + len(self.stop)

    # Four ways to find a turn. Each gives no spans where it cannot tell.

    def _from_loop(self, turn: int) -> list[Span]:
        """What the template's loop wrote for the message, less the generation prompt."""
        regions = self._layout.regions.get(turn)
        if not regions or not (self._is_plain or self._holds_only(turn, regions)):
            return []
        first = self._after_header(turn, *regions[0])
        if first is None:
            return []
        spans = [(first, regions[0][1]), *regions[1:]]
        start, end = spans.pop()
        if turn + 1 == len(self._messages):
            end = self._without_prompt(turn, start, end)
        if closed := self._end_of_closer(start, end):
            return [*spans, (start, closed)]
        ending = self._habits.closing().after_loop
        return [*spans, (start, end + len(ending) if self._text.startswith(ending, end) else end)]

    def _from_neighbours(self, turn: int) -> list[Span]:
        """From the generation prompt after the text before it, to the next token that closes a turn."""
        before, is_last = self._texts.get(turn - 1), turn + 1 == len(self._messages)
        after = [Mark(len(self._text), True, None)] if is_last else self._texts.get(turn + 1)
        header, own = self._header(turn), self._texts.get(turn)
        if not before or not after or not header.beginnings or turn - 1 in self._turn_set:
            return []
        start = self._header_end(turn, before[-1].at, own[0].at if own else after[0].at)
        if start is None:
            return []
        limits = (own[-1].at if own else start), after[0].at
        found = [(self._text.find(token, *limits), token) for token in self._habits.closing().tokens]
        ends = [at + len(token) for at, token in found if at >= 0]
        return [(start, min(ends))] if ends and self._holds_only(turn, [(start, min(ends))]) else []

    def _from_text(self, turn: int, needs_closer: bool) -> list[Span]:
        """The message's own text, and the control token after it."""
        marks, message = self._texts.get(turn), self._messages[turn]
        if not marks or marks[-1].opens or any(message[name] for name in message if name not in _NOT_SAID):
            return []
        start, end = marks[0].at, marks[-1].at
        if not marks[0].opens:  # The template dropped the beginning, as it may with reasoning.
            content = str(message["content"]).rstrip()
            start = end - shared_length(content[::-1], self._text[max(end - len(content), 0) : end][::-1])
        if not self._holds_only(turn, [(start, end)]):
            return []
        closer = self._habits.token_after(self._text, end)
        if closer and closer[0] in self._habits.closing().tokens:
            return [(start, closer.end())]
        return [(start, end)] if closer or not needs_closer else []

    def _from_prefixes(self, turn: int) -> list[Span]:
        """What the message adds to the conversation so far. This renders twice for the one turn."""
        if not turn:
            return []
        prompt = self._renderer.text(self._messages[:turn], add_generation_prompt=True)
        said = self._renderer.text(self._messages[: turn + 1], add_generation_prompt=False)
        if not (said.startswith(prompt) and self._text.startswith(said)) or said == prompt:
            return []
        return [(len(prompt), self._end_of_closer(len(prompt), len(said)) or len(said))]

    # What they share.

    @functools.cached_property
    def _turn_set(self) -> set[int]:
        return set(self._turns)

    @functools.cached_property
    def _marks(self) -> Sequence[Mark]:
        """Where each message's text lies, unless marking it changes what the template does."""
        try:
            marked = self._renderer.marked_layout(self._messages)
        except InvalidValueError:
            return []
        return marked.marks if marked.text == self._text else []

    @functools.cached_property
    def _texts(self) -> dict[int | None, list[Mark]]:
        texts: dict[int | None, list[Mark]] = {}
        for mark in self._marks:
            texts.setdefault(mark.message, []).append(mark)
        return texts

    def _holds_only(self, turn: int, spans: list[Span]) -> bool:
        """Whether the spans have all of this message's text, and none of another's."""
        inside = [
            mark.message
            for start, end in spans
            for mark in self._marks[self._first_mark(start) : self._first_mark(end)]
        ]
        return inside == [turn] * len(self._texts.get(turn, ()))

    def _first_mark(self, at: int) -> int:
        """The index of the first mark that is around the character at `at`, or a later one."""
        return bisect.bisect_left(self._marks, at, key=lambda mark: mark.at - (not mark.opens))

    def _header(self, turn: int) -> Header:
        before = self._messages[turn - 1].get("role") if turn else "user"
        return self._habits.header(before not in ("user", *SYSTEM_ROLES) and turn - 1 not in self._turn_set)

    def _after_header(self, turn: int, start: int, end: int) -> int | None:
        """Where a region stops agreeing with the generation prompt."""
        header, text = self._header(turn), self._text
        if not header.text and text.startswith(usual := self._habits.header(False).text, start, end):
            return start + len(usual)  # No prompt follows a tool's result, yet this turn has a header.
        if text.startswith(header.text, start, end):
            return start + len(header.text)
        if text.endswith(header.text, 0, start):  # The template wrote it with the message before.
            return start
        # The prompt may open reasoning that this turn lacks.
        is_first = not turn or self._messages[turn - 1].get("role") in SYSTEM_ROLES
        for beginning in header.beginnings if self._is_plain and not is_first else ():
            if text.startswith(beginning, start, end):
                return start + len(beginning)
        marks = self._texts.get(turn)
        if (found := self._header_end(turn, start, min(marks[0].at, end) if marks else end)) is not None:
            return found
        # A turn that goes on after a tool's result may have no header.
        follows_user = not turn or self._messages[turn - 1].get("role") == "user"
        return None if follows_user and marks and marks[0].at > start else start

    def _header_end(self, turn: int, start: int, end: int) -> int | None:
        """The end of as much of the generation prompt as a span holds. A system prompt may come before it."""
        for beginning in self._header(turn).beginnings:
            if (at := self._text.find(beginning, start, end)) >= 0:
                return at + len(beginning)
        return None

    def _without_prompt(self, turn: int, start: int, end: int) -> int:
        """The end of the last region, to which a template may add the generation prompt in its loop."""
        if self._renderer.variables.get("add_generation_prompt"):
            end = min(end, len(self._renderer.text(self._messages, add_generation_prompt=False)))
        header = self._header(turn).text
        if not header or not self._text.endswith(header, start, end):
            return end
        marks = self._texts.get(turn)
        return end - len(header) if not marks or marks[-1].at <= end - len(header) else end

    def _end_of_closer(self, start: int, end: int) -> int | None:
        """The end of the token that ends a span. Only whitespace may follow, which a model never writes."""
        text, closers = self._text, self._habits.closing().tokens
        if text.endswith(closers, start, end):
            return end
        if text.endswith(closers, start, end - 1) and text[end - 1] == "\n":
            return end - 1
        found = self._habits.token_before(text, start, end)
        return found.end() if found else None


def _cannot_tell(turn: int) -> InvalidValueError:
    return InvalidValueError(
        f"The chat template does not show where message {turn} of conversation {{row}} lies. "
        "Put {% generation %} and {% endgeneration %} around each of the assistant's turns in it.",
        row=0,
    )
