"""The last step of a call: lays fitted rows out in their template, end to end or padded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.interface import Collator
from gputok.backends.layout import Matrix
from gputok.backends.request import BLANKS, NO_LIMIT, OFFSETS, Joined, Padding, Tokens
from gputok.batch import Batch, labels_of
from gputok.collate.options import Plan
from gputok.errors import InvalidValueError
from gputok.ragged import Ragged
from gputok.spec import FIRST_TEXT, Slot

MASK_EXTRAS = frozenset(("position_ids", "length", "labels"))  # These need only ids and mask.
_WINDOWS = "overflow_to_sample_mapping"
Deliver = Callable[[list[torch.Tensor]], list[torch.Tensor]]  # Takes results to where the caller wants them.


class FittedRows(NamedTuple):
    """Rows that are tokenized, and cut to size or into windows."""

    tokens: Tokens
    plan: Plan
    collator: Collator
    deliver: Deliver | None = None
    samples: torch.Tensor | None = None  # With windows: the text that each row is from.

    def lengths(self) -> torch.Tensor:
        """With the template."""
        return self._slot_sizes().sum(1)

    def take(self, rows: Sequence[int] | np.ndarray | torch.Tensor) -> "FittedRows":
        tokens, chosen = self.tokens, torch.as_tensor(rows, dtype=torch.int64, device=self.collator.device)
        texts = torch.cat([chosen, chosen + tokens.rows]) if self.plan.pair else chosen
        taken = Tokens(
            tokens.ids, tokens.starts[texts], tokens.ends[texts], len(chosen), None, tokens.columns
        )
        return self._replace(tokens=taken, samples=None if self.samples is None else self.samples[chosen])

    def joined(self) -> Ragged:
        plan, slots = self.plan, self.plan.frame.slots
        joined = self.collator.join(self.tokens, plan.frame, plan.dtype)
        columns = dict(joined.columns)

        def by_slot(values: list[int]) -> torch.Tensor:
            each = torch.tensor(values, dtype=plan.dtype, device=self.collator.device).repeat(
                self.tokens.rows
            )
            return each.repeat_interleave(self._slot_sizes().ravel(), output_size=len(joined.ids))

        if plan.has_types:
            columns["token_type_ids"] = by_slot([slot.type_id for slot in slots])
        is_first = None
        if needs_sequences(plan):
            sequences = by_slot([_sequence_of(slot) for slot in slots])
            _add_sequence_extras(columns, sequences, plan)
            is_first = torch.cat([_starts_of(sequences), sequences.new_zeros(1, dtype=torch.bool)])
            is_first = is_first.index_fill_(0, joined.offsets, True)[:-1]
        if self.samples is not None:
            columns[_WINDOWS] = self.samples.to(plan.dtype)
        return ragged_of(joined._replace(columns=columns), plan, self.deliver, is_first)

    def padded(self) -> Batch:
        tokens, plan, collator = self.tokens, self.plan, self.collator
        padding = Padding(self._width(), plan.pad_id, plan.pad_left, plan.has_types, plan.dtype)
        batch, is_first = batch_of(collator.pad(tokens, plan.frame, padding), plan), None
        if plan.extras and needs_sequences(plan):  # Pads again, with each text's number for its type.
            slots = tuple(Slot(slot.id, 1 + _sequence_of(slot)) for slot in plan.frame.slots)
            sequences = (
                collator.pad(tokens, plan.frame._replace(slots=slots), padding._replace(has_kinds=True)).kinds
                - 1
            )
            _add_sequence_extras(batch, sequences, plan)
            is_first = _starts_of(sequences)
        for name in tokens.columns:
            wide = padding._replace(dtype=torch.int64) if name == "labels" else padding
            batch[name] = collator.pad_column(tokens, plan.frame, wide, name)
        if tokens.columns:
            _trim_offsets(batch, plan.trims, is_first)
        if self.samples is not None:
            batch[_WINDOWS] = self.samples.to(plan.dtype)
        if plan.as_numpy:
            return Batch({name: tensor.cpu().numpy() for name, tensor in batch.items()})
        return Batch(zip(batch, self.deliver(list(batch.values())))) if self.deliver else batch

    def _slot_sizes(self) -> torch.Tensor:
        """[row, slot]"""
        tokens, frame = self.tokens, self.plan.frame
        texts = (1 + self.plan.pair) * tokens.rows
        sizes = (
            (tokens.ends[:texts] - tokens.starts[:texts]).clamp(max=frame.limit).view(1 + self.plan.pair, -1)
        )
        one = torch.ones_like(sizes[0])
        return torch.stack([one if slot.id >= 0 else sizes[_sequence_of(slot)] for slot in frame.slots], 1)

    def _width(self) -> int:
        tokens, plan = self.tokens, self.plan
        if plan.padding == "max_length" and plan.budget != NO_LIMIT:
            longest = plan.width
        elif tokens.longest is not None and plan.padding != "do_not_pad":
            longest = min(tokens.longest, plan.frame.limit) + len(plan.frame.slots) - 1 if tokens.rows else 0
        else:
            total, longest = self.collator.measure(tokens, plan.frame)
            if plan.padding == "do_not_pad" and total != longest * tokens.rows:
                raise InvalidValueError(
                    "padding=False needs rows of equal length. For others, use encode_batch."
                )
        if plan.padding == "max_length" and longest > plan.width:
            raise InvalidValueError(
                f"A row has {longest} tokens, more than max_length={plan.width}. Pass truncation=True."
            )
        return longest if plan.padding == "do_not_pad" else padded_width(plan, longest)


def needs_sequences(plan: Plan) -> bool:
    """Whether the result depends on which text each token is from."""
    extras = plan.extras
    return (
        "sequence_ids" in extras or "special_tokens_mask" in extras or (OFFSETS in extras and any(plan.trims))
    )


def padded_width(plan: Plan, longest: int) -> int:
    width = plan.width if plan.padding == "max_length" else longest
    return -(-width // plan.multiple) * plan.multiple


def ragged_of(
    joined: Joined, plan: Plan, deliver: Deliver | None, is_first: torch.Tensor | None = None
) -> Ragged:
    ids, offsets, columns = joined.ids, joined.offsets, dict(joined.columns)
    _trim_offsets(columns, plan.trims, is_first)
    if "labels" in columns:
        columns["labels"] = columns["labels"].long()
    if deliver:
        ids, offsets, *values = deliver([ids, offsets, *columns.values()])
        columns = dict(zip(columns, values))
    samples = columns.pop(_WINDOWS, None)
    rows = Ragged(ids, offsets, **columns)
    if samples is not None:
        rows.overflow_to_sample_mapping = samples
    return rows


def batch_of(matrix: Matrix, plan: Plan) -> Batch:
    """With the extras that follow from ids and mask alone."""
    batch, mask = Batch(), matrix.mask
    batch["input_ids"] = matrix.ids
    if plan.has_types:
        batch["token_type_ids"] = matrix.kinds
    if plan.has_mask:
        batch["attention_mask"] = mask
    if "position_ids" in plan.extras:
        batch["position_ids"] = (mask.cumsum(1, dtype=mask.dtype) - 1) * mask
    if "length" in plan.extras:
        batch["length"] = mask.sum(1, dtype=mask.dtype)
    if "labels" in plan.extras:
        batch["labels"] = labels_of(matrix.ids, mask != 0)
    return batch


def _sequence_of(slot: Slot) -> int:
    return -1 if slot.id >= 0 else int(slot.id != FIRST_TEXT)


def _starts_of(sequences: torch.Tensor) -> torch.Tensor:
    return sequences.diff(prepend=sequences.new_full((*sequences.shape[:-1], 1), -1)) != 0


def _add_sequence_extras(result: dict[str, torch.Tensor], sequences: torch.Tensor, plan: Plan) -> None:
    if "sequence_ids" in plan.extras:
        result["sequence_ids"] = sequences
    if "special_tokens_mask" in plan.extras:
        result["special_tokens_mask"] = (sequences < 0).to(plan.dtype)


def _trim_offsets(
    result: dict[str, torch.Tensor], trims: tuple[bool, ...], is_first: torch.Tensor | None
) -> None:
    """Takes each token's blanks out of its offsets, once for each post-processor that does so.

    A text's first token may keep one space, since the pre-tokenizer may have put it there.
    """
    if (blanks := result.pop(BLANKS, None)) is None:
        return
    (start, end), (leading, trailing) = result[OFFSETS].unbind(-1), blanks.unbind(-1)
    for keeps_prefix in trims:
        trimmed = leading
        if keeps_prefix and is_first is not None:
            trimmed = leading * ~((is_first | (start == 0)) & (leading == 1))
        start = torch.minimum(start + trimmed, end)
        end = torch.where(end >= trailing, torch.maximum(end - trailing, start), end)
    result[OFFSETS] = torch.stack([start, end], dim=-1)
