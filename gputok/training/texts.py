"""Takes a stream of texts in batches of a bounded size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.inputs import containers

_ARROW_ROWS = 1024


def batches_of(texts: Any, chars: int) -> Iterator[tuple[list[str], int]]:
    """Lists of about so many characters, each with the number that it has. An item may be a list of texts."""
    batch: list[str] = []
    rows = size = 0
    for item in _items_of(texts):
        if isinstance(item, str):
            batch.append(item)
            size += len(item) + 1
        else:
            listed = _checked(item if isinstance(item, list | tuple) else [item], rows + len(batch))
            batch += listed
            size += sum(map(len, listed)) + len(listed)
        if size >= chars:
            yield batch, size - len(batch)
            batch, rows, size = [], rows + len(batch), 0
    if batch:
        yield batch, size - len(batch)


def _checked(texts: Sequence[Any], first_row: int) -> Sequence[str]:
    for row, text in enumerate(texts, first_row):
        if not isinstance(text, str):
            raise InvalidTypeError(f"Row {row} is {type(text).__name__}, not str: {text!r:.60}")
    return texts


def _items_of(texts: Any) -> Iterable[Any]:
    if isinstance(texts, str):
        return [texts]
    if containers.is_arrow(texts):
        return (texts.slice(at, _ARROW_ROWS).to_pylist() for at in range(0, len(texts), _ARROW_ROWS))
    is_iterable = isinstance(texts, Iterable) or hasattr(texts, "__getitem__")  # Such as torch's Dataset.
    if not is_iterable or isinstance(texts, bytes | bytearray | Mapping) or getattr(texts, "ndim", 1) != 1:
        raise InvalidTypeError(f"texts must be an iterable of strings, not {type(texts).__name__}.")
    return texts


def check_unicode(batch: list[str], first_row: int) -> None:
    for row, text in enumerate(batch, first_row):
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidValueError(f"Row {row} has a lone surrogate at position {error.start}.") from None
