"""One tokenizer's ids to another's, with the text between them kept in tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from gputok.backends.request import NO_LIMIT, Frame
from gputok.collate.encoder import Encoder
from gputok.collate.options import Plan, RaggedOptions
from gputok.decoders.alignment import Aligner
from gputok.decoders.batches import BatchDecoder
from gputok.decoders.id_rows import IdBatch, id_rows, is_matrix
from gputok.errors import InvalidValueError
from gputok.inputs.text import Text
from gputok.ragged import Ragged
from gputok.spec import FIRST_TEXT
from gputok.stages.decoding.groups import NO_GROUP


class Retokenizer(NamedTuple):
    """What it takes from the source, and from the target."""

    decoder: BatchDecoder
    skipped: int  # The flags of the source's ids that are left out.
    plan_for: Callable[[RaggedOptions], Plan]
    encoder: Encoder

    def plain(self, ids: IdBatch, mask: IdBatch | None, options: RaggedOptions) -> Ragged:
        plan = self._plan(options)
        decoded = self.decoder.decode(id_rows(ids, mask, self.decoder.driver.device), self.skipped, False)
        return self.encoder.ragged(Text(decoded.data, decoded.offsets), None, plan, options.get("generator"))

    def aligned(self, ids: IdBatch, mask: IdBatch | None, options: RaggedOptions, aligner: Aligner) -> Ragged:
        """Whole rows are aligned before any is truncated, since a group that is cut must be known as such."""
        frame = self._plan(options).frame
        if options.get("return_overflowing_tokens"):
            raise InvalidValueError("return_alignment cannot go with return_overflowing_tokens.")
        whole: RaggedOptions = {"max_length": None, "truncation": False, "return_offsets_mapping": True}
        plan = self.plan_for(options | whole)
        rows = id_rows(ids, mask, self.decoder.driver.device)
        decoded = self.decoder.decode(rows, self.skipped, False, with_ends=True)
        result, spans = self._with_spans(Text(decoded.data, decoded.offsets), plan, options)
        job = aligner.job(decoded, rows.offsets, result.offsets, spans)
        source_groups, result.group_ids = (groups.to(result.device) for groups in aligner.run(job))
        source = Ragged(source_groups, rows.offsets.to(result.device))
        if frame.limit != NO_LIMIT:
            result, source = _truncated(result, source, frame)
        result.source_group_ids = source.ids.view(ids.shape) if is_matrix(ids) else source
        return result

    def _with_spans(self, text: Text, plan: Plan, options: RaggedOptions) -> tuple[Ragged, torch.Tensor]:
        """Spans are offsets from which no post-processor has trimmed the spaces."""
        untrimmed, generator = plan._replace(trims=()), options.get("generator")
        if plan.trims and options.get("return_offsets_mapping"):
            fitted = self.encoder.fitted(text, None, plan, generator)
            result, spans = fitted.joined(), fitted._replace(plan=untrimmed).joined().offset_mapping
        else:
            result = self.encoder.ragged(text, None, untrimmed, generator)
            spans = result.offset_mapping
            result.offset_mapping = spans if options.get("return_offsets_mapping") else None
        assert spans is not None
        return result, spans

    def _plan(self, options: RaggedOptions) -> Plan:
        if options.get("is_split_into_words"):
            raise InvalidValueError("retokenize has whole texts, so is_split_into_words cannot apply.")
        return self.plan_for(options)


def _truncated(target: Ragged, source: Ragged, frame: Frame) -> tuple[Ragged, Ragged]:
    """A group that loses a token is no longer the same text on both sides, so it is a group no more."""
    assert target.group_ids is not None
    groups, row, source_row = target.group_ids, _row_numbers(target), _row_numbers(source)
    before = [slot.id for slot in frame.slots].index(FIRST_TEXT)
    place = torch.arange(len(row), device=row.device) - target.offsets[row] - before
    size = (target.lengths - (len(frame.slots) - 1))[row]
    start, stop = (0, size - frame.limit) if frame.keep_end else (frame.limit, size)
    is_cut = (place >= start) & (place < stop)

    # Each row keeps the groups from `low` up to `high`.
    low = groups.new_zeros(len(target))
    high = torch.full_like(low, NO_LIMIT)
    is_lost = is_cut & (groups != NO_GROUP)
    if frame.keep_end:
        low.scatter_reduce_(0, row, torch.where(is_lost, groups + 1, 0), "amax")
    else:
        high.scatter_reduce_(0, row, torch.where(is_lost, groups, NO_LIMIT), "amin")

    def renumbered(groups: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        return torch.where((low[row] <= groups) & (groups < high[row]), groups - low[row], NO_GROUP)

    kept = (~is_cut).nonzero()[:, 0]
    columns = target.columns | {"group_ids": renumbered(groups, row)}
    offsets = torch.searchsorted(kept, target.offsets)
    return (
        Ragged(target.ids[kept], offsets, **{name: column[kept] for name, column in columns.items()}),
        Ragged(renumbered(source.ids, source_row), source.offsets),
    )


def _row_numbers(rows: Ragged) -> torch.Tensor:
    return torch.repeat_interleave(rows.lengths, output_size=len(rows.ids))
