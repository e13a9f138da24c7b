"""JSON whose records are not one to a line: an array of objects, or objects one after another.

Python's `json` parses each record. This only steps from one to the next, so that the file need not
fit in memory. ijson does that job too, but wrongly for a corpus. Measured with 3.6: it reads the
escape of a lone surrogate as "?" in silence, and gives up on the whole file for one invalid byte, NaN or
large integer in any field; and its time grows with the square of a string's length (1 s for 16 MB).
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from gputok.corpus import records
from gputok.corpus.kinds import InputFile, Part, open_text
from gputok.corpus.manifest import Options
from gputok.corpus.records import Numbering, RecordJob
from gputok.errors import FormatError
from gputok.inputs.batching import batched

_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff]|\Z")  # Files that were joined can have a BOM between values.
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


def checked(file: InputFile, options: Options) -> InputFile:
    with open_text(file, None) as (stream, _):
        scanner = _Scanner(stream, file, options)
        records.check_first_records(scanner.records(), Numbering(file.path, "record"), options)
    return file


def read(part: Part, options: Options) -> Iterator[RecordJob]:
    def size(_: object) -> int:
        """Of the record that was just read. As objects it takes several times as much as its text."""
        passed, scanner.passed = scanner.passed, 0
        return 4 * passed

    place = Numbering(part.file.path, "record")
    with open_text(part.file, None) as (stream, bytes_read):
        scanner = _Scanner(stream, part.file, options)
        for block in batched(scanner.records(), records.block_bytes(options), size):
            yield RecordJob(functools.partial(records.collect, block, _as_it_is, place), bytes_read())


def _as_it_is(record: object) -> object:
    return record


class _Scanner:
    """Holds a stretch of the file in `text`, of which all before `at` is finished with."""

    def __init__(self, stream: TextIO, file: InputFile, options: Options) -> None:
        self.stream, self.file = stream, file
        self.decoder = json.JSONDecoder(parse_int=None if records.needs_whole_records(options) else float)
        self.text, self.at, self.line, self.passed = "", 0, 1, 0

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
            found = _NOT_SPACE.search(self.text, self.at)
            assert found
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
