"""Very long runs of combining marks, or of spaces that sentencepiece collapses.

A rule cannot restart within such a run, so one thread would get all of it. The thread reports the
run instead, and the slice goes through again, with the tensor operations here between the kernels.
They work in place, and leave such a run short, or full of restarts.
"""

from typing import NamedTuple

import numpy as np
import torch

from gputok.stages.canonical import BLOCKED, CLASS, Reorder
from gputok.stages.charsmap import DUMMY
from gputok.stages.rewrite import INSERTED
from gputok.stages.stream import SKIP, Stream
from gputok.structures.tensors import table

LONG_RUN_BYTES = 1 << 11  # Bytes with no restart, beyond which a second run costs less than waiting.
# No character is composed of more than a starter and three marks. So one of the first four marks of a
# class is left over, and it blocks all the later ones.
_MOST_ABSORBED = 3
_BLOCKED_LAST, _RUN = 8, 9  # A sort key is `run << _RUN | is blocked << _BLOCKED_LAST | class`.


class SortMarks(NamedTuple):
    """Does what `Reorder` does, as one stable sort.

    Before `Compose`, it also moves the marks that are sure to be left over to the end of their run,
    and notes them as BLOCKED. That makes each a restart. A second sort, afterwards, brings them back.
    """

    classes: torch.Tensor  # By code point.
    before_composing: bool

    def apply(self, stream: Stream) -> None:
        starts, sizes, classes = self._find_marks(stream)
        runs = (starts != (starts + sizes).roll(1)).cumsum(0)
        keys, order = ((runs << _RUN) | classes).sort(stable=True)
        if self.before_composing:
            earlier_alike = torch.arange(len(keys), device=keys.device) - torch.searchsorted(keys, keys)
            is_blocked = earlier_alike > _MOST_ABSORBED
            stream.marks[starts[order[is_blocked]]] |= BLOCKED
            order = order[(keys | (is_blocked.long() << _BLOCKED_LAST)).argsort(stable=True)]
        sources, targets = _bytes_of(starts[order], sizes[order]), _bytes_of(starts, sizes)
        stream.text[targets], stream.marks[targets] = stream.text[sources], stream.marks[sources]

    def _find_marks(self, stream: Stream) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Where each combining mark starts, its size and its class."""
        text, length = stream.text, int(stream.size)
        starts = ((text[:length] >= 0xC0) & ((stream.marks[:length] & SKIP) == 0)).nonzero()[:, 0]
        leads = text[starts].int()
        sizes = 2 + (leads >= 0xE0).int() + (leads >= 0xF0).int()
        codes = leads & (0x7F >> sizes)
        for k in range(1, 4):
            codes = torch.where(k < sizes, (codes << 6) | (text[starts + k] & 0x3F), codes)
        classes = self.classes[codes]
        found = classes.nonzero()[:, 0]
        return starts[found], sizes[found], classes[found]


def _bytes_of(starts: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    within = torch.arange(4, device=starts.device)
    return (starts[:, None] + within)[within < sizes[:, None]]


def sort_for(reorder: Reorder) -> SortMarks:
    return SortMarks(table(reorder.properties.expanded() & CLASS, np.uint8), False)


class SqueezeSpaces(NamedTuple):
    """Takes out the spaces that `Collapser` would drop wherever they stood: those that follow another."""

    unused: int = 0  # Stages are NamedTuples of tables, and this one needs none.

    def apply(self, stream: Stream) -> None:
        length = int(stream.size)
        text, marks = stream.text[:length], stream.marks[:length]
        is_space = (text == ord(" ")) & ((marks & SKIP) == 0)
        # What one character became goes or stays as a whole, so the rule must see all of it.
        is_alone = ((marks & (INSERTED | DUMMY)) == 0) & ((marks.roll(-1) & INSERTED) == 0)
        kept = (~(is_space & is_space.roll(1) & is_alone)).nonzero()[:, 0]
        text[: len(kept)], marks[: len(kept)] = text[kept], marks[kept]
        stream.size.fill_(len(kept))
