"""Decides, for each call of one tokenizer, whether gputok or the original does it, and keeps count.

Nothing here raises an error of its own. A wrong call is declined, and the original then raises.
"""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tokenizers
import torch
from transformers import BatchEncoding, TokenizersBackend

from gputok.errors import GputokError
from gputok.integrations import results
from gputok.integrations.acceleration.mirror import Mirror
from gputok.integrations.acceleration.report import AccelerationReport, Declined, log_fallback, logger
from gputok.integrations.acceleration.snapshot import check_plain_tokens
from gputok.integrations.acceleration.tracker import Tracker
from gputok.integrations.calls import Rows, TokenizerCall, columns_wanted, read_call, read_rows
from gputok.integrations.private_names import (
    EncodeOptions,
    cleans_up_spaces,
    overridden_decoding_step,
    overridden_encoding_step,
    warn_if_too_long,
)
from gputok.ragged import as_ragged
from gputok.tokenizer import Device

Result = TypeVar("Result")
Keywords = dict[str, Any]

# Reasons that are counted, but not logged: the original is quicker, or is about to raise.
SHORT = "the input is short"
NOT_TEXT = "the input is not texts or words"
TOKENS = "tokenize() reads the original's tokens"

# A call pays from about this many characters, or ids, with each row counted as some more.
LEAST_SIZE = 1000
_SIZE_OF_A_ROW = 30
_ID_LIMIT = 1 << 32  # tokenizers raises for an id that is negative, or is not below this.
# Each column's name in a `tokenizers.Encoding`, if it has another.
_ATTRIBUTES = {"input_ids": "ids", "token_type_ids": "type_ids", "offset_mapping": "offsets"}


class Accelerator:
    def __init__(self, device: Device = "cpu") -> None:
        self._tracker = Tracker(device)
        self._calls: Counter[str | None] = Counter()  # By reason; None is gputok.
        self._has_logged = False

    def __deepcopy__(self, memo: object) -> "Accelerator":
        """The copy has another backend, but its tracker keeps the old mirrors alive for it to find."""
        other = Accelerator()
        other._tracker, other._has_logged = copy.copy(self._tracker), self._has_logged
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """`datasets` hashes a tokenizer's attributes to name its cache, so this is the same in every run."""
        return Accelerator, ()

    def prepare(self, tokenizer: TokenizersBackend) -> None:
        """Builds the tables now rather than in the first call, and says if that cannot be done."""
        if obstacle := self._obstacle(tokenizer):
            self._log_once(tokenizer, obstacle)

    def report(self, tokenizer: TokenizersBackend) -> AccelerationReport:
        calls = dict(self._calls)
        original = {reason: count for reason, count in calls.items() if reason}
        return AccelerationReport(calls.get(None, 0), original, self._obstacle(tokenizer))

    def encode(
        self,
        tokenizer: TokenizersBackend,
        original: Callable[..., BatchEncoding],
        text: object,
        pair: object,
        keywords: Keywords,
    ) -> BatchEncoding:
        rows = read_rows(text, pair, bool(keywords.get("is_split_into_words")))
        if rows is None:
            self._calls[NOT_TEXT] += 1
            return original(text, pair, **keywords)
        size = rows.characters() + _SIZE_OF_A_ROW * len(rows.texts)
        if not rows.texts or size < LEAST_SIZE + self._tracker.snapshot_cost:
            self._calls[SHORT] += 1
            result = _encode_on_backend(tokenizer, rows, keywords)
            return original(text, pair, **keywords) if result is None else result
        return self._first_of(
            tokenizer,
            lambda: self._encode(tokenizer, rows, size, keywords),
            lambda: original(text, pair, **keywords),
        )

    def decode(
        self,
        tokenizer: TokenizersBackend,
        original: Callable[..., str | list[str]],
        rows: object,
        keywords: Keywords,
    ) -> str | list[str]:
        size = count_ids(rows)
        if size is None or size < LEAST_SIZE + self._tracker.snapshot_cost:
            return original(rows, **keywords)  # Only large batches of ids are counted.
        return self._first_of(
            tokenizer,
            lambda: self._decode(tokenizer, rows, size, keywords),
            lambda: original(rows, **keywords),
        )

    def _first_of(
        self, tokenizer: TokenizersBackend, on_gputok: Callable[[], Result], original: Callable[[], Result]
    ) -> Result:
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

    def _encode(
        self, tokenizer: TokenizersBackend, rows: Rows, size: int, keywords: Keywords
    ) -> BatchEncoding:
        if "padding_strategy" not in keywords:  # Every caller but `tokenize` passes it.
            raise Declined(TOKENS)
        call = _start_call(tokenizer, rows, keywords)
        snapshot, mirror = self._tracker.mirror(tokenizer.backend_tokenizer, size)
        if call.options.split_special_tokens:
            check_plain_tokens(tokenizer.backend_tokenizer, snapshot, splits=True)
        if call.truncating:
            _read_whole_texts(mirror, call)
        result, lengths = results.encode(mirror.source, call)
        if max(lengths) > tokenizer.model_max_length:
            warn_if_too_long(tokenizer, map(range, dict.fromkeys(lengths)), call.options)
        return result

    def _decode(self, tokenizer: TokenizersBackend, rows: Any, size: int, keywords: Keywords) -> list[str]:
        if step := overridden_decoding_step(tokenizer):
            raise Declined(f"its class overrides {step}")
        if unknown := keywords.keys() - {"skip_special_tokens", "clean_up_tokenization_spaces"}:
            raise Declined(f"gputok does not know the option {min(unknown)}")
        _check_switches(skips := keywords.get("skip_special_tokens", False))
        snapshot, mirror = self._tracker.mirror(tokenizer.backend_tokenizer, size)
        if skips:
            check_plain_tokens(tokenizer.backend_tokenizer, snapshot, splits=False)
        if not mirror.decodes_like(tokenizer.backend_tokenizer):
            raise Declined("a token was added again with other flags")
        ragged = as_ragged(rows).to("cpu")
        ids = ragged.ids.numpy()
        if ids.min(initial=0) < 0 or ids.max(initial=0) >= _ID_LIMIT:
            raise Declined("an id is out of range")
        texts = mirror.tok.batch_decode(ragged, skip_special_tokens=skips, unknown_ids="skip")
        if cleans_up_spaces(tokenizer, keywords.get("clean_up_tokenization_spaces")):
            return list(map(tokenizer.clean_up_tokenization, texts))
        return texts

    def _obstacle(self, tokenizer: TokenizersBackend) -> str | None:
        try:
            self._tracker.mirror(tokenizer.backend_tokenizer)
        except Declined as declined:
            return str(declined)
        return None

    def _log_once(self, tokenizer: TokenizersBackend, reason: str) -> None:
        has_logged, self._has_logged = self._has_logged, True
        if not has_logged:
            log_fallback(tokenizer, reason)


