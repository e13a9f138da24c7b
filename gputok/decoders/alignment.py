"""Groups the tokens of two tokenizations of the same rows, on one device."""

from typing import NamedTuple

import torch

from gputok.backends.decoding import DecodeDriver
from gputok.decoders.batches import Decoded
from gputok.stages.decoding.groups import Groups, attaching_chars


class Alignment(NamedTuple):
    """A group for each cell of the source, and for each token of the target."""

    source: torch.Tensor
    target: torch.Tensor


class Aligner:
    def __init__(self, driver: DecodeDriver) -> None:
        self.driver, self._attaches = driver, driver.tables(attaching_chars())

    def job(
        self, text: Decoded, source_offsets: torch.Tensor, target_offsets: torch.Tensor, spans: torch.Tensor
    ) -> Groups:
        """`spans` has each target token's characters."""
        assert text.ends is not None
        data, text_offsets, ends, source_offsets, target_offsets, spans = (
            part.to(self.driver.device).contiguous()
            for part in (*text[:2], text.ends, source_offsets, target_offsets.long(), spans.long())
        )
        groups = (self.driver.empty(count, torch.int64) for count in (len(ends) - 1, len(spans)))
        return Groups(
            data,
            len(data),
            text_offsets,
            source_offsets,
            ends,
            target_offsets,
            spans,
            self._attaches,
            *groups,
        )

    def run(self, job: Groups) -> Alignment:
        self.driver.for_each(len(job.source_offsets) - 1, job, len(job.source_ends))
        return Alignment(job.source_groups, job.target_groups)
