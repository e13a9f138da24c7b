"""What a call returns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from gputok.errors import InvalidValueError, check_index
from gputok.inputs.containers import BAD_OFFSETS
from gputok.limits import IGNORED_ID
from gputok.stages.stream import INVALID_OFFSETS, INVALID_TEXT

_FAILURES = {INVALID_TEXT: "The text is not valid UTF-8.", INVALID_OFFSETS: BAD_OFFSETS}
_OUTGROWN = 'The normalised text outgrew its buffers. Use padding="longest", which can retry.'


def labels_of(ids: torch.Tensor, learnt: torch.Tensor) -> torch.Tensor:
    return torch.where(learnt, ids.long(), IGNORED_ID)


class Batch(dict[str, Any]):
    """A dict of `[rows, length]` tensors whose keys are also attributes: `model(**batch)`.

    It has only the keys that the call asked for. With `return_tensors="np"` they hold arrays.
    """

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    token_type_ids: torch.Tensor
    position_ids: torch.Tensor
    labels: torch.Tensor
    special_tokens_mask: torch.Tensor
    offset_mapping: torch.Tensor  # [rows, length, 2]
    length: torch.Tensor  # [rows]
    overflow_to_sample_mapping: torch.Tensor  # [rows]
    # In a packed batch: where its documents start, and the length of the longest.
    cu_seq_lens_q: torch.Tensor
    cu_seq_lens_k: torch.Tensor
    max_length_q: int
    max_length_k: int

    # With `return_status=True`, if the call did not synchronise: an int64 on the device, 0 if all was well.
    status: torch.Tensor | None = None

    if not TYPE_CHECKING:  # A type checker would take any misspelt name for a key.

        def __getattr__(self, name: str) -> Any:
            if name in self:
                return self[name]
            raise AttributeError(f"This Batch has no {name!r}. It has: {', '.join(self)}.")

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """A new batch on another device."""
        return self._map(lambda tensor: tensor.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(torch.Tensor.pin_memory)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        changed = Batch({k: change(v) if isinstance(v, torch.Tensor) else v for k, v in self.items()})
        changed.status = self.status
        return changed

    def word_ids(self, batch_index: int = 0) -> list[int | None]:
        """The word that each token of a row came from. Needs `return_word_ids=True`."""
        return self._listed("word_ids", batch_index)

    def sequence_ids(self, batch_index: int = 0) -> list[int | None]:
        """0 or 1 for each token of a row, by its text. Needs `return_sequence_ids=True`."""
        return self._listed("sequence_ids", batch_index)

    def _listed(self, name: str, row: int) -> list[int | None]:
        if name not in self:
            raise InvalidValueError(f"Pass return_{name}=True to the tokenizer to get {name}.")
        values = self[name][check_index("row", row, len(self[name]))].tolist()
        return [None if value < 0 else value for value in values]

    def raise_for_status(self) -> None:
        """Raises if a call with `return_status=True` met bad input, and so gave only padding."""
        if self.status is not None and (status := int(self.status)):
            raise InvalidValueError(_FAILURES.get(status, _OUTGROWN))