def count_ids(rows: object) -> int | None:
    """The number of ids in a matrix or a list of rows. None for anything else, such as one row."""
    if isinstance(rows, list | tuple):
        are_rows = (isinstance(row, list | tuple) or getattr(row, "ndim", None) == 1 for row in rows)
        return sum(map(len, rows)) if rows and all(are_rows) else None
    if isinstance(rows, torch.Tensor | np.ndarray) and rows.ndim == 2:
        return rows.shape[0] * rows.shape[1]
    return None


def _check_switches(*values: object) -> None:
    if set(map(type, values)) != {bool}:
        raise Declined("an option that should be True or False is neither")


def _start_call(tokenizer: TokenizersBackend, rows: Rows, keywords: Keywords) -> TokenizerCall:
    """Declines a call whose result gputok might not match."""
    known = {name: value for name, value in keywords.items() if name in EncodeOptions._field_defaults}
    for name in keywords.keys() - known.keys():
        if keywords[name] is not None and keywords[name] is not False:
            raise Declined(f"gputok does not know the option {name}")
    if step := overridden_encoding_step(tokenizer):
        raise Declined(f"its class overrides {step}")
    # Its settings are not read back from the backend, where another thread may have put its own by now.
    call = read_call(tokenizer, rows, EncodeOptions(**known))
    options, is_pair = call.options, rows.pairs is not None
    _check_switches(options.add_special_tokens, options.split_special_tokens, options.is_split_into_words)
    if options.return_tensors is not None and torch.get_default_device().type != "cpu":
        raise Declined("torch's default device is not the CPU")
    backend = _configured_backend(tokenizer, options)
    if call.truncating:
        template = backend.num_special_tokens_to_add(is_pair) * options.add_special_tokens
        if call.truncating.max_length - template <= options.stride:
            raise Declined("max_length leaves no room for text")
        if is_pair and (options.stride or options.return_overflowing_tokens):
            raise Declined("it cuts pairs into windows")
    return call


def _configured_backend(tokenizer: TokenizersBackend, options: EncodeOptions) -> tokenizers.Tokenizer:
    """Leaves a call's settings on the backend, as the original does, since they are saved with it."""
    backend, splits = tokenizer.backend_tokenizer, options.split_special_tokens
    tokenizer.set_truncation_and_padding(
        padding_strategy=options.padding_strategy,
        truncation_strategy=options.truncation_strategy,
        max_length=options.max_length,
        stride=options.stride,
        pad_to_multiple_of=options.pad_to_multiple_of,
        padding_side=options.padding_side,
    )
    splits = tokenizer.split_special_tokens if splits is None else splits
    if backend.encode_special_tokens != splits:
        backend.encode_special_tokens = splits
    return backend


def _read_whole_texts(mirror: Mirror, call: TokenizerCall) -> None:
    """gputok stops reading a text where it is truncated, but the original raises for a fault anywhere."""
    if call.options.is_split_into_words:
        return  # Words are always read whole.
    texts: list[Any] = call.rows.texts + (call.rows.pairs or [])
    if mirror.may_reject_text:
        mirror.tok.encode_batch(texts, split_special_tokens=call.options.split_special_tokens)
    try:
        for text in texts:
            if not text.isascii():
                text.encode("utf-16")  # The quickest of Python's ways to find a lone surrogate.
    except UnicodeEncodeError as error:
        raise Declined("a text holds a lone surrogate") from error


def _encode_on_backend(tokenizer: TokenizersBackend, rows: Rows, keywords: Keywords) -> BatchEncoding | None:
    """For so little text that checking for edits would take longer. None if the call is unusual.

    Passing it on to the original would make it slower by the time that it took to get here. This route
    wins that time back: it builds one `BatchEncoding`, where the original builds two.
    """
    try:
        options = EncodeOptions(**keywords)
    except TypeError:
        return None
    if options.return_overflowing_tokens or not rows.texts or overridden_encoding_step(tokenizer):
        return None
    encodings = _configured_backend(tokenizer, options).encode_batch(
        rows.inputs(),
        add_special_tokens=options.add_special_tokens,
        is_pretokenized=options.is_split_into_words,
    )
    warn_if_too_long(tokenizer, encodings, options)
    columns: results.Columns = {
        name: [getattr(row, _ATTRIBUTES.get(name, name)) for row in encodings]
        for name in columns_wanted(tokenizer, options)
    }
    return results.batch_encoding(columns, encodings, options, rows.is_batch, [], encodings[0].n_sequences)
