"""A spec's tables on one device, and the choice of a runner for each share of a batch."""

import functools
import string
from collections.abc import Callable

from gputok.compile.cuts import Cuts, find_cuts
from gputok.compile.pipeline import Pipeline, compile_pipeline
from gputok.engine.chunks import Chunk
from gputok.engine.details import blank_counts
from gputok.engine.host_runner import CHUNK_WEIGHT, HostRunner
from gputok.engine.request import BadText, Request, Result, Tokens
from gputok.engine.text_runner import Slice, TextRunner
from gputok.inputs.rows import rows_of_strings
from gputok.inputs.transcode import pack_rows
from gputok.runtime.schedule import Schedule
from gputok.spec import Spec


class Runners:
    def __init__(self, spec: Spec, schedule: Schedule, host_pipeline: Pipeline | None = None) -> None:
        self.spec, self.schedule = spec, schedule
        self.host_pipeline = host_pipeline or compile_pipeline(spec)
        self.pipeline = self.host_pipeline.to(schedule.device)
        self.host = None if schedule.tile else HostRunner(self.pipeline, schedule)
        self.plain = TextRunner(self.pipeline, schedule)
        self.chunk_weight = self.plain.slice_weight if schedule.tile else CHUNK_WEIGHT

    @functools.cached_property
    def aligned(self) -> TextRunner:
        device = self.schedule.device
        pipeline = compile_pipeline(self.spec, aligned=True, like=self.host_pipeline).to(device)
        blanks = blank_counts(self.spec).to(device) if self.spec.templates.trims else None
        return TextRunner(pipeline, self.schedule, blanks)

    @functools.cached_property
    def cuts(self) -> Cuts:
        return find_cuts(self.spec)

    @functools.cached_property
    def letter_sizes(self) -> list[int]:
        """How many tokens each letter makes alone: what a part of a row must drop."""
        rows = rows_of_strings(string.ascii_lowercase)
        return self.run_chunk(
            Chunk(rows, 0, rows.size, rows.weight),
            Request(),
            lambda tokens: (tokens.ends[: rows.size] - tokens.starts[: rows.size]).tolist(),
        )

    def text_runner(self, request: Request) -> TextRunner:
        return self.aligned if request.details or request.dropout else self.plain

    def run_chunk(self, chunk: Chunk, request: Request, consume: Callable[[Tokens], Result]) -> Result:
        if self.host and not request.details and not request.dropout:
            return self.host.run(chunk, request, consume)
        return self.text_runner(request).run(self.upload(chunk), request, consume)

    def upload(self, chunk: Chunk) -> Slice:
        device = self.schedule.device
        packed = pack_rows(chunk.own_rows(), pinned=device.type == "cuda")
        if packed is None:
            raise BadText
        data, offsets = (tensor.to(device, non_blocking=True) for tensor in packed)
        return Slice(data, offsets, len(data))
