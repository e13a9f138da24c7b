"""What a call asks of the engine, and what it gets back."""

from typing import NamedTuple, TypeVar

import torch

from gputok.stages.added import MATCH_SPECIAL

Result = TypeVar("Result")  # What a caller makes of the tokens.

NO_LIMIT = 1 << 62
# The columns of `Tokens.details`.
CHAR_START, CHAR_END, WORD, LEADING_BLANKS, TRAILING_BLANKS = range(5)


class Request(NamedTuple):
    specials: int = MATCH_SPECIAL
    limit: int = NO_LIMIT  # Tokens of each row that matter. A row may come back with more.
    keep_end: bool = False
    details: bool = False
    dropout: float = 0.0
    seed: int = 0
    replace_errors: bool = False


class Tokens(NamedTuple):
    """Row k is `ids[starts[k] : ends[k]]`. No template has been applied."""

    ids: torch.Tensor  # int32
    starts: torch.Tensor  # int64, at least `rows` long.
    ends: torch.Tensor
    rows: int
    longest: int | None = None  # Of any row. Known only where the rows lie end to end and fill `ids`.
    details: torch.Tensor | None = None  # int32 [token, 5]


class BadText(Exception):
    """Some row is not valid Unicode. The engine finds out which."""
