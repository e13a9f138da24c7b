"""Takes a stream of texts in batches of a bounded size."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.inputs import containers
from gputok.inputs.batching import batched

_ARROW_ROWS = 1024


def batches_of(texts: object, chars: int) -> Iterator[list[str]]:
    """Lists of about so many characters. An item of `texts` may itself be a list of texts."""
    return batched(_checked(_items_of(texts)), chars, len)


def _checked(items: Iterable[object]) -> Iterator[str]:
    texts = chain.from_iterable(item if isinstance(item, list | tuple) else (item,) for item in items)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InvalidTypeError(f"Row {{row}} is {type(text).__name__}, not str.", row=row)
        yield text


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
            raise InvalidValueError(
                f"Row {{row}} has a lone surrogate at position {error.start}.", row=row
            ) from None
