"""Keeps what a message says from becoming a control token.

Before rendering, the first character of each control token in a message is swapped for a stand-in,
and so is that of any beginning of one at a message's end, which the next text could finish. The
control tokens still to be seen after rendering are the template's own. Then the characters are
swapped back, and the tokenizer is told which places to trust.
"""

import functools
import json
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gputok.chat.messages import SYSTEM_ROLES, Message
from gputok.chat.plain import plain
from gputok.collate.parts import (
    Encodes,
    Markup,
    Ready,
    Row,
    check_ids,
    encode_rows,
    normalizes_into,
    token_pattern,
)
from gputok.errors import InvalidValueError, check_choice
from gputok.formats.source import marked_special

_SPARE_CHARS = range(0x20000, 0x2A6D7)  # Rare Han: printable and caseless, so filters leave them be.
_SPARE_CHAR = re.compile(f"[{chr(_SPARE_CHARS[0])}-{chr(_SPARE_CHARS[-1])}]")
_ESCAPED_PAIR = re.compile(r"\\ud8[0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
_IDS_MARK = "\ufdd0"  # A noncharacter. A function's ready ids stand in its text between two of these.
_READY_IDS = re.compile(f"{_IDS_MARK}[0-9 ]*{_IDS_MARK}")
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"  # What transformers puts around a token that is to stay text.
_TRUSTED_ROLES = *SYSTEM_ROLES, "assistant", "model"
_MOST_FIRST_CHARS = 8  # Up to this many, a search for each is quicker than one with a regex.

_variants: weakref.WeakKeyDictionary[Encodes, dict[frozenset[str], Encodes]] = weakref.WeakKeyDictionary()


def with_special(tok: Encodes, tokens: frozenset[str]) -> Encodes:
    """The tokenizer with these added tokens special, since only those can be told where not to match."""
    variants = _variants.setdefault(tok, {})
    if tokens not in variants:
        spec = tok._state[0].spec
        if all(token.special for token in spec.added_tokens if token.content in tokens):
            return tok
        variants[tokens] = tok._edited(marked_special(spec, tokens, True))
    return variants[tokens]


def _all_special(tok: Encodes) -> Encodes:
    return with_special(tok, frozenset(token.content for token in tok._state[0].spec.added_tokens))


def without_added_tokens(tok: Encodes, text: str) -> list[int]:
    """A text's ids, where no added token matches, special or not."""
    rows = _all_special(tok).encode_batch([text], add_special_tokens=False, split_special_tokens=True)
    return rows.ids.tolist()


class _Threat:
    """Finds some tokens in a text, and any beginning of one at the end of the text or before a null."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = tuple(sorted(tokens))
        self._first_chars = {token[0] for token in self._tokens}

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(token_pattern(self._tokens, unfinished=r"(?=\s*(?:\0|\Z))"))

    def is_in(self, text: str) -> bool:
        if len(self._first_chars) <= _MOST_FIRST_CHARS and not any(map(text.__contains__, self._first_chars)):
            return False
        return self._pattern.search(text) is not None

    def starts(self, text: str) -> Iterator[int]:
        found = self._pattern.search(text)
        while found:
            yield found.start()
            found = self._pattern.search(text, found.start() + 1)


class ControlTokens:
    """The tokens that give a chat its structure, by transformers' definition.

    They are the special tokens, and the added tokens that the config lists or else the template spells.
    """

    def __init__(
        self, tok: Encodes, spelling: Callable[[], str], searched: Collection[str], takes_ids: bool
    ) -> None:
        spec, listed = tok._state[0].spec, tok._state[0].settings.chat_control_tokens
        special = {token.content for token in spec.added_tokens if token.special}
        others = [token.content for token in spec.added_tokens if not token.special]
        if listed is None:
            spelt = spelling() if others else ""
            listed = [token for token in others if token in spelt and not token.isspace()]
        self.tokens = frozenset(special.union(set(others).intersection(listed)))
        self.takes_ids, self.is_wary = takes_ids, normalizes_into(spec, self.tokens)
        self.pattern = re.compile(token_pattern(tuple(sorted(self.tokens))))
        # What can open or close a turn: ready ids count as one token.
        self.delimiter = (
            re.compile(f"{self.pattern.pattern}|{_READY_IDS.pattern}") if takes_ids else self.pattern
        )

        # The model's turns may mark their reasoning, and the template must find what it looks for in them.
        kept = {token for token in special if token in searched or "think" in token.lower()}
        marks = {_IDS_MARK} if takes_ids else set()
        self.in_any_text = _Threat(self.tokens | marks)
        self.in_trusted_turns = _Threat((special - kept) | marks)
        self.in_parts = _Threat(special | marks)


class Guard:
    """Guards the conversations of one call. `strings` is all their text: no stand-in may occur in it."""

    def __init__(self, tok: Encodes, control: ControlTokens, strings: Iterable[Sequence[str]]) -> None:
        self.tok, self.control, self._strings = tok, control, strings
        self._stand_ins: dict[str, str] = {}
        self._escapes: dict[str, str] = {}  # Each spare character in use, by its escape in JSON.

    @functools.cached_property
    def _unused(self) -> Iterator[str]:
        text = "\0".join(map("\0".join, self._strings))
        used = set() if text.isascii() else set(_SPARE_CHAR.findall(text))
        # A message may quote JSON that has a character's escape, which `unescape` must leave alone.
        escapes = set(_ESCAPED_PAIR.findall(text))
        return (c for c in map(chr, _SPARE_CHARS) if c not in used and json.dumps(c)[1:-1] not in escapes)

    @functools.cached_property
    def mark_chars(self) -> tuple[str, str]:
        """Two characters with which to mark where a text starts and ends."""
        return self._spare_char(), self._spare_char()

    @functools.cached_property
    def end_char(self) -> str:
        """One with which to mark where a message is to be continued."""
        return self._spare_char()

    def _spare_char(self) -> str:
        if char := next(self._unused, None):
            self._escapes[json.dumps(char)[1:-1]] = char
            return char
        raise InvalidValueError("The conversations use every character that could mark a place in them.")

    def unescape(self, pieces: list[str]) -> list[str]:
        """Undoes what `tojson(ensure_ascii=True)` does to a spare character."""
        if self._escapes and "\\ud8" in "".join(pieces):
            return [_ESCAPED_PAIR.sub(lambda found: self._escapes.get(found[0], found[0]), p) for p in pieces]
        return pieces

    def messages(self, messages: list[Message], strings: Sequence[str]) -> list[Message]:
        """The messages as the template is to see them. `strings` is all their text."""
        any_text, trusted = self.control.in_any_text, self.control.in_trusted_turns
        if not any_text.is_in("\0".join(strings)):
            return messages
        return [
            plain(m, functools.partial(self._hide, trusted if m.get("role") in _TRUSTED_ROLES else any_text))
            for m in messages
        ]

    def variables(self, variables: dict[str, Any], strings: Sequence[str]) -> dict[str, Any]:
        if not self.control.in_any_text.is_in("\0".join(strings)):
            return variables
        hide = functools.partial(self._hide, self.control.in_any_text)
        return {name: plain(value, hide) for name, value in variables.items()}

    def text_of(self, part: str | np.ndarray) -> str:
        """How a part that a function returned stands in the rendered text."""
        if isinstance(part, str):
            return part if isinstance(part, Markup) else self._hide(self.control.in_parts, part)
        check_ids(part, self.tok.vocab_size)
        return f"{_IDS_MARK}{' '.join(map(str, part.tolist()))}{_IDS_MARK}"

    def _hide(self, threat: _Threat, text: str) -> str:
        if not threat.is_in(text):
            return text
        pieces: list[str] = []
        done = 0
        for at in threat.starts(text):
            if text[at] not in self._stand_ins:
                self._stand_ins[text[at]] = self._spare_char()
            pieces += text[done:at], self._stand_ins[text[at]]
            done = at + 1
        return "".join([*pieces, text[done:]])

    def reveal(self, rendered: str) -> str:
        for char, stand_in in self._stand_ins.items():
            rendered = rendered.replace(stand_in, char)
        return rendered

    def readable(self, rendered: str) -> str:
        """What `tokenize=False` returns."""
        if self.control.takes_ids:
            rendered = _READY_IDS.sub(lambda found: self.tok.decode(_ids_in(found)), rendered)
        return self.reveal(rendered)

    def row(self, rendered: str, options: Mapping[str, object]) -> Row:
        """What to encode. Positions in it are those of the rendered text."""
        text = self.reveal(rendered)
        is_harmless = text == rendered and not self.control.is_wary
        trusted = None if is_harmless else [found.span() for found in self.control.pattern.finditer(rendered)]
        return Row(text, trusted, self._ready_in(rendered))

    def ids(self, rendered: str, options: Mapping[str, object]) -> list[int]:
        row = self.row(rendered, options)
        tok = self.tok if row.trusted is None else with_special(self.tok, self.control.tokens)
        return encode_rows(tok, [row], options).ids.tolist()

    def _ready_in(self, rendered: str) -> Sequence[Ready]:
        if not self.control.takes_ids:
            return ()
        return [Ready(found.span(), _ids_in(found)) for found in _READY_IDS.finditer(rendered)]


def _ids_in(found: re.Match[str]) -> np.ndarray:
    return np.array(found[0][1:-1].split(), np.int64)


class NoGuard(Guard):
    """For `sanitize_control_tokens=False`, and for text that is not tokenized."""

    def messages(self, messages: list[Message], strings: Sequence[str]) -> list[Message]:
        return messages

    def variables(self, variables: dict[str, Any], strings: Sequence[str]) -> dict[str, Any]:
        return variables

    def row(self, rendered: str, options: Mapping[str, object]) -> Row:
        return super().row(rendered, options) if self.control.takes_ids else Row(rendered)


class TransformersGuard(Guard):
    """For `sanitize_control_tokens=True`, which gives transformers' ids.

    Each whole control token in any value is put between two marks. The rendered text is cut at the marks,
    and each piece is tokenized apart: a marked token as plain text.
    """

    def messages(self, messages: list[Message], strings: Sequence[str]) -> list[Message]:
        return self._marked(messages)

    def variables(self, variables: dict[str, Any], strings: Sequence[str]) -> dict[str, Any]:
        return self._marked(variables)

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            unmarked = value.replace(_OPEN, "").replace(_CLOSE, "")
            return self.control.pattern.sub(f"{_OPEN}\\g<0>{_CLOSE}", unmarked)
        if isinstance(value, dict):
            return {key: self._marked(item) for key, item in value.items()}
        return list(map(self._marked, value)) if isinstance(value, list | tuple) else value

    def row(self, rendered: str, options: Mapping[str, object]) -> Row:
        # A template's `split` can part a token from one of its marks. A lone mark still cuts the text.
        pattern = re.compile(f"{_OPEN}({self.control.pattern.pattern}){_CLOSE}|[{_OPEN}{_CLOSE}]")
        marks, ready = list(pattern.finditer(rendered)), []
        for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(rendered)]):
            token = self._continuation(mark[1] or "", mark.start() + 1, options, as_text=True)
            ready.append(Ready(mark.span(), *token))
            if mark.end() < end:
                rest = self._continuation(rendered[mark.end() : end], mark.end(), options, as_text=False)
                ready.append(Ready((mark.end(), end), *rest))
        return Row(rendered, None, ready)

    def _continuation(
        self, text: str, start: int, options: Mapping[str, object], as_text: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids and offsets of text from the middle of a row. A line break takes any prefix space."""
        tok = _all_special(self.tok) if as_text else self.tok
        options = {**options, "split_special_tokens": as_text, "return_offsets_mapping": True}
        rows = tok.encode_batch(["\n", f"\n{text}", text], **options, add_special_tokens=False).to("cpu")
        assert rows.offset_mapping is not None
        (line_break, after, _), edges = rows.tolist(), rows.offsets.tolist()
        is_clean = after[: len(line_break)] == line_break
        kept = slice(edges[1] + len(line_break), edges[2]) if is_clean else slice(edges[2], edges[3])
        ids = rows.ids[kept].numpy()
        if as_text and any(t.content == text and t.id in ids for t in tok._state[0].spec.added_tokens):
            raise InvalidValueError(
                f"Conversation {{row}} holds {text!r}, which this tokenizer makes even of plain text.", row=0
            )
        return ids, rows.offset_mapping[kept].numpy() + (start - is_clean)


def pop_guard(keywords: dict[str, Any]) -> type[Guard]:
    """Takes `sanitize_control_tokens` out of a call's keywords."""
    sanitizes = keywords.pop("sanitize_control_tokens", None)
    check_choice("sanitize_control_tokens", sanitizes, None, True, False)
    return Guard if sanitizes is None else TransformersGuard if sanitizes else NoGuard
