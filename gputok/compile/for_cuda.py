"""The planner's passes for CUDA."""

from collections.abc import Iterator

from gputok.compile.fusing import fused_runs
from gputok.compile.schedule import Mode, Rewrite, Stage
from gputok.runtime.warp import WARP
from gputok.stages.long_runs import SortMarks, SqueezeSpaces
from gputok.stages.match import Matcher
from gputok.stages.normal_form import NormalForm
from gputok.stages.quick_check import ALWAYS_CHANGES, build_quick_check
from gputok.stages.spaces import Collapser


def tune(stages: list[Stage], mode: Mode) -> list[Stage]:
    if mode.shares_long_runs:
        stages = [part for stage in stages for part in _sharing_long_runs(stage)]
    return fused_runs(stages, _fits_a_warp)


def meets_long_runs(stage: Stage) -> bool:
    """Whether text with no restart can hold a thread up here, and sharing long runs would help."""
    return isinstance(stage.work, Rewrite) and isinstance(stage.work.rule, NormalForm | Collapser)


def _fits_a_warp(matcher: Matcher) -> bool:
    """Each lane follows a state, so many more states than lanes would cost more than another pass."""
    return max(matcher.backward.states, matcher.forward.states) <= 2 * WARP


def _sharing_long_runs(stage: Stage) -> Iterator[Stage]:
    match stage.work:
        case Rewrite(NormalForm() as form) if form.is_decomposed:
            yield Stage(SortMarks(form), f"{stage.why}, by one sort of all runs")
        case Rewrite(NormalForm() as form, _, growth):
            rest, decomposition = form.after_decomposing(), form.decomposition
            yield Stage(
                Rewrite(decomposition, decomposition.quick_check(), growth), f"decomposes for {stage.why}"
            )
            yield Stage(SortMarks(rest, True), "puts marks in order, but those that cannot compose last")
            yield Stage(Rewrite(rest, build_quick_check(ALWAYS_CHANGES)), f"composes for {stage.why}")
            yield Stage(SortMarks(rest), "puts the marks that are left in order")
        case Rewrite(Collapser()):
            rule = SqueezeSpaces()
            yield from (Stage(Rewrite(rule, rule.quick_check()), "shortens runs of spaces"), stage)
        case _:
            yield stage
