"""Runs a call on gputok, and shapes the ragged columns that it gives as transformers' results."""

from itertools import pairwise
from typing import Any

import torch
from transformers import BatchEncoding

from gputok.collate.padding import pad_sequences
from gputok.integrations.calls import TokenizerCall
from gputok.integrations.encodings import Encodings, EncodingSource
from gputok.integrations.lists import int_rows, padded, pair_rows
from gputok.integrations.private_names import EncodeOptions
from gputok.ragged import Ragged

Columns = dict[str, Any]  # By transformers' names: each a list of rows, or a matrix.


def encode(source: EncodingSource, call: TokenizerCall) -> tuple[BatchEncoding, list[int]]:
    """The result, and the length of each of its rows."""
    tok, rows, options, keywords = source.tok, call.rows, call.options, call.keywords()
    templates = tok._vocabulary.spec.templates
    has_types = any(slot.type_id for slot in (templates.single if rows.pairs is None else templates.pair))
    keywords["return_token_type_ids"] = has_types and "token_type_ids" in call.columns
    keywords["return_special_tokens_mask"] = bool(options.return_special_tokens_mask)
    keywords["return_offsets_mapping"] = bool(options.return_offsets_mapping)
    ragged = tok.encode_batch(rows.texts, rows.pairs, **keywords)
    ragged = ragged if ragged.ids.is_cpu else ragged.to("cpu")

    spans = list(pairwise(ragged.offsets.tolist()))
    lengths = [end - start for start, end in spans]
    least = call.padded_length(lengths)
    lengths = [max(length, least) for length in lengths] if least else lengths
    # Given lists, BatchEncoding makes what it can of rows that are empty or uneven, or raises.
    if options.return_tensors in ("pt", "np") and len(set(lengths)) == 1 and lengths[0]:
        columns = _matrices(ragged, call, lengths[0])
    else:
        columns = _lists(ragged, spans, call, least)
    windows = ragged.overflow_to_sample_mapping
    samples = list(range(len(lengths))) if windows is None else windows.tolist()
    encodings = Encodings(source, call, samples, least)
    result = batch_encoding(columns, encodings, options, rows.is_batch, samples, 1 + (rows.pairs is not None))
    vars(result)["word_ids"] = encodings.word_ids  # The method would have a whole Encoding made.
    return result, lengths


def batch_encoding(
    columns: Columns,
    encodings: list[Any],
    options: EncodeOptions,
    is_batch: bool,
    samples: list[int],
    sequences: int,
) -> BatchEncoding:
    """`samples` has the text that each row is from, and `sequences` is 2 for pairs."""
    ids = columns["input_ids"]
    if not (is_batch or options.return_tensors is not None or options.return_overflowing_tokens):
        columns = {name: rows[0] for name, rows in columns.items()}
    if options.return_length:
        columns["length"] = list(map(len, ids)) if isinstance(ids, list) else [ids.shape[1]] * len(ids)
    if options.return_overflowing_tokens:
        columns["overflow_to_sample_mapping"] = list(samples)
    return BatchEncoding(columns, encodings or None, options.return_tensors, n_sequences=sequences)


def _matrices(ragged: Ragged, call: TokenizerCall, width: int) -> Columns:
    """Torch owns their memory, and no array shares a tensor's, so that it can be resized."""
    side, pad_id, pad_type_id, _ = call.filling or ("right", 0, 0, "")
    batch = pad_sequences(ragged, pad_id, width, side)
    if "token_type_ids" in call.columns:
        if "token_type_ids" not in batch:
            batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
        if pad_type_id:
            batch["token_type_ids"].masked_fill_(batch["attention_mask"] == 0, pad_type_id)
    as_numpy = call.options.return_tensors == "np"
    return {name: batch[name].numpy() if as_numpy else batch[name] for name in call.columns}


def _lists(ragged: Ragged, spans: list[tuple[int, int]], call: TokenizerCall, least: int) -> Columns:
    known, columns = {"input_ids": ragged.ids, **ragged.columns}, Columns()
    for name in call.columns:
        if name in known:
            columns[name] = (pair_rows if name == "offset_mapping" else int_rows)(known[name].numpy(), spans)
        else:
            one = [int(name == "attention_mask")]
            columns[name] = [one * (end - start) for start, end in spans]
    if call.filling:
        side, pad_id, pad_type_id, _ = call.filling
        fillers = {"input_ids": pad_id, "token_type_ids": pad_type_id, "attention_mask": 0}
        for name, rows in columns.items():
            filler = (0, 0) if name == "offset_mapping" else fillers.get(name, 1)
            columns[name] = [padded(row, least, filler, side) for row in rows]
    return columns
