"""How users learn what was accelerated."""

import logging
from typing import NamedTuple

logger = logging.getLogger("gputok")


class AccelerationReport(NamedTuple):
    accelerated: int  # The number of calls that ran on gputok.
    original: dict[str, int]  # For each reason, the number of calls that it left to the original.
    obstacle: str | None  # Why no call can run on gputok as the tokenizer is now, if that is so.


class Declined(Exception):
    """The original has to do this call. The message says why. It never reaches the caller."""


def log_fallback(tokenizer: object, reason: str) -> None:
    logger.warning(
        "gputok leaves work to the original %s, with the same results at the usual speed, because %s. "
        "gputok.acceleration_report(tokenizer) has the details.",
        type(tokenizer).__name__,
        reason.rstrip("."),
    )
