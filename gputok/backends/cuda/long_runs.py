"""Carries out `SortMarks`, with torch's sort. It works in place, and waits for the device."""

import torch

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import U8
from gputok.stages import utf8
from gputok.stages.long_runs import MOST_ABSORBED
from gputok.stages.normal_form import BLOCKED, NormalForm
from gputok.stages.rewrite import INSERTED
from gputok.stages.stream import ALIGNMENT, Stream

_BLOCKED_LAST, _RUN = 8, 9  # A sort key is `run << _RUN | is blocked << _BLOCKED_LAST | class`.


@Kernel
def classify_marks(item: int, form: NormalForm, stream: Stream, classes: U8) -> None:
    """The combining class of the character that starts at each byte, or 0."""
    starts_char = item < stream.length() and not utf8.is_continuation(stream.text[item])
    classes[item] = form.read(stream, item << 32, item + 1)[1] if starts_char else 0


def sort_marks(stream: Stream, classes: torch.Tensor, before_composing: bool) -> None:
    """A mark takes its bytes and INSERTED along. Its origin and alignment come from `_donors`."""
    text, marks = stream.text, stream.marks
    starts = classes.nonzero()[:, 0]
    sizes = 2 + (text[starts] >= 0xE0).long() + (text[starts] >= 0xF0).long()
    run_starts = torch.where(starts != (starts + sizes).roll(1), starts, 0).cummax(0).values
    keys, order = ((run_starts << _RUN) | classes[starts]).sort(stable=True)
    notes = marks[starts] & INSERTED
    if before_composing:
        earlier_alike = torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)
        is_blocked = earlier_alike > MOST_ABSORBED
        notes[order[is_blocked]] |= BLOCKED
        order = order[(keys | (is_blocked.long() << _BLOCKED_LAST)).argsort(stable=True)]
    donors = _donors(starts, run_starts, (notes & INSERTED) == 0, order)
    within = torch.arange(4, device=starts.device)
    is_byte = within < sizes[order, None]
    targets = (starts[:, None] + within)[within < sizes[:, None]]
    text[targets] = text[(starts[order, None] + within)[is_byte]]
    marks[targets] = (((marks[donors] & ALIGNMENT) | notes[order])[:, None] * (within == 0))[is_byte]
    if stream.has_origins:
        stream.origin[targets] = stream.origin[donors, None].expand(-1, 4)[is_byte]


def _donors(
    starts: torch.Tensor, run_starts: torch.Tensor, is_original: torch.Tensor, order: torch.Tensor
) -> torch.Tensor:
    """For each mark in its new order, the byte whose origin it gets. Origins keep their old order."""
    originals = torch.cat([starts.new_zeros(1), starts[is_original]])
    return torch.maximum(originals[is_original[order].cumsum(0)], run_starts)
