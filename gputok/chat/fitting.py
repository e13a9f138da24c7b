"""Fits a conversation into a number of tokens by dropping its oldest exchanges."""

from collections.abc import Callable, Sequence

import numpy as np

from gputok.chat.messages import SYSTEM_ROLES, Message, leading_system
from gputok.errors import InvalidValueError

_GUESSES = 5  # After this many estimates, the search halves its range instead.


class TooLongError(InvalidValueError):
    """A conversation's system prompt and last exchange alone have more tokens than `max_length`."""


def exchange_starts(messages: Sequence[Message], last_kept: int) -> list[int]:
    """Where what is kept may start, up to the message `last_kept`. The first keeps everything.

    An exchange starts with a user's message, or with the system messages just before one.
    """
    starts = [len(leading_system(messages))]
    for index in range(starts[0] + 1, last_kept + 1):
        if messages[index].get("role") != "user" or _is_amid_call(messages, index):
            continue
        while messages[index - 1].get("role") in SYSTEM_ROLES:
            index -= 1
        starts.append(index)
    return starts


def _is_amid_call(messages: Sequence[Message], index: int) -> bool:
    """Whether a user's message is a tool's result, or stands between a call and its result."""
    is_before_result = index + 1 < len(messages) and messages[index + 1].get("role") == "tool"
    return is_before_result or bool(messages[index - 1].get("tool_calls"))


def first_that_fits(sizes: np.ndarray, whole: int, budget: int, count: Callable[[int], int]) -> int:
    """The first of some ever shorter conversations that has at most `budget` tokens.

    `whole` is the first's tokens, which are too many, and `count(k)` renders the kth to count its own.
    `sizes` are about proportional to those counts, so a line through the latest two finds the answer
    in two or three renderings.
    """
    too_long, fits = 0, len(sizes)
    latest, tokens, slope, tries = 0, whole, 1.0, 0
    while too_long + 1 < fits:
        estimates = tokens + slope * (sizes - sizes[latest])
        guess = int(np.count_nonzero(estimates > budget)) if tries < _GUESSES else (too_long + fits) // 2
        guess = min(max(guess, too_long + 1), fits - 1)
        counted = count(guess)
        slope = (tokens - counted) / (sizes[latest] - sizes[guess])
        too_long, fits = (guess, fits) if counted > budget else (too_long, guess)
        latest, tokens, tries = guess, counted, tries + 1
    if fits == len(sizes):
        raise TooLongError(
            f"Conversation {{row}} has {tokens} tokens with only its system prompt and last exchange, but "
            f"max_length leaves room for {budget}. Raise it, or pass truncation=True to cut tokens.",
            row=0,
        )
    return fits
