"""Takes the conversations of one call to text, with the spans that are to be labelled."""

import difflib
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from gputok.chat.control import ControlTokens, Guard, TransformersGuard
from gputok.chat.habits import Habits
from gputok.chat.layout import Renderer
from gputok.chat.messages import Message, as_messages, as_variables, own_variables, text_of, with_open_end
from gputok.chat.omissions import check_written, unseen_messages
from gputok.chat.options import TemplateFunction
from gputok.chat.template import Template, choose_template, compile_template
from gputok.chat.turns import Turns
from gputok.collate.options import CALL_OPTIONS, check_keywords
from gputok.collate.parts import Encodes, Span
from gputok.errors import GputokError, InvalidValueError
from gputok.formats.settings import ROLES

_KEYWORDS = *CALL_OPTIONS, "add_generation_prompt", "continue_final_message", "tools", "documents", "tokenize"
_MOST_CACHED = 64  # Templates of one tokenizer, and sets of keywords of one template.


class ChatFormat(NamedTuple):
    """What is worked out once for a template and a tokenizer."""

    template: Template
    control: ControlTokens
    facts: dict[str, dict]  # For `Habits`, by the keywords that they hold for.


_formats: weakref.WeakKeyDictionary[Encodes, dict[object, ChatFormat]] = weakref.WeakKeyDictionary()


def _format_of(tok: Encodes, source: str | TemplateFunction) -> ChatFormat:
    known, listed = _formats.setdefault(tok, {}), tok._state[0].settings.chat_control_tokens
    key = source if isinstance(source, str) else id(source), None if listed is None else tuple(listed)
    if (found := known.get(key)) is None:
        template = compile_template(source)
        control = ControlTokens(tok, template.spelling, template.searched, template.is_function)
        if len(known) >= _MOST_CACHED:
            known.clear()
        found = known[key] = ChatFormat(template, control, {})
    return found


class Chat(NamedTuple):
    """A conversation, ready to render."""

    messages: list[Message]
    habits: Habits

    @property
    def guard(self) -> Guard:
        return self.habits.renderer.guard


class Rendered(NamedTuple):
    text: str  # Still with the guard's stand-ins.
    spans: Sequence[Span] = ()  # The model's turns, if labels were asked for.
    stop: str = ""  # The end of the text, if it was added to close the last turn.


def prepare(
    tok: Encodes,
    conversations: Sequence[object],
    template: object,
    variables: Mapping[str, object],
    guard_type: type[Guard],
    fail: Callable[[GputokError, int], None],
) -> list[Chat | None]:
    """Checks, copies and guards each conversation. One that `fail` has been told of is None."""
    shared = _Variables.of(variables)
    own: dict[str, _Variables] = {}
    copies: dict[int, tuple[list[Message], list[str], _Variables]] = {}
    for row, conversation in enumerate(conversations):
        try:
            given_messages, given = own_variables(conversation)
            chosen = _Variables.of({**shared.values, **given}) if given else shared
            if given:  # Conversations with equal variables share a renderer.
                chosen = own.setdefault(repr(chosen.values), chosen)
            strings: list[str] = []
            copies[row] = as_messages(given_messages, strings), strings, chosen
        except GputokError as error:
            fail(error, row)

    # Stand-ins can be chosen only now that all the text is known.
    texts = [shared.strings, *(one.strings for one in own.values()), *(copy[1] for copy in copies.values())]
    renderers = _Renderers(tok, template, guard_type, texts)
    chats: list[Chat | None] = [None] * len(conversations)
    for row, (messages, strings, chosen) in copies.items():
        habits = renderers.habits_for(chosen, messages[0])
        chats[row] = Chat(habits.renderer.guard.messages(messages, strings), habits)
    return chats


class _Variables(NamedTuple):
    values: dict[str, Any]
    strings: list[str]  # All their text.

    @classmethod
    def of(cls, given: Mapping[str, object]) -> "_Variables":
        strings: list[str] = []
        return cls(as_variables(given, strings), strings)


