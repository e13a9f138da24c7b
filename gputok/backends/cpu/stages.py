"""Adds a pipeline's stages to a program."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gputok.backends.cpu.added import build_range_search, find_added
from gputok.backends.cpu.fragments import build_byte_fragmenter, cut_fragments
from gputok.backends.cpu.match_pairs import build_pair_matcher, match_pairs
from gputok.backends.cpu.program import Program
from gputok.backends.cpu.quick_check import CheckedRules, checked_rules
from gputok.backends.cpu.rewrite import add_rewrite
from gputok.compile.fusing import fuse_matchers
from gputok.compile.plan import Stage
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32
from gputok.stages.added import EXTENT_WORDS, Finder
from gputok.stages.fragments import Fragmenter
from gputok.stages.match import Matcher, with_verdict
from gputok.stages.stream import SLACK, Stream, new_stream


def add_stages(
    program: Program, stages: Iterable[Stage], stream: Stream, mode: torch.Tensor | None = None
) -> tuple[Stream, dict[int, torch.Tensor]]:
    """Returns the stream that holds the result, and where each pass notes added tokens' extents.

    Rewrites go back and forth between two streams. An aligned run keeps the first as it was loaded.
    """
    loaded, spare, extents = stream, None, {}
    every = [stage.tables for stage in stages]
    for tables in every if stream.aligned else _combined(every):
        if isinstance(tables, Finder):
            count = EXTENT_WORDS * (stream.capacity if stream.aligned else 1)
            extents[tables.late] = program.buffer(count, torch.int32)
            program.add(find_added, tables, build_range_search(tables), stream, mode, extents[tables.late])
        elif isinstance(tables, Matcher):
            _add_matcher(program, tables, stream)
        elif isinstance(tables, Fragmenter):
            starts = program.buffer(stream.capacity + SLACK, torch.uint8)
            program.add(cut_fragments, build_byte_fragmenter(tables), stream, starts)
        elif isinstance(tables, CheckedRules):
            tables.add_to(program, stream)
        else:
            target = spare or new_stream(program.buffer, stream.capacity, stream.state, bool(stream.aligned))
            add_rewrite(program, tables, stream, target)
            stream, spare = target, None if stream is loaded and stream.aligned else stream
    return stream, extents


def _combined(stages: list[Any]) -> Iterator[Any]:
    """The same work in fewer passes over the text, for a run that needs no alignment."""
    while stages:
        if checked := checked_rules(stages):
            yield checked
            stages = stages[len(checked.rules) :]
        elif fused := _fused_matcher(stages):
            stages = [fused, *stages[2:]]
        else:
            yield stages[0]
            stages = stages[1:]


def _fused_matcher(stages: list[Any]) -> Matcher | None:
    """One for the first two stages, if both are matchers and it can still go two bytes to a step."""
    if list(map(type, stages[:2])) != [Matcher, Matcher]:
        return None
    fused = fuse_matchers(*stages[:2])
    return fused if fused and build_pair_matcher(fused) else None


def _add_matcher(program: Program, matcher: Matcher, stream: Stream) -> None:
    if paired := build_pair_matcher(matcher):
        size = (stream.capacity + SLACK) // 2
        pairs, answers = (program.shared(name, size, torch.int16) for name in ("pairs", "answers"))
        program.add(match_pairs, paired, stream, pairs.view(torch.uint8), pairs, answers)
    else:
        program.add(match_bytes, matcher, stream, program.shared("codes", stream.capacity, torch.int32))


@Kernel
def match_bytes(item: int, matcher: Matcher, stream: Stream, answers: I32) -> None:
    """A byte to a step, for a matcher whose tables of pairs would be too large."""
    state = 0
    for at in range(stream.length() - 1, -1, -1):
        state, answers[at] = matcher.backward.step(state, matcher.symbol_at(stream, at))
    state = 0
    for at in range(stream.length()):
        state, verdict = matcher.forward.step(state, answers[at])
        stream.marks[at] = with_verdict(stream.marks[at], verdict)
