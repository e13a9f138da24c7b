"""A pipeline in the form that suits a GPU, with its tables there."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from gputok.backends.cuda.gpu import Gpu
from gputok.backends.cuda.long_runs import SqueezeSpaces, sort_for
from gputok.backends.cuda.merging import build_warp_merger
from gputok.backends.cuda.short_pieces import ONE_LANE_CLASSES, OneLane
from gputok.backends.cuda.state import SIZE_CLASSES
from gputok.backends.cuda.survey import NoSurvey, Survey
from gputok.compile.fusing import fuse_matchers
from gputok.compile.pipeline import Pipeline
from gputok.models.bpe import Bpe
from gputok.runtime.warp import WARP
from gputok.stages.added import Finder
from gputok.stages.canonical import Compose, Reorder
from gputok.stages.char_map import CharMap
from gputok.stages.fragments import Fragmenter
from gputok.stages.match import Matcher
from gputok.stages.normal_form import NormalForm, build_normal_form
from gputok.stages.spaces import Collapser


class Rewrite(NamedTuple):
    rule: Any
    survey: Survey | NoSurvey = NoSurvey()
    reports_long_runs: bool = False


class Program(NamedTuple):
    pipeline: Pipeline
    stages: tuple[Finder | Matcher | Fragmenter | Rewrite, ...]
    long_run_stages: tuple[Any, ...]  # For a slice in which one of `stages` has reported a long run.
    worker: Any  # For `encode_short`.
    short_classes: int  # How many size classes it takes. Misses of the others are encoded in the arena.


def build_program(gpu: Gpu, host: Pipeline) -> Program:
    """An aligned run takes the general way at each turn."""
    pipeline, model = host.with_tables(gpu.tables), host.model.tables
    stages = tuple(map(gpu.tables, _stages_of(host)))
    can_report = any(isinstance(stage, Rewrite) and stage.reports_long_runs for stage in stages)
    long_run_stages = tuple(map(gpu.tables, _long_run_stages(host))) if can_report else ()
    program = Program(pipeline, stages, long_run_stages, None, 0)
    if host.aligned:
        return program
    if not isinstance(model, Bpe):
        return program._replace(worker=OneLane(pipeline.model.tables), short_classes=ONE_LANE_CLASSES)
    if merger := build_warp_merger(model):
        merger = merger._replace(bpe=pipeline.model.tables, pairs=gpu.tables(merger.pairs))
        return program._replace(worker=merger, short_classes=SIZE_CLASSES - 1)
    return program


def _stages_of(pipeline: Pipeline) -> Iterator[Any]:
    stages = [stage.tables for stage in pipeline.stages]
    # A prefix for the first piece alone depends on which characters are aligned with the text's first.
    aligns = pipeline.aligned or any(isinstance(stage, CharMap) and stage.first_only for stage in stages)
    while stages:
        stage = stages.pop(0)
        is_form = not aligns and list(map(type, (stage, *stages[:2]))) == [CharMap, Reorder, Compose]
        if is_form and (form := build_normal_form(stage, stages[1])):
            stage, stages = form, stages[2:]
        while type(stage) is Matcher and stages and (fused := _fused(stage, stages[0])):
            stage, stages = fused, stages[1:]
        if isinstance(stage, Finder | Matcher | Fragmenter):
            yield stage
        else:
            traits = stage.traits() if hasattr(stage, "traits") and not pipeline.aligned else None
            reports = not aligns and isinstance(stage, NormalForm | Reorder | Collapser)
            yield Rewrite(stage, Survey(traits) if traits else NoSurvey(), reports)


def _long_run_stages(pipeline: Pipeline) -> Iterator[Any]:
    """Their kernels are those of an aligned run, so `gputok compile` has them too."""
    for stage, following in pairwise([*(stage.tables for stage in pipeline.stages), None]):
        if isinstance(stage, Reorder):
            sort = sort_for(stage)
            if isinstance(following, Compose):
                yield from (sort._replace(before_composing=True), Rewrite(following))
            yield sort
        elif isinstance(stage, Collapser):
            yield from (SqueezeSpaces(), Rewrite(stage))
        elif not isinstance(stage, Compose):
            yield stage if isinstance(stage, Finder | Matcher | Fragmenter) else Rewrite(stage)


def _fused(first: Matcher, second: Any) -> Matcher | None:
    """The relay runs a state in each lane, so many more states than lanes would cost more than a pass."""
    fused = fuse_matchers(first, second) if isinstance(second, Matcher) else None
    return fused if fused and max(fused.backward.states, fused.forward.states) <= 2 * WARP else None
