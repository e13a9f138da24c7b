"""Decodes rows of ids."""

import contextlib
import functools
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch

from gputok.decoders.chains import PieceChain, StepChain
from gputok.decoders.gather import DROPPED, IGNORED_ID, KEPT, SILENT, UNKNOWN, Rows, Surfaces, gather
from gputok.decoders.machine import Machine, State
from gputok.errors import IncompleteSequenceError, InvalidValueError, check_choice
from gputok.spec import PieceDecoder, Spec
from gputok.vocabulary import Vocabulary

_SHORT_ROW = 256  # Bytes. Shorter rows are decoded as one string, to save a Python step for each.


class Decoder:
    def __init__(self, spec: Spec, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.chain = (
            PieceChain(spec.decoder, vocabulary.tokens)
            if isinstance(spec.decoder, PieceDecoder)
            else StepChain(spec.decoder)
        )
        self.fates = functools.cache(self._fates)
        self.plain_texts = functools.cache(self._plain_texts)
        self._machines: dict[tuple[bool, str, str], Machine] = {}

    @functools.cached_property
    def surfaces(self) -> Surfaces | None:
        return self.chain.surfaces(self._tokens())

    def _tokens(self) -> list[str]:
        return [token or "" for token in self.vocabulary.tokens]

    def _left_out(self, skip_special_tokens: bool) -> list[int]:
        """The ids that give no text, and the gaps."""
        return np.flatnonzero(self.fates(skip_special_tokens, "skip").numpy()[:-1] != KEPT).tolist()

    def token_bytes(self, skip_special_tokens: bool) -> list[bytes]:
        table = self.chain.token_bytes(self._tokens())
        for index in self._left_out(bool(skip_special_tokens)):
            table[index] = b""
        return table

    def _plain_texts(self, skip_special_tokens: bool) -> list[str]:
        """By id, the moves that most steps of a stream are. The machine works out those left empty."""
        table = self.chain.plain_texts(self._tokens())
        for index in self._left_out(skip_special_tokens) if table else ():
            table[index] = ""
        return table

    def machine(self, skip_special_tokens: bool, errors: str, unknown_ids: str) -> Machine:
        """The state machine that all streams with these options share."""
        check_choice("errors", errors, "replace", "strict")
        check_choice("unknown_ids", unknown_ids, "raise", "skip")
        if (key := (bool(skip_special_tokens), errors, unknown_ids)) not in self._machines:
            fates = self.fates(bool(skip_special_tokens), unknown_ids).numpy().data
            self._machines[key] = Machine(
                self.chain.stages(), functools.partial(self._tokens_of, fates), errors
            )
        return self._machines[key]

    def after_prompt(
        self, ids: np.ndarray, skip_special_tokens: bool, errors: str, unknown_ids: str
    ) -> State:
        """Checks every id of a prompt, and gives the state that a stream is in after it."""
        machine = self.machine(skip_special_tokens, errors, unknown_ids)
        by_id = self.fates(bool(skip_special_tokens), unknown_ids).numpy()
        fates = by_id[ids.clip(-1, len(by_id) - 1)]
        if len(unknown := ids[(fates == UNKNOWN) & (ids != IGNORED_ID)]):
            raise self._unknown(int(unknown[0]), None)
        return machine.after_prompt(ids[(fates == KEPT) | (fates == SILENT)])

    def _fates(self, skip_special_tokens: bool, unknown_ids: str) -> torch.Tensor:
        check_choice("unknown_ids", unknown_ids, "raise", "skip")
        unknown = UNKNOWN if unknown_ids == "raise" else DROPPED
        fates = np.array(
            [unknown if token is None else KEPT for token in (*self.vocabulary.tokens, None)], np.uint8
        )
        if skip_special_tokens:
            fates[self.vocabulary.special_ids] = DROPPED
        fates[list(self.chain.silent)] = SILENT
        return torch.from_numpy(fates)

    def _tokens_of(self, fate_of: memoryview, ids: Iterable[int], row: int | None = None) -> list[str]:
        tokens, kept = self.vocabulary.tokens, []
        for index in ids:
            fate = fate_of[index if 0 <= index < len(tokens) else -1]
            if fate == UNKNOWN and index != IGNORED_ID:
                raise self._unknown(index, row)
            if fate in (KEPT, SILENT):
                kept.append(tokens[index] or "")
        return kept

    def _unknown(self, index: int, row: int | None) -> InvalidValueError:
        subject = "Cannot decode" if row is None else f"Row {row} has"
        return InvalidValueError(
            f"{subject} the id {index}, which is not in this vocabulary of size "
            f'{len(self.vocabulary.tokens)}. Pass unknown_ids="skip" to leave such ids out.'
        )

    def decode(
        self, ids: np.ndarray, offsets: np.ndarray, skip_special_tokens: bool, errors: str, unknown_ids: str
    ) -> list[str]:
        """Both arrays are contiguous int64, and the offsets have been checked."""
        check_choice("errors", errors, "replace", "strict")
        fates = self.fates(bool(skip_special_tokens), unknown_ids)

        def slowly(row: int) -> str:
            tokens = self._tokens_of(fates.numpy().data, ids[offsets[row] : offsets[row + 1]].tolist(), row)
            try:
                return self.chain.decode_tokens(tokens, errors)
            except UnicodeDecodeError:
                raise IncompleteSequenceError(
                    f"The ids of row {row} stop inside a character. "
                    'Pass errors="replace", or use decode_stream.'
                ) from None

        if not self.surfaces:
            return [slowly(row) for row in range(len(offsets) - 1)]
        rows = Rows(torch.from_numpy(ids), torch.from_numpy(offsets), len(offsets) - 1, fates)
        data, ends = gather(self.surfaces, rows)
        if ends[0] < 0:
            at = -1 - int(ends[0])
            raise self._unknown(int(ids[at]), int(np.searchsorted(offsets, at, "right")) - 1)
        texts, faulty = _strings(data, ends, errors if self.chain.replaces_like_python else "strict")
        try:
            texts = self.chain.finish(texts, errors)
        except UnicodeDecodeError:
            faulty = list(range(len(texts)))
        for row in faulty:
            texts[row] = slowly(row)
        return texts


def _strings(data: memoryview, ends: np.ndarray, errors: str) -> tuple[list[str], list[int]]:
    """The gathered rows, and which of them are not UTF-8."""
    if ends[-1] < _SHORT_ROW * (len(ends) - 1):
        with contextlib.suppress(UnicodeDecodeError):
            texts = str(data[: ends[-1] - 1], "utf-8", errors).split("\0")
            if len(texts) == len(ends) - 1:  # No row has a NUL of its own.
                return texts, []
    texts, faulty = [], []
    for start, end in pairwise(ends.tolist()):
        try:
            texts.append(str(data[start : end - 1], "utf-8", errors))
        except UnicodeDecodeError:
            faulty.append(len(texts))
            texts.append("")
    return texts, faulty