class _Renderers:
    """Those of one call. Its conversations may differ in their variables, and so in their template."""

    def __init__(
        self, tok: Encodes, template: object, guard_type: type[Guard], texts: list[list[str]]
    ) -> None:
        self._tok, self._template, self._guard_type, self._texts = tok, template, guard_type, texts
        self._guards: dict[ControlTokens, Guard] = {}
        self._renderers: dict[int, tuple[Renderer, ChatFormat]] = {}  # By the id of the variables.
        self._habits: dict[tuple[object, ...], Habits] = {}

    def habits_for(self, variables: _Variables, first: Message) -> Habits:
        renderer, chosen = self._renderers.get(id(variables)) or self._add(variables)
        switches = _switches(first, chosen.template)
        if (key := (id(variables), *switches)) not in self._habits:
            self._habits[key] = Habits(renderer, _facts_for(chosen, renderer, switches), switches)
        return self._habits[key]

    def _add(self, variables: _Variables) -> tuple[Renderer, ChatFormat]:
        has_tools = variables.values.get("tools") is not None
        source = choose_template(self._template, self._tok._state[0].settings.chat_template, has_tools)
        chosen = _format_of(self._tok, source)
        if chosen.control not in self._guards:
            texts = [*self._texts, [source] if isinstance(source, str) else []]
            # transformers has no function templates, and so no ids to follow for one.
            is_usual = chosen.template.is_function and self._guard_type is TransformersGuard
            guard_type = Guard if is_usual else self._guard_type
            self._guards[chosen.control] = guard_type(self._tok, chosen.control, texts)
        renderer = _renderer(chosen.template, *variables, self._guards[chosen.control])
        self._renderers[id(variables)] = renderer, chosen
        return renderer, chosen


def _renderer(template: Template, variables: dict[str, Any], strings: list[str], guard: Guard) -> Renderer:
    for name in variables:  # A keyword that the template never mentions, and is nearly an option, is a slip.
        is_unknown = name not in _KEYWORDS and not template.mentions(name)
        if is_unknown and difflib.get_close_matches(name, _KEYWORDS, 1, cutoff=0.85):
            check_keywords([name], _KEYWORDS)
    settings = guard.tok._state[0].settings
    tokens = {role: getattr(settings, role) for role in ROLES} | (settings.named_tokens or {})
    given_tokens = {name: value for name, value in variables.items() if name in tokens}
    guarded = guard.variables({name: v for name, v in variables.items() if name not in tokens}, strings)
    if template.is_function:  # It gets only what the caller passed, so it need not take other keywords.
        return Renderer(template, given_tokens | guarded, guard)
    own_tokens = {name: token for name, token in tokens.items() if token}
    # All renderings of one call see the same time, or they could not be compared.
    defaults = {"tools": None, "documents": None, "strftime_now": datetime.now().strftime}
    return Renderer(template, defaults | own_tokens | given_tokens | guarded, guard)


def _switches(first: Message, template: Template) -> list[str]:
    if not template.searched or first.get("role") != "system":
        return []
    text = text_of(first.get("content"))
    return [word for word in template.searched if word in text and not word.isalpha() and word.strip()]


def _facts_for(chosen: ChatFormat, renderer: Renderer, switches: list[str]) -> dict:
    variables = renderer.variables
    kinds = {name: bool(variables.get(name)) for name in ("tools", "documents")}
    key = repr((variables | kinds | {"add_generation_prompt": None, "strftime_now": None}, switches))
    if len(chosen.facts) >= _MOST_CACHED:
        chosen.facts.clear()
    return chosen.facts.setdefault(key, {})


def render(chat: Chat, labels: object, continues: bool | str, checks: bool = True) -> Rendered:
    """`labels` is `return_labels`, and `continues` is `continue_final_message`."""
    messages, habits = chat
    renderer, is_labelled = habits.renderer, labels in ("assistant", "last")
    if continues:
        messages = with_open_end(messages, continues, chat.guard.end_char)
    has_blocks = is_labelled and renderer.template.has_blocks
    layout = renderer.block_layout(messages) if has_blocks else renderer.layout(messages)
    unseen = unseen_messages(layout, messages, habits)
    if checks:
        check_written(layout, messages, unseen, habits)
    text, spans, stop = layout.text, [], ""
    if is_labelled:
        turns = Turns(layout, messages, habits, is_plain=not unseen)
        spans, stop = turns.spans(only_last=labels == "last"), turns.stop
    if not continues:
        return Rendered(text + stop, spans, stop)
    text = _left_open(text, chat.guard.end_char)
    return Rendered(text, [(start, min(end, len(text))) for start, end in spans])


def bare_text(chat: Chat, continues: bool | str) -> str:
    """The text alone, in one rendering."""
    if not continues:
        return chat.habits.renderer.text(chat.messages)
    mark = chat.guard.end_char
    return _left_open(chat.habits.renderer.text(with_open_end(chat.messages, continues, mark)), mark)


def _left_open(text: str, mark: str) -> str:
    """Cuts off whatever closes the final message."""
    before, found, after = text.rpartition(mark)
    if not found:
        raise InvalidValueError(
            "The chat template drops the final message of conversation {row}, so it cannot be continued.",
            row=0,
        )
    return before if after.startswith(" ") else before.rstrip()  # The template trims, or not.
