"""What a template does around the model's turns, learnt once by trying it on sample conversations."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from gputok.chat.layout import ChatLayout, Renderer
from gputok.chat.messages import ANSWER, CALL, CALL_VALUE, QUESTION, RESULT, SYSTEM, Message, with_own_role
from gputok.errors import InvalidValueError

Fact = TypeVar("Fact")
# Other names for the assistant. One counts only where the template writes it as it writes `assistant`.
_MODEL_ROLES = "assistant", "model", "chatbot", "gpt", "bot", "ai"
_UNIT = re.compile(r"<[^<>\s]+>|\[[^][\s]+]|\w+|.", re.DOTALL)  # A tag, a word or one character.
_SPACES = re.compile(r"\s*")
_NOT_A_NAME = re.compile(r"[\W_]|start|begin|end", re.IGNORECASE)
_LONGEST_TOKEN = 64  # How far back from a turn's end to look for the token that closes it.


class Form(NamedTuple):
    """Some templates take text only in blocks, and some take a call's arguments only as a string."""

    in_blocks: bool = False
    arguments_as_json: bool = False

    def of(self, sample: Message) -> Message:
        if self.in_blocks:
            sample = sample | {"content": [{"type": "text", "text": sample["content"]}]}
        if self.arguments_as_json and "tool_calls" in sample:
            functions = [call["function"] for call in sample["tool_calls"]]
            functions = [
                function | {"arguments": json.dumps(function["arguments"])} for function in functions
            ]
            calls = [call | {"function": function} for call, function in zip(sample["tool_calls"], functions)]
            sample = sample | {"tool_calls": calls}
        return sample


class Header(NamedTuple):
    """The generation prompt."""

    text: str
    beginnings: list[str]  # Ever shorter, down to its first tag or word.


class TurnFrame(NamedTuple):
    header: str  # The generation prompt, or a beginning of it.
    ending: str  # The closing token, and the whitespace after it,
    spaces: int  # of which there is this much.


class Closing(NamedTuple):
    tokens: tuple[str, ...]  # Those that close a plain answer: amid a conversation, and at its end.
    after_loop: str  # What closes the last turn, if the template writes that after its loop.
    by_opener: bool  # Whether only the token that opens the next turn ends an answer, as in GLM.


def _remembered(method: Callable[..., Fact]) -> Callable[..., Fact]:
    def remembered(self: "Habits", *arguments: object) -> Fact:
        try:
            return self.facts[method, arguments]
        except KeyError:
            return self.facts.setdefault((method, arguments), method(self, *arguments))

    return remembered


