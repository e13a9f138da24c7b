"""The planner's passes for the CPU, where a scan costs about the same however large its automaton is."""

from gputok.compile.fusing import fused_runs
from gputok.compile.schedule import Mode, Rewrite, Stage
from gputok.patterns.shapes import shape_of
from gputok.stages.match import Matcher
from gputok.stages.match_pairs import build_pair_matcher
from gputok.stages.normal_form import NormalForm
from gputok.stages.split_masks import build_mask_splitter


def tune(stages: list[Stage], mode: Mode) -> list[Stage]:
    fused = fused_runs(_with_masks(stages), lambda matcher: build_pair_matcher(matcher) is not None)
    return [_in_place(_in_pairs(stage)) for stage in fused]


def _in_place(stage: Stage) -> Stage:
    if isinstance(stage.work, Rewrite) and isinstance(stage.work.rule, NormalForm):
        return Stage(
            stage.work._replace(in_place=True), f"{stage.why}; in place, since it seldom changes anything"
        )
    return stage


def _with_masks(stages: list[Stage]) -> list[Stage]:
    """A Split of the usual shape needs no automaton, and may take in the two Splits before it."""
    result: list[Stage] = []
    for stage in stages:
        result.append(stage)
        for count in range(min(len(result), 3), 0, -1):
            splits = [earlier.split for earlier in result[-count:] if earlier.split]
            if len(splits) == count and (shape := shape_of(splits)):
                why = f"{count} Splits" if count > 1 else "Split"
                result[-count:] = [
                    Stage(build_mask_splitter(shape), f"{why} of the usual shape, on bit masks")
                ]
                break
    return result


def _in_pairs(stage: Stage) -> Stage:
    if not isinstance(stage.work, Matcher):
        return stage
    if paired := build_pair_matcher(stage.work):
        return Stage(paired, f"{stage.why}; two bytes to a step")
    return Stage(stage.work, f"{stage.why}; a byte to a step, since tables of pairs would be too large")
