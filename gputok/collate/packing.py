"""Documents end to end in one row, with no padding."""

from collections.abc import Mapping

import torch

from gputok.batch import Batch, labels_of
from gputok.errors import InvalidValueError
from gputok.ragged import Ragged, as_ragged


def pack_rows(rows: Ragged) -> Batch:
    """Empty rows are left out, and the first token of each has no label. Columns are kept, as one row."""
    bounds = rows.offsets.unique_consecutive()
    lengths = bounds.diff()
    starts = bounds[:-1].repeat_interleave(lengths, output_size=len(rows.ids))
    positions = torch.arange(len(rows.ids), device=rows.device) - starts
    longest, cumulative = int(lengths.max()) if len(lengths) else 0, bounds.int()
    return Batch(
        input_ids=rows.ids[None],
        labels=labels_of(rows.ids if rows.labels is None else rows.labels, positions > 0)[None],
        position_ids=positions.to(rows.ids.dtype)[None],
        cu_seq_lens_q=cumulative,
        cu_seq_lens_k=cumulative,
        max_length_q=longest,
        max_length_k=longest,
        use_cache=False,  # With a cache, transformers' models attend across the documents of a row.
        **{name: column[None] for name, column in rows.columns.items() if name != "labels"},
    )


def pack_batch(batch: Mapping[str, torch.Tensor], device: torch.device) -> Batch:
    if "input_ids" not in batch or "attention_mask" not in batch:
        raise InvalidValueError("To pack a batch, it needs input_ids and attention_mask.")
    mask = batch["attention_mask"]
    rows = as_ragged(batch["input_ids"], mask).to(device)
    if "labels" in batch:
        rows.labels = as_ragged(batch["labels"], mask).ids.to(device)
    return pack_rows(rows)
