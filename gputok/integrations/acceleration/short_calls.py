"""Encodes a little text on the tokenizer's own backend, since checking for edits would take longer.

Passing such a call on to the original would make it slower by the time that it took to get here.
This route wins that time back: it builds one `BatchEncoding`, where the original builds two.
"""

from typing import Any

import torch
from transformers import BatchEncoding

from gputok.integrations.acceleration.call import Rows, columns_wanted, configure_backend
from gputok.integrations.private_names import EncodeOptions, overridden_encoding_step, warn_if_too_long

# Each column's name in a `tokenizers.Encoding`.
_ATTRIBUTES = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
    "offset_mapping": "offsets",
}


def encode(tokenizer: Any, rows: Rows, keywords: dict[str, Any]) -> Any:
    """The `BatchEncoding`, or None for an unusual call, which the original then does."""
    try:
        options = EncodeOptions(**keywords)
    except TypeError:
        return None
    is_unusual = options.return_length or options.return_overflowing_tokens or not rows.texts
    if is_unusual or overridden_encoding_step(tokenizer):
        return None
    encodings = configure_backend(tokenizer, options).encode_batch(
        rows.inputs(),
        add_special_tokens=options.add_special_tokens,
        is_pretokenized=options.is_split_into_words,
    )
    warn_if_too_long(tokenizer, encodings, options)
    names = columns_wanted(tokenizer, options)
    if not rows.is_batch and options.return_tensors is None:
        return BatchEncoding({name: getattr(encodings[0], _ATTRIBUTES[name]) for name in names}, encodings)
    data = {name: [getattr(row, _ATTRIBUTES[name]) for row in encodings] for name in names}
    if options.return_tensors == "pt" and len(encodings) == 1:  # One row needs no check of its shape.
        tensors = {name: torch.tensor(values, dtype=torch.int64) for name, values in data.items()}
        return BatchEncoding(tensors, encodings)
    return BatchEncoding(data, encodings, options.return_tensors)
