"""A pipeline's launches, bound to buffers of one capacity. One thread uses it at a time."""

import torch

from gputok.compile.pipeline import Pipeline
from gputok.engine.chain import add_stages
from gputok.inputs.transcode import CALL_WORDS, load_rows
from gputok.models.dropout import DROPOUT_WORDS, with_dropout
from gputok.models.rescoring import RunningUnigram, rescore
from gputok.models.serial import Caches, add_serial, new_output
from gputok.models.slots import add_compact
from gputok.models.staged import add_staged, describe_unknowns
from gputok.models.unigram import Unigram
from gputok.models.work import new_work
from gputok.runtime.schedule import Program, Schedule
from gputok.stages.added import Finder
from gputok.stages.stream import STATE_WORDS, new_stream


class Workspace:
    """With `cache`, it loads host rows itself, as `call` says, and learns pieces as it goes.

    Without, `load_text` must have filled `source` before the program runs.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        schedule: Schedule,
        capacity: int,
        rows: int,
        cache: Caches | None = None,
        dropout: bool = False,
    ) -> None:
        self.capacity, self.rows = capacity, rows
        self.program = program = Program(schedule)
        self.state, self.mode, self.call, self.dropout = (
            program.settings(words) for words in (STATE_WORDS, 1, CALL_WORDS, DROPOUT_WORDS)
        )
        self.specials = 0  # What `mode` holds.
        self.source = new_stream(program, capacity, self.state, pipeline.aligned)
        if cache:
            program.add(load_rows, 1, self.call, self.source)
        self.stream = stream = add_stages(program, pipeline.stages, self.source, self.mode)
        finders = (tables for tables, _ in pipeline.stages if isinstance(tables, Finder))
        self.extents = {finder.late: finder.extents_in(program, stream) for finder in finders}
        self.output = new_output(program, capacity, rows)
        self.ends = self.output.offsets[1:]
        model = pipeline.model.tables
        if dropout:
            model = with_dropout(program, model, self.dropout, capacity)
        if cache:
            if pipeline.has_doubts:
                model = RunningUnigram(
                    model, cache.short, new_work(program, capacity), program.buffer(1, torch.float64)
                )
            add_serial(program, model, pipeline.added, cache, stream, self.output)
            return
        self.slots, misses, work = add_staged(
            program,
            model,
            pipeline.added,
            pipeline.pieces,
            stream,
            pipeline.model.margin,
            pipeline.has_doubts,
        )
        if pipeline.has_doubts:
            program.add(rescore, stream.tiles, model, stream, misses, work, self.slots)
        if pipeline.aligned and isinstance(model, Unigram):
            program.add(
                describe_unknowns, stream.tiles, pipeline.added, stream, self.slots, model.unknowns.unk_id
            )
        add_compact(program, stream, self.slots, self.output)

    def prepare(self, specials: int) -> None:
        if specials != self.specials:
            self.mode.fill_(specials)
            self.specials = specials
        self.program.schedule.refresh(self.program.scratch)
