"""The planner's passes for CUDA."""

from gputok.compile.fusing import fused_runs
from gputok.compile.schedule import Mode, Stage
from gputok.runtime.warp import WARP
from gputok.stages.match import Matcher


def tune(stages: list[Stage], mode: Mode) -> list[Stage]:
    return fused_runs(stages, _fits_a_warp)


def _fits_a_warp(matcher: Matcher) -> bool:
    """Each lane follows a state, so many more states than lanes would cost more than another pass."""
    return max(matcher.backward.states, matcher.forward.states) <= 2 * WARP
