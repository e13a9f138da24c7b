"""Every error that gputok raises. Each is also the built-in that a caller would catch."""

import contextlib
import importlib.util
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex


class GputokError(Exception):
    """The base of all of gputok's errors.

    One that is about a row of a batch has that `row`'s number, which replaces "{row}" in its message.
    """

    row: int | None = None

    def __init__(self, *arguments: object, row: int | None = None) -> None:
        super().__init__(*arguments)
        if row is not None:
            self._message = str(arguments[0])
            self.move_to(row)

    def move_to(self, row: int) -> None:
        """Gives the row another number."""
        self.row, self.args = int(row), (self._message.replace("{row}", str(row), 1),)


class InvalidValueError(GputokError, ValueError):
    """An argument, a row or an id has a value that cannot be used."""


class InvalidTypeError(GputokError, TypeError):
    """An argument or a row has the wrong type, or a keyword does not exist."""


class RowIndexError(GputokError, IndexError):
    """There is no such row."""


class NotFoundError(GputokError, FileNotFoundError):
    """A file, a folder or a hub repository is missing or out of reach."""


class FormatError(GputokError, ValueError):
    """A file is corrupt, or is not what it was taken for."""


class UnsupportedError(GputokError, ValueError):
    """A component or a pattern cannot be reproduced exactly, or is beyond a stated limit."""


class IncompleteSequenceError(GputokError, ValueError):
    """Strict decoding met ids that stop inside a character."""


class DeviceError(GputokError, RuntimeError):
    """A device is missing, or cannot be used from this process."""


class StorageError(GputokError, OSError):
    """A file could not be read or written."""


class MissingExtraError(GputokError, ImportError):
    """A feature needs an optional dependency that is not installed."""


@contextlib.contextmanager
def renumbering(rows: int | Sequence[int] | Callable[[int], int]) -> Iterator[None]:
    """Around work on part of a batch: an error names its row in the whole.

    `rows` is the number of the part's first row, or of each of its rows, or a function that gives it.
    """
    try:
        yield
    except GputokError as error:
        if (row := error.row) is not None:
            error.move_to(rows + row if isinstance(rows, int) else rows(row) if callable(rows) else rows[row])
        raise


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise InvalidValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def check_whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r:.60}.") from None


def check_index(name: str, value: object, count: int) -> int:
    """A place among `count`, from an index that may be negative."""
    if not -count <= (index := check_whole(name, value)) < count:
        raise RowIndexError(f"There is no {name} {index} among {count}.")
    return index % count


def check_count(name: str, value: object, least: int = 0) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r}.")
    if not least <= operator.index(value) < 1 << 62:
        raise InvalidValueError(f"{name} must be at least {least} and below 2**62, not {value}.")
    return operator.index(value)


def check_installed(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise MissingExtraError(f"This needs {module}: install gputok with its `{extra}` extra.")
