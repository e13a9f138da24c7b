"""The optional tensors of a batch."""

import torch

from gputok.backends.interface import Backend
from gputok.backends.request import (
    CHAR_END,
    CHAR_START,
    IGNORED_ID,
    LEADING_BLANKS,
    TRAILING_BLANKS,
    WORD,
    Padding,
    Tokens,
)
from gputok.batch import Batch
from gputok.collate.options import Plan
from gputok.spec import FIRST_TEXT, Slot

MASK_EXTRAS = frozenset(("position_ids", "length", "labels"))  # These need only ids and mask.


def add_mask_extras(batch: Batch, ids: torch.Tensor, mask: torch.Tensor, plan: Plan) -> None:
    if "position_ids" in plan.extras:
        batch["position_ids"] = (mask.cumsum(1, dtype=mask.dtype) - 1) * mask
    if "length" in plan.extras:
        batch["length"] = mask.sum(1, dtype=mask.dtype)
    if "labels" in plan.extras:
        batch["labels"] = labels_of(ids, mask != 0)


def labels_of(ids: torch.Tensor, learnt: torch.Tensor) -> torch.Tensor:
    return torch.where(learnt, ids.long(), IGNORED_ID)


def add_token_extras(batch: Batch, tokens: Tokens, width: int, plan: Plan, backend: Backend) -> None:
    """Pads a second time, with each token's index for its id and its text's number for its kind."""
    count = 0 if tokens.locations is None else len(tokens.locations)
    slots = tuple(
        Slot(0) if slot.id >= 0 else Slot(slot.id, 1 + (slot.id != FIRST_TEXT)) for slot in plan.frame.slots
    )
    if tokens.locations is not None:
        tokens = tokens._replace(ids=torch.arange(count, dtype=torch.int32, device=backend.device))
    padding = Padding(width, 0, plan.pad_left, True, plan.dtype)
    places = backend.collator.pad(tokens, plan.frame._replace(slots=slots), padding)
    texts = places.kinds - 1
    if "sequence_ids" in plan.extras:
        batch["sequence_ids"] = texts
    if "special_tokens_mask" in plan.extras:
        batch["special_tokens_mask"] = (texts < 0).to(plan.dtype)
    if tokens.locations is None:
        return
    nothing = tokens.locations.new_zeros(1, tokens.locations.shape[1])
    nothing[0, WORD] = -1
    locations = torch.cat([tokens.locations, nothing])[torch.where(texts < 0, count, places.ids)].to(
        plan.dtype
    )
    if "word_ids" in plan.extras:
        batch["word_ids"] = locations[..., WORD].contiguous()
    if "offset_mapping" in plan.extras:
        is_first = texts != torch.nn.functional.pad(texts, (1, 0), value=-1)[:, :-1]
        batch["offset_mapping"] = _trimmed_offsets(locations, is_first, backend.compiled.spec.templates.trims)


def _trimmed_offsets(
    locations: torch.Tensor, is_first: torch.Tensor, trims: tuple[bool, ...]
) -> torch.Tensor:
    """A first token may keep one space, since the pre-tokenizer may have put it there."""
    start, end, leading, trailing = (
        locations[..., k] for k in (CHAR_START, CHAR_END, LEADING_BLANKS, TRAILING_BLANKS)
    )
    for keeps_prefix in trims:
        kept = (is_first | (start == 0)) & (leading == 1) & keeps_prefix
        start = torch.minimum(start + leading * ~kept, end)
        end = torch.where(end >= trailing, torch.maximum(end - trailing, start), end)
    return torch.stack([start, end], dim=-1)
