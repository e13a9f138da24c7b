"""The CPU schedule's frame for a rule: nothing needs counting first, and calm text goes by in lanes.

    text    T  h  e  ␣  c  a  f  c3 a9 ␣  i  s  ␣  o  p  e  n
            glide·············rule··········glide··············

A byte is calm if it is unmarked and has an entry in the rule's `glides`. A glide starts and ends
between two calm bytes, so the rule sees both sides of whatever it is given.
"""

from typing import Any

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    LANES,
    U8,
    device,
    load_lanes,
    low_bits,
    lowest_bit,
    set_lanes,
    store_lanes,
    translate,
)
from gputok.stages.rewrite import Job, finish, next_restart, run_rule
from gputok.stages.stream import Stream

_WORTHWHILE = 16  # Calm bytes in a row.


@device
def _calm(changed: Any, source: Stream, at: int) -> int:
    return set_lanes(changed) & ~set_lanes(load_lanes(source.marks, at))


@device
def _next_calm_run(glides: U8, source: Stream, at: int, length: int) -> int:
    while at < length:
        calm = _calm(translate(glides, load_lanes(source.text, at)), source, at)
        for step in (1, 2, 4, _WORTHWHILE // 2):
            calm &= calm >> step
        if calm:
            return at + lowest_bit(calm)
        at += LANES - _WORTHWHILE + 1
    return length


@device
def _glide(glides: U8, job: Job, at: int, out: int) -> tuple[int, int]:
    """It stops at the last ROW byte, if not before."""
    source, target = job.source, job.target
    if source.marks[at - 1] or source.text[at - 1] >= 0x80 or not glides[source.text[at - 1]]:
        return at, out
    while out + LANES <= job.limit:
        changed = translate(glides, load_lanes(source.text, at))
        store_lanes(target.text, out, changed)
        store_lanes(target.marks, out, 0)
        calm = _calm(changed, source, at)
        if calm != low_bits(LANES):
            size = max(lowest_bit(~calm) - 1, 0)
            return at + size, out + size
        at, out = at + LANES - 1, out + LANES - 1
    return at, out


@Kernel
def rewrite_whole(item: int, rule: Any, source: Stream, target: Stream) -> None:
    job, length, at, out = Job(source, target, target.capacity), source.length(), 0, 0
    while at < length:
        calm = length if source.aligned else _next_calm_run(rule.glides, source, at, length)
        at, out = run_rule(rule, job, at, next_restart(rule, source, min(calm + 1, length), length), out)
        if at < length:
            at, out = _glide(rule.glides, job, at, out)
    if length:
        finish(target, out)
