"""JSON whose records are not one to a line: an array of objects, or objects one after another.

Python's `json` parses each record. This only steps from one to the next, so that the file need not
fit in memory.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from gputok.corpus import records
from gputok.corpus.kinds import InputFile, Part, open_text
from gputok.corpus.manifest import Options
from gputok.corpus.records import Job
from gputok.errors import FormatError

_NOT_SPACE = re.compile(r"[^ \t\n\r]|\Z")
_LONGEST_ATOM = 16  # A number, a word or an escape this near the end of the text may have been cut.


def spans_lines(head: bytes) -> bool:
    """Whether a file that starts so is for this reader, and not JSON Lines with a bad first line."""
    text = head.decode("utf-8-sig", "replace").lstrip()
    first, second, *_ = (line.strip() for line in [*re.split(r"\n\s*", text, maxsplit=2), ""])
    if _object_length(first) == len(first):
        return False
    is_left_open = bool(second) and first.endswith((",", "[", "{", ":"))
    if _object_length(second) == len(second):
        return is_left_open and (text.startswith("[") or _object_length(text) is not None)
    return text.startswith("[") or (text.startswith("{") and is_left_open) or _object_length(text) is not None


def _object_length(text: str) -> int | None:
    try:
        return json.JSONDecoder(parse_int=float).raw_decode(text)[1] if text.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def check(file: InputFile, options: Options) -> None:
    with open_text(file, None) as (stream, _):
        scanner = _Scanner(stream, file, options)
        records.check_first_records(scanner.records(), scanner.place, options)


def read(part: Part, options: Options) -> Iterator[Job]:
    def job(block: list[tuple[int, Any]]) -> Job:
        parse = functools.partial(records.document_in, options=options)
        return Job(functools.partial(records.collect, block, parse, scanner.place, options), bytes_read())

    with open_text(part.file, None) as (stream, bytes_read):
        scanner, block, block_start = _Scanner(stream, part.file, options), [], 0
        for record in scanner.records():
            block.append(record)
            if scanner.passed - block_start >= records.BLOCK_BYTES // 4:  # Objects are larger than text.
                yield job(block)
                block, block_start = [], scanner.passed
        yield job(block)


class _Scanner:
    """Holds a stretch of the file in `text`, of which all before `at` is finished with."""

    def __init__(self, stream: TextIO, file: InputFile, options: Options) -> None:
        self.stream, self.file = stream, file
        self.decoder = json.JSONDecoder(parse_int=None if options.chat else float)
        self.text, self.at, self.line, self.passed = "", 0, 1, 0

    def place(self, number: int) -> str:
        return f"{self.file.path}, record {number}"

    def records(self) -> Iterator[tuple[int, Any]]:
        return enumerate(self._values(), 1)

    def _values(self) -> Iterator[Any]:
        while self._peek():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    raise self._invalid("Expecting ',' or ']'")

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
                if end < len(self.text) - _LONGEST_ATOM or not self._read_more():
                    self._advance(end)
                    return value
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self.text) - _LONGEST_ATOM
                if not (is_cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._invalid(error.msg) from None
            except RecursionError:
                raise self._invalid("it is nested too deeply") from None

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            found: Any = _NOT_SPACE.search(self.text, self.at)
            self._advance(found.start())
            if found[0] or not self._read_more():
                return found[0]

    def _take(self, char: str) -> bool:
        if is_next := self._peek() == char:
            self._advance(self.at + 1)
        return is_next

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.passed, self.at = self.passed + to - self.at, to

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long record is parsed only a few times."""
        if more := self.stream.read(max(records.BLOCK_BYTES // 4, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _invalid(self, problem: str) -> FormatError:
        return FormatError(
            f"{self.file.path}, line {self.line}: the JSON is invalid or truncated ({problem}). "
            "The next record cannot be found, so --skip-bad does not apply."
        )
