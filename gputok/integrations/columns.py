"""A call's results in the shapes that transformers gives them."""

from typing import Any

from gputok.batch import Batch
from gputok.collate.options import ENCODING_OPTIONS
from gputok.errors import InvalidValueError
from gputok.integrations.encodings import Columns
from gputok.tokenizer import Tokenizer


def columns_of(
    tok: Tokenizer, texts: Any, pairs: Any, pad_id: int | None, options: dict[str, Any], as_tensors: bool
) -> Any:
    """Without `pad_id`, rows keep their own lengths."""
    wanted = {name for name, value in options.items() if name.startswith("return_") and value}
    has_types = any(slot.type_id for slot in tok._vocabulary.spec.templates.single)
    if pad_id is None and pairs is None and wanted <= {"return_token_type_ids"} and not has_types:
        # Padding only to strip it again could take far more memory than the ids do.
        rows = tok.encode_batch(texts, **{k: v for k, v in options.items() if k in ENCODING_OPTIONS}).tolist()
        types = {"token_type_ids": [[0] * len(row) for row in rows]} if wanted else {}
        return {"input_ids": rows, **types, "attention_mask": [[1] * len(row) for row in rows]}
    batch, least = _padded(tok, texts, pairs, options)
    if pad_id is None:
        return _listed(tok, batch, 0, False)
    batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, pad_id)
    if as_tensors and least == batch["input_ids"].shape[1]:
        return dict(batch)
    return _listed(tok, batch, least, options["padding_side"] == "left")


def _padded(tok: Tokenizer, texts: Any, pairs: Any, options: dict[str, Any]) -> tuple[Batch, int]:
    """Also the length that short rows should have. transformers lets others exceed `max_length`."""
    try:
        batch = tok(texts, pairs, **options).to("cpu")
        return batch, batch["input_ids"].shape[1]
    except InvalidValueError:
        if options["padding"] != "max_length" or options["truncation"] not in (False, "do_not_truncate"):
            raise
    multiple = options["pad_to_multiple_of"] or 1
    least = -(-(options["max_length"] or tok.model_max_length or 0) // multiple) * multiple
    return tok(texts, pairs, **options | {"padding": True}).to("cpu"), least


def _listed(tok: Tokenizer, batch: Batch, least: int, pad_left: bool) -> Columns:
    columns: Columns = {name: tensor.tolist() for name, tensor in batch.items()}
    lengths, width = batch["attention_mask"].sum(1).clamp(min=least).tolist(), batch["input_ids"].shape[1]
    kept = [slice(max(width - length, 0), None) if pad_left else slice(length) for length in lengths]
    for name in columns.keys() - {"overflow_to_sample_mapping"}:
        columns[name] = [row[part] for row, part in zip(columns[name], kept)]
    if "offset_mapping" in columns:
        columns["offset_mapping"] = [list(map(tuple, row)) for row in columns["offset_mapping"]]
    if "word_ids" in columns:
        for name in ("word_ids", "sequence_ids"):
            columns[name] = [[None if value < 0 else value for value in row] for row in columns[name]]
        columns["tokens"] = [list(map(tok.id_to_token, row)) for row in columns["input_ids"]]
    return columns
