"""Decodes a batch of ids on a mirror."""

from typing import Any

import numpy as np
import torch

from gputok.integrations.acceleration.mirror import Mirror
from gputok.integrations.acceleration.report import Declined
from gputok.integrations.private_names import cleans_up_spaces
from gputok.ragged import as_ragged

_OPTIONS = {"skip_special_tokens", "clean_up_tokenization_spaces"}
_ID_LIMIT = 1 << 32  # tokenizers raises for an id that is negative, or is not below this.


def count_ids(rows: Any) -> int | None:
    """The number of ids in a matrix or a list of rows. None for anything else, such as one row."""
    if isinstance(rows, list | tuple):
        return sum(map(len, rows)) if rows and all(map(_is_row, rows)) else None
    if isinstance(rows, torch.Tensor | np.ndarray) and rows.ndim == 2:
        return rows.shape[0] * rows.shape[1]
    return None


def _is_row(row: Any) -> bool:
    return isinstance(row, list | tuple) or getattr(row, "ndim", None) == 1


def skips_special_tokens(keywords: dict[str, Any]) -> bool:
    """Declines a call whose options gputok might not match."""
    if unknown := keywords.keys() - _OPTIONS:
        raise Declined(f"gputok does not know the option {min(unknown)}")
    skips = keywords.get("skip_special_tokens", False)
    if not isinstance(skips, bool):
        raise Declined("an option that should be True or False is neither")
    return skips


def decode(tokenizer: Any, mirror: Mirror, rows: Any, keywords: dict[str, Any]) -> list[str]:
    if not mirror.decodes_like(tokenizer.backend_tokenizer):
        raise Declined("a token was added again with other flags")
    ragged = as_ragged(rows).to("cpu")
    ids = ragged.ids.numpy()
    if ids.min(initial=0) < 0 or ids.max(initial=0) >= _ID_LIMIT:
        raise Declined("an id is out of range")
    skips = skips_special_tokens(keywords)
    texts = mirror.tok.batch_decode(ragged, skip_special_tokens=skips, unknown_ids="skip")
    if cleans_up_spaces(tokenizer, keywords.get("clean_up_tokenization_spaces")):
        return list(map(tokenizer.clean_up_tokenization, texts))
    return texts
