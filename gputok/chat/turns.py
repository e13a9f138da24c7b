"""Finds the assistant's turns in a rendered conversation.

Many templates write a turn one way while it is the last and another way later, so turns are looked
for in the final rendering. A conversation is rendered a few times, however many turns it has.
"""

import bisect
import functools
import re
from collections.abc import Sequence

from gputok.chat.layout import Layout, Mark, Message, Span, Tracer
from gputok.decoders.steps import shared_length
from gputok.errors import InvalidTypeError, InvalidValueError

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_UNIT = re.compile(r"<[^<>\s]+>|\[[^][\s]+]|\w+|.", re.DOTALL)  # A tag, a word or one character.
_SPACES = re.compile(r"\s*")
_NOT_SAID = "role", "content", "weight", "name"  # Any other field may hold more of what was said.
_EXCHANGE = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}  # To try a template on.


class Turns:
    """One conversation. `text` is its rendering, and `spans()` is what to label in it."""

    def __init__(self, tracer: Tracer, row: int, messages: Sequence[Message]) -> None:
        self._tracer, self._row, self._messages = tracer, row, messages
        self._layout = tracer(row, messages)
        self.text = self._layout.text
        self._turns = [k for k, message in enumerate(messages) if message.get("role") == "assistant"]
        self._headers: dict[str, str] = {}

    def spans(self) -> list[Span]:
        learnt = [turn for turn in self._turns if self._is_learnt(turn)]
        if not _GENERATION_TAG.search(self._tracer.template):
            return sorted(span for turn in learnt for span in self._spans_of(turn))
        edges = [mark.at for mark in self._layout.marks]
        blocks = list(zip(edges[::2], [*edges[1::2], len(self.text)]))
        return blocks if learnt == self._turns else self._blocks_of(set(learnt), blocks)

    def _is_learnt(self, turn: int) -> bool:
        weight = self._messages[turn].get("weight")
        if not isinstance(weight, int | float | None):
            raise InvalidTypeError(
                f"The weight of message {turn} of conversation {self._row} is no number: {weight!r:.60}"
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
                raise self._cannot_tell(min(set(self._turns) - {turn for _, turn in starts}))
            return [block for block, turn in zip(blocks, self._turns) if turn in learnt]
        kept = []
        for start, end in blocks:
            first, last = (bisect.bisect_left(starts, (at, -1)) for at in (start, end))
            turns = [turn for _, turn in starts[min(first, max(last - 1, 0)) : last]]
            if learnt.issuperset(turns):
                kept.append((start, end))
            elif not learnt.isdisjoint(turns):
                raise self._cannot_tell(turns[-1])
        return kept

    def _spans_of(self, turn: int) -> list[Span]:
        if spans := self._from_loop(turn) or self._from_text(turn, True) or self._from_prefixes(turn):
            return spans
        if spans := self._from_text(turn, False):
            return spans
        raise self._cannot_tell(turn)

    def _cannot_tell(self, turn: int) -> InvalidValueError:
        return InvalidValueError(
            f"The chat template does not show where message {turn} of conversation {self._row} lies. "
            "Put {% generation %} and {% endgeneration %} around each of the assistant's turns in it."
        )

    # Three ways to find a turn. Each gives no spans where it cannot tell.

    def _from_loop(self, turn: int) -> list[Span]:
        """What the template's loop wrote for the message, less the generation prompt."""
        regions = self._layout.regions.get(turn)
        if not regions or not self._holds_only(turn, regions):
            return []
        start = self._after_header(turn, *regions[0])
        if start is None:
            return []
        spans = [(start, regions[0][1]), *regions[1:]]
        start, end = spans.pop()
        if turn + 1 == len(self._messages):
            end = self._without_prompt(turn, start, end)
        if not self._closer_of(start, end) and self.text.startswith(self._ending, end):
            end += len(self._ending)
        return [*spans, (start, self._closer_of(start, end) or end)]

    def _from_text(self, turn: int, needs_closer: bool) -> list[Span]:
        """The message's own text, and the special token after it."""
        marks, message = self._texts.get(turn), self._messages[turn]
        if not marks or marks[-1].opens or any(message[name] for name in message if name not in _NOT_SAID):
            return []
        start, end = marks[0].at, marks[-1].at
        if not marks[0].opens:  # The template dropped the beginning, as it may with reasoning.
            content = str(message["content"]).rstrip()
            start = end - shared_length(content[::-1], self.text[max(end - len(content), 0) : end][::-1])
        if not self._holds_only(turn, [(start, end)]):
            return []
        closer = self._tracer.guard.whole.match(self.text, _after_spaces(self.text, end))
        return [(start, closer.end())] if closer else [] if needs_closer else [(start, end)]

    def _from_prefixes(self, turn: int) -> list[Span]:
        """What the message adds to the conversation so far. This renders twice for the one turn."""
        if not turn:
            return []
        prompt, said = self._render(turn, True).text, self._render(turn + 1, False).text
        if not (said.startswith(prompt) and self.text.startswith(said)):
            return []
        return [(len(prompt), self._closer_of(len(prompt), len(said)) or len(said))]

    # What they share.

    def _render(self, count: int, prompts: bool) -> Layout:
        return self._tracer(self._row, self._messages[:count], add_generation_prompt=prompts)

    @functools.cached_property
    def _marks(self) -> list[Mark]:
        """Where each message's text lies, unless marking it changes what the template does."""
        try:
            marked = self._tracer(self._row, self._tracer.with_marked_texts(self._messages))
        except InvalidValueError:
            return []
        return [mark for mark in marked.marks if mark.message is not None] if marked.text == self.text else []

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

    @functools.cached_property
    def _ending(self) -> str:
        """The special token with which the template closes a turn after its loop, if it does so."""
        try:
            layout = self._render(self._turns[0] + 1, False)
        except InvalidValueError:
            return ""
        ending = layout.text[layout.end_of_messages :]
        closer = self._tracer.guard.whole.match(ending, _after_spaces(ending, 0))
        is_prompt = ending.strip() == self._header(self._turns[0]).strip()  # Some write it unasked.
        return ending[: closer.end()] if closer and not is_prompt else ""

    def _without_prompt(self, turn: int, start: int, end: int) -> int:
        """The end of the last region, to which a template may add the generation prompt in its loop."""
        if self._tracer.variables.get("add_generation_prompt"):
            end = min(end, len(self._render(len(self._messages), False).text))
        header, marks = self._header(turn), self._texts.get(turn)
        is_unasked = self.text.endswith(header, marks[-1].at if marks else start, end)
        return end - len(header) if is_unasked else end

    def _header(self, turn: int) -> str:
        """The generation prompt. It may depend on who spoke before, so it is found once for each role."""
        role = str(self._messages[turn - 1].get("role")) if turn else ""
        if role not in self._headers:
            self._headers[role] = self._prompt_after(self._messages[:turn]) or self._opening()
        return self._headers[role]

    def _prompt_after(self, messages: Sequence[Message]) -> str:
        for before in filter(None, (messages, _EXCHANGE[:1])):
            try:
                prompted = self._tracer(self._row, before, add_generation_prompt=True)
                bare = self._tracer(self._row, before, add_generation_prompt=False)
            except InvalidValueError:  # The template refuses a conversation that stops here.
                continue
            shared = shared_length(prompted.text, bare.text)
            return prompted.text[min(shared, prompted.end_of_messages) :]
        return ""

    def _opening(self) -> str:
        """What comes before the text of a plain answer. It stands in where a template has no prompt."""
        try:
            layout = self._tracer(self._row, self._tracer.with_marked_texts(_EXCHANGE))
        except InvalidValueError:
            return ""
        starts = [mark.at for mark in layout.marks if mark.message == 1]
        opening = layout.text[layout.regions[1][0][0] : starts[0]] if starts and 1 in layout.regions else ""
        return opening if opening.strip() else ""

    def _after_header(self, turn: int, start: int, end: int) -> int | None:
        """Where a region stops agreeing with the generation prompt."""
        header, marks = self._header(turn), self._texts.get(turn)
        if self.text.startswith(header, start, end):
            return start + len(header)
        if self.text.endswith(header, 0, start):  # The template wrote it with the message before.
            return start
        # The prompt may open reasoning that this turn lacks, and a system prompt may come first.
        limit = min(marks[0].at, end) if marks else end
        units = _UNIT.findall(header.lstrip())
        for count in range(len(units), 0, -1):
            if (at := self.text.find(part := "".join(units[:count]), start, limit)) >= 0:
                return at + len(part)
        # A turn that goes on after a tool's answer may have no header.
        follows_user = not turn or self._messages[turn - 1].get("role") == "user"
        return None if follows_user and marks and marks[0].at > start else start

    def _closer_of(self, start: int, end: int) -> int | None:
        """The end of a span's closing token. Only whitespace may follow, which a model never writes."""
        closers = [found.end() for found in self._tracer.guard.whole.finditer(self.text, start, end)]
        return closers[-1] if closers and not self.text[closers[-1] : end].strip() else None


def _after_spaces(text: str, at: int) -> int:
    found = _SPACES.match(text, at)
    return found.end() if found else at