class Habits:
    """`facts` outlives a call. It is shared by renderers that differ only in their tools and documents.

    `switches` are the words in a system prompt that the template reacts to, such as `/no_think`.
    """

    def __init__(self, renderer: Renderer, facts: dict, switches: Sequence[str] = ()) -> None:
        self.renderer, self.facts = renderer, facts
        self._start = [SYSTEM | {"content": " ".join(switches)}] if switches else []
        self._delimiter = renderer.guard.control.delimiter

    def _layout(self, *messages: Message, prompts: bool = False) -> ChatLayout | None:
        try:
            return self.renderer.layout(list(map(with_own_role, messages)), add_generation_prompt=prompts)
        except InvalidValueError:  # The template refuses such a conversation.
            return None

    @_remembered
    def form(self) -> Form:
        """The form in which the template takes the samples."""

        def shows(text: str, form: Form, *messages: Message) -> bool:
            layout = self._layout(*map(form.of, messages))
            return bool(layout and text in layout.text)

        asked, usual = QUESTION["content"], Form()
        form = Form(
            in_blocks=not shows(asked, usual, QUESTION) and shows(asked, Form(in_blocks=True), QUESTION)
        )
        return form._replace(arguments_as_json=not shows(CALL_VALUE, form, QUESTION, CALL, RESULT))

    def _sample(self, *messages: Message, prompts: bool = False) -> ChatLayout | None:
        """Its regions count from the first of `messages`."""
        layout = self._layout(*map(self.form().of, [*self._start, *messages]), prompts=prompts)
        shift = len(self._start)
        return layout and layout._replace(regions={k - shift: spans for k, spans in layout.regions.items()})

    def is_model(self, role: object) -> bool:
        return role == "assistant" or (
            isinstance(role, str) and role.lower() in _MODEL_ROLES and self._is_alike(role)
        )

    @_remembered
    def _is_alike(self, role: str) -> bool:
        """Whether an answer in this role is written like the assistant's, or follows the prompt."""
        ours, usual = self._sample(QUESTION, ANSWER | {"role": role}), self._sample(QUESTION, ANSWER)
        if not ours or ANSWER["content"] not in ours.text:
            return False
        header = self.header(False).text
        return bool(usual and ours.text == usual.text) or bool(
            header and header + ANSWER["content"] in ours.text
        )

    @_remembered
    def shows_first(self, role: str) -> bool:
        """Whether a system prompt of this role is written, and before the model's first turn."""
        layout = self._sample(SYSTEM | {"role": role}, QUESTION, ANSWER)
        if not layout or (at := layout.text.find(SYSTEM["content"])) < 0:
            return False
        return at < (layout.regions[2][0][0] if 2 in layout.regions else _end_of_answer(layout))

    @_remembered
    def shows_calls(self, are_several: bool) -> bool:
        """Whether a turn's tool calls are all written, even beside text and amid a conversation."""
        count = 3 if are_several else 1
        turn = ANSWER | {"tool_calls": CALL["tool_calls"] * count}
        layout = self._sample(QUESTION, turn, *[RESULT] * count, ANSWER, QUESTION)
        return bool(layout and layout.text.count(CALL_VALUE) == count)

    @_remembered
    def header(self, after_tool: bool) -> Header:
        prompt, opening = self._prompt_after(QUESTION), self._opening()
        # A prompt may start with instructions that no finished turn has.
        text = opening if not prompt or (opening and prompt.endswith(opening)) else prompt
        own = self._prompt_after(QUESTION, CALL, RESULT) if after_tool and prompt else None
        if own is not None and own != prompt:
            text = own  # It may be empty, where the model's turn simply goes on.
        units = _UNIT.findall(text.lstrip())
        return Header(text, ["".join(units[:count]) for count in range(len(units), 0, -1)])

    def _prompt_after(self, *messages: Message) -> str | None:
        prompted, bare = self._sample(*messages, prompts=True), self._sample(*messages)
        if not prompted or not bare:
            return None
        return prompted.text[min(shared_length(prompted.text, bare.text), prompted.end_of_messages) :]

    def _opening(self) -> str:
        """What comes before the text of a plain answer. It stands in where a template has no prompt."""
        layout = self._sample(QUESTION, ANSWER)
        if not layout or 1 not in layout.regions or ANSWER["content"] not in layout.text:
            return ""
        opening = layout.text[layout.regions[1][0][0] : layout.text.index(ANSWER["content"])]
        return opening if opening.strip() else ""

    @_remembered
    def closing(self) -> Closing:
        amid, last = self._sample(QUESTION, ANSWER, QUESTION), self._sample(QUESTION, ANSWER)
        closers = [self._closer_in(amid), self._closer_in(last)]
        after_loop = ""
        if last and not closers[1]:
            rest = last.text[last.end_of_messages :]
            is_prompt = rest.strip() == self.header(False).text.strip()  # Some write it unasked.
            if (found := self.token_after(rest, 0)) and not is_prompt:
                after_loop, closers[1] = rest[: found.end()], found[0]
        by_opener = bool(amid and not closers[0] and self.token_after(amid.text, _end_of_answer(amid)))
        return Closing(tuple(filter(None, closers)), after_loop, by_opener)

    @_remembered
    def frames(self) -> list[TurnFrame]:
        """The ways in which the loop frames an answer to a user, with the longest header first."""
        header, closers, endings = self.header(False), self.closing().tokens, {}
        for layout in filter(
            None, (self._sample(QUESTION, ANSWER, QUESTION), self._sample(QUESTION, ANSWER))
        ):
            start, end = layout.regions.get(1, [(0, 0)])[-1]
            if (found := self.token_before(layout.text, start, end)) and found[0] in closers:
                endings[layout.text[found.start() : end]] = end - found.end()
        headers = [header.text, *(text for text in header.beginnings if text != header.text)]
        return [TurnFrame(text, ending, spaces) for text in headers for ending, spaces in endings.items()]

    def _closer_in(self, layout: ChatLayout | None) -> str:
        """The token that closes a sample's answer."""
        if not layout or (at := _end_of_answer(layout)) < 0:
            return ""
        if 1 in layout.regions:
            found = self.token_before(layout.text, at, layout.regions[1][-1][1])
            return found[0] if found else ""
        # With no loop to go by, a token after the answer opens the next turn if the last answer has none.
        found, last = self.token_after(layout.text, at), self._sample(QUESTION, ANSWER)
        return found[0] if found and last and self.token_after(last.text, _end_of_answer(last)) else ""

    @_remembered
    def last_stop(self, after_call: bool) -> str:
        """What would stop a turn if more followed: a closing or an opening token, after any whitespace."""
        sample = (CALL, RESULT) if after_call else (ANSWER, QUESTION)
        if not (layout := self._sample(QUESTION, *sample)):
            return ""
        text, at = layout.text, -1 if after_call else _end_of_answer(layout)
        start, end = layout.regions[1][0] if 1 in layout.regions else (at, at)
        if end < 0:
            return ""
        is_closed = self.is_closed(text, start, end)
        found = self.token_before(text, start, end) if is_closed else self.token_after(text, end)
        return text[len(text[: found.start()].rstrip()) : found.end()] if found else ""

    @_remembered
    def call_closer(self) -> str:
        """The token that closes a turn with a tool call, if that is not left to the next turn's opening."""
        layout = self._sample(QUESTION, CALL, RESULT)
        if not layout or 1 not in layout.regions or not self.is_closed(layout.text, *layout.regions[1][0]):
            return ""
        found = self.token_before(layout.text, *layout.regions[1][0])
        return found[0] if found else ""

    def is_closed(self, text: str, start: int, end: int) -> bool:
        """Whether a span of the model's ends with a token that stops generation."""
        closing, last = self.closing(), self.token_before(text, start, end)
        if last and last[0] in closing.tokens:
            return True
        if closing.by_opener or not last:
            return not closing.by_opener and not closing.tokens
        # A token that ends a pair, as `</tool_call>` does, leaves the turn open.
        name = _NOT_A_NAME.sub("", last[0])
        earlier = {found[0] for found in self._delimiter.finditer(text, start, last.start())} - {last[0]}
        return not name or all(_NOT_A_NAME.sub("", token) != name for token in earlier)

    def token_after(self, text: str, at: int) -> re.Match[str] | None:
        """The control token that follows a place, with only whitespace between."""
        spaces = _SPACES.match(text, at) if at >= 0 else None
        return spaces and self._delimiter.match(text, spaces.end())

    def token_before(self, text: str, start: int, end: int) -> re.Match[str] | None:
        """The control token that ends a span, but for whitespace."""
        found = list(self._delimiter.finditer(text, max(start, end - _LONGEST_TOKEN), end))
        return found[-1] if found and not text[found[-1].end() : end].strip() else None


def _end_of_answer(layout: ChatLayout) -> int:
    at = layout.text.find(ANSWER["content"])
    return at + len(ANSWER["content"]) if at >= 0 else -1


def shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
