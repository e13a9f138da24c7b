"""Decides, for each call of one tokenizer, whether gputok or the original does it, and keeps count."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

from gputok.errors import GputokError
from gputok.integrations.acceleration import decoding, results, short_calls
from gputok.integrations.acceleration.call import Rows, read_options, read_rows, start_call
from gputok.integrations.acceleration.report import AccelerationReport, Declined, log_fallback, logger
from gputok.integrations.acceleration.snapshot import check_plain_tokens
from gputok.integrations.acceleration.tracker import Tracker
from gputok.integrations.private_names import overridden_decoding_step, warn_if_too_long

# Reasons to choose the original because it is quicker. They are counted, but not logged.
SHORT = "the input is short"
WORDS = "the input is not whole texts"  # With lists of words, callers go on to `word_ids`.
TOKENS = "tokenize() reads the original's tokens"

# A call pays from about this many characters, or ids, with each row counted as some more.
LEAST_SIZE = 1000
_SIZE_OF_A_ROW = 30


class Accelerator:
    def __init__(self, device: Any = "cpu") -> None:
        self._tracker = Tracker(device)
        self._calls: Counter[str | None] = Counter()  # By reason; None is gputok.
        self._has_logged = False

    def __deepcopy__(self, memo: Any) -> "Accelerator":
        """The copy has another backend, but its tracker keeps the old mirrors alive for it to find."""
        twin = Accelerator()
        twin._tracker, twin._has_logged = copy.copy(self._tracker), self._has_logged
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """`datasets` hashes a tokenizer's attributes to name its cache, so this is the same in every run."""
        return Accelerator, ()

    def prepare(self, tokenizer: Any) -> None:
        """Builds the tables now rather than in the first call, and says if that cannot be done."""
        if obstacle := self._obstacle(tokenizer):
            self._log_once(tokenizer, obstacle)

    def report(self, tokenizer: Any) -> AccelerationReport:
        calls = dict(self._calls)
        original = {reason: count for reason, count in calls.items() if reason}
        return AccelerationReport(calls.get(None, 0), original, self._obstacle(tokenizer))

    def encode(
        self, tokenizer: Any, original: Callable[..., Any], text: Any, pair: Any, keywords: dict[str, Any]
    ) -> Any:
        rows = None if keywords.get("is_split_into_words") else read_rows(text, pair)
        if rows is None:
            self._calls[WORDS] += 1
            return original(text, pair, **keywords)
        size = rows.characters() + _SIZE_OF_A_ROW * len(rows.texts)
        if not rows.texts or size < LEAST_SIZE + self._tracker.snapshot_cost:
            self._calls[SHORT] += 1
            result = short_calls.encode(tokenizer, rows, keywords)
            return original(text, pair, **keywords) if result is None else result
        return self._first_of(
            tokenizer,
            lambda: self._encode(tokenizer, rows, size, keywords),
            lambda: original(text, pair, **keywords),
        )

    def decode(
        self, tokenizer: Any, original: Callable[..., Any], rows: Any, keywords: dict[str, Any]
    ) -> Any:
        size = decoding.count_ids(rows)
        if size is None or size < LEAST_SIZE + self._tracker.snapshot_cost:
            return original(rows, **keywords)  # Only large batches of ids are counted.
        return self._first_of(
            tokenizer,
            lambda: self._decode(tokenizer, rows, size, keywords),
            lambda: original(rows, **keywords),
        )

    def _first_of(self, tokenizer: Any, on_gputok: Callable[[], Any], original: Callable[[], Any]) -> Any:
        """gputok's result, or else the original's."""
        try:
            result = on_gputok()
        except Declined as declined:
            reason = str(declined)
        except GputokError as error:
            logger.debug("gputok refused a call: %s", error)
            reason = "gputok's own interface refuses such a call"
        else:
            self._calls[None] += 1
            logger.debug("A call of %s ran on gputok.", type(tokenizer).__name__)
            return result
        result = original()  # If the call is wrong, this raises the usual error, and nothing is logged.
        self._calls[reason] += 1
        logger.debug("A call of %s ran on the original, because %s.", type(tokenizer).__name__, reason)
        if reason != TOKENS:
            self._log_once(tokenizer, reason)
        return result

    def _encode(self, tokenizer: Any, rows: Rows, size: int, keywords: dict[str, Any]) -> Any:
        if "padding_strategy" not in keywords:  # Every caller but `tokenize` passes it.
            raise Declined(TOKENS)
        options = read_options(tokenizer, keywords)
        call = start_call(tokenizer, rows, options)
        snapshot, mirror = self._tracker.mirror(tokenizer.backend_tokenizer, size)
        if options.split_special_tokens:
            check_plain_tokens(tokenizer.backend_tokenizer, snapshot, splits=True)
        result, lengths = results.encode(mirror, call)
        warn_if_too_long(tokenizer, map(range, dict.fromkeys(lengths)), options)
        return result

    def _decode(self, tokenizer: Any, rows: Any, size: int, keywords: dict[str, Any]) -> list[str]:
        if step := overridden_decoding_step(tokenizer):
            raise Declined(f"its class overrides {step}")
        snapshot, mirror = self._tracker.mirror(tokenizer.backend_tokenizer, size)
        if decoding.skips_special_tokens(keywords):
            check_plain_tokens(tokenizer.backend_tokenizer, snapshot, splits=False)
        return decoding.decode(tokenizer, mirror, rows, keywords)

    def _obstacle(self, tokenizer: Any) -> str | None:
        try:
            self._tracker.mirror(tokenizer.backend_tokenizer)
        except Declined as declined:
            return str(declined)
        return None

    def _log_once(self, tokenizer: Any, reason: str) -> None:
        has_logged, self._has_logged = self._has_logged, True
        if not has_logged:
            log_fallback(tokenizer, reason)
