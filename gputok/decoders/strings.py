"""Decodes ids by way of their token strings, in Python: for streams, and for a few tokens at a time."""

import functools
from collections.abc import Iterable
from typing import Literal, TypeAlias

import numpy as np

from gputok.decoders.batches import unknown_id_error
from gputok.decoders.chains import PieceChain, StepChain
from gputok.decoders.machine import State, StepMachine
from gputok.decoders.tables import id_flags
from gputok.errors import check_choice
from gputok.limits import IGNORED_ID
from gputok.spec import PieceDecoder, Spec
from gputok.stages.decoding.gather import IGNORED, SPECIAL, UNKNOWN
from gputok.vocabulary import Vocabulary

Errors: TypeAlias = Literal["replace", "strict"]
UnknownIds: TypeAlias = Literal["raise", "skip"]


def skipped_flags(skip_special_tokens: bool, unknown_ids: UnknownIds) -> int:
    """The flags of the ids that count as not being there."""
    check_choice("unknown_ids", unknown_ids, "raise", "skip")
    return IGNORED | (SPECIAL if skip_special_tokens else 0) | (UNKNOWN if unknown_ids == "skip" else 0)


class StringDecoder:
    def __init__(self, spec: Spec, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.chain = (
            PieceChain(spec.decoder, vocabulary.tokens)
            if isinstance(spec.decoder, PieceDecoder)
            else StepChain(spec.decoder)
        )
        self.plain_texts = functools.cache(self._plain_texts)
        self._machines: dict[tuple[int, str], StepMachine] = {}

    def token_bytes(self, skip_special_tokens: bool) -> list[bytes]:
        table = self.chain.token_bytes(self._tokens())
        for index in self._left_out(skip_special_tokens):
            table[index] = b""
        return table

    def machine(self, skip_special_tokens: bool, errors: Errors, unknown_ids: UnknownIds) -> StepMachine:
        """The state machine that all streams with these options share."""
        check_choice("errors", errors, "replace", "strict")
        if (key := (skipped_flags(skip_special_tokens, unknown_ids), errors)) not in self._machines:
            tokens_of = functools.partial(self.tokens_of, key[0])
            self._machines[key] = StepMachine(self.chain.incremental_steps(), tokens_of, errors)
        return self._machines[key]

    def after_prompt(
        self, ids: np.ndarray, skip_special_tokens: bool, errors: Errors, unknown_ids: UnknownIds
    ) -> State:
        """Checks every id of a prompt, and gives the state that a stream is in after it."""
        machine = self.machine(skip_special_tokens, errors, unknown_ids)
        skipped, flags = skipped_flags(skip_special_tokens, unknown_ids), self._flags
        own = flags[ids.clip(-1, len(flags) - 1)]
        if not skipped & UNKNOWN and len(unknown := ids[(own == UNKNOWN) & (ids != IGNORED_ID)]):
            raise unknown_id_error(int(unknown[0]), self.vocabulary.size, None)
        return machine.after_prompt(ids[(own & (skipped | UNKNOWN)) == 0])

    @functools.cached_property
    def _flags(self) -> np.ndarray:
        """By id, and one more for all others."""
        return np.append(id_flags(self.chain, self.vocabulary), UNKNOWN).astype(np.uint8)

    def _tokens(self) -> list[str]:
        return [token or "" for token in self.vocabulary.tokens]

    def _left_out(self, skip_special_tokens: bool) -> list[int]:
        """The ids that are skipped, and the gaps."""
        return np.flatnonzero(self._flags[:-1] & skipped_flags(skip_special_tokens, "skip")).tolist()

    def _plain_texts(self, skip_special_tokens: bool) -> list[str]:
        """By id, the moves that most steps of a stream are. The machine works out those left empty."""
        table = self.chain.plain_texts(self._tokens())
        for index in self._left_out(skip_special_tokens) if table else ():
            table[index] = ""
        return table

    def tokens_of(self, skipped: int, ids: Iterable[int], row: int | None = None) -> list[str]:
        """Raises for an unknown id that is not skipped."""
        tokens, flags_of, kept = self.vocabulary.tokens, self._flags.data, []
        for index in ids:
            flags = flags_of[index if 0 <= index < len(tokens) else -1]
            if not flags & (skipped | UNKNOWN):
                kept.append(tokens[index] or "")
            elif not flags & skipped and index != IGNORED_ID:
                raise unknown_id_error(index, len(tokens), row)
        return kept
