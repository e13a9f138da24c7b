"""Padding and masks for ids that came from elsewhere."""

from typing import Any

import numpy as np
import torch

from gputok.backends.devices import collator_for
from gputok.backends.request import Frame, Padding, Tokens
from gputok.batch import Batch
from gputok.errors import InvalidTypeError, check_choice, check_count
from gputok.ragged import as_ragged


def pad_sequences(
    sequences: Any, pad_id: int, max_length: int | None = None, padding_side: str = "right"
) -> Batch:
    """Pads id lists, tensors or a `Ragged` into int64 `input_ids` and `attention_mask`.

    The result is on the ids' device. `max_length` pads, and truncates, to exactly that length.
    A `Ragged`'s columns are padded too.
    """
    check_choice("padding_side", padding_side, "right", "left")
    pad_id, given = check_count("pad_id", pad_id, least=-(1 << 62)), as_ragged(sequences)
    collator = collator_for(given.device)
    rows = given.to(collator.device)
    if max_length is None:
        max_length = int(rows.lengths.max()) if len(rows) else 0
    width = check_count("max_length", max_length)
    tokens = Tokens(rows.ids, rows.offsets, rows.offsets[1:], len(rows), None, rows.columns)
    padding = Padding(width, pad_id, padding_side == "left", False, torch.int64)
    frame = Frame(limit=width)
    matrix = collator.pad(tokens, frame, padding)
    batch = Batch(input_ids=matrix.ids, attention_mask=matrix.mask)
    batch |= {name: collator.pad_column(tokens, frame, padding, name) for name in tokens.columns}
    return batch.to(given.device)


def attention_mask(input_ids: Any, pad_id: int) -> torch.Tensor:
    """1 wherever the id is not `pad_id`, as int64 on the ids' device.

    If `pad_id` is also a real token, such as eos, this hides it. A tokenizer's own masks come from
    lengths, and do not.
    """
    pad_id = check_count("pad_id", pad_id, least=-(1 << 62))
    try:
        ids = input_ids if isinstance(input_ids, torch.Tensor) else torch.tensor(np.asarray(input_ids))
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(
            "input_ids must be integers in rows of equal length. Use pad_sequences."
        ) from error
    if ids.numel() and ids.is_floating_point():
        raise InvalidTypeError(f"input_ids must be integers, not {ids.dtype}.")
    return (ids.long() != pad_id).long()
