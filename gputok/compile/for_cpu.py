"""The planner's passes for the CPU, where a scan costs about the same however large its automaton is."""

from gputok.compile.fusing import fused_runs
from gputok.compile.schedule import Mode, Stage
from gputok.stages.match import Matcher
from gputok.stages.match_pairs import build_pair_matcher


def tune(stages: list[Stage], mode: Mode) -> list[Stage]:
    return list(map(_in_pairs, fused_runs(stages, lambda matcher: build_pair_matcher(matcher) is not None)))


def _in_pairs(stage: Stage) -> Stage:
    if not isinstance(stage.work, Matcher):
        return stage
    if paired := build_pair_matcher(stage.work):
        return Stage(paired, f"{stage.why}; two bytes to a step")
    return Stage(stage.work, f"{stage.why}; a byte to a step, since tables of pairs would be too large")
