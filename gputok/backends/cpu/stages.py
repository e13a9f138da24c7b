"""Adds a pipeline's stages to a program."""

from collections.abc import Iterable

import torch

from gputok.backends.cpu.added import build_range_search, find_added
from gputok.backends.cpu.match_pairs import build_pair_matcher, match_pairs
from gputok.backends.cpu.program import Program
from gputok.backends.cpu.rewrite import rewrite_stream
from gputok.compile.plan import Stage
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, choose, load_word, low_bits
from gputok.stages import utf8
from gputok.stages.added import EXTENT_WORDS, Finder
from gputok.stages.fragments import Fragmenter
from gputok.stages.match import Matcher, with_verdict
from gputok.stages.stream import SKIP, SLACK, Stream, new_stream


def add_stages(
    program: Program, stages: Iterable[Stage], stream: Stream, mode: torch.Tensor | None = None
) -> tuple[Stream, dict[int, torch.Tensor]]:
    """Returns the stream that holds the result, and where each pass notes added tokens' extents.

    Rewrites go back and forth between two streams. An aligned run keeps the first as it was loaded.
    """
    loaded, spare, extents = stream, None, {}
    for tables, _ in stages:
        if isinstance(tables, Finder):
            count = EXTENT_WORDS * (stream.capacity if stream.aligned else 1)
            extents[tables.late] = program.buffer(count, torch.int32)
            program.add(find_added, tables, build_range_search(tables), stream, mode, extents[tables.late])
        elif isinstance(tables, Matcher):
            _add_matcher(program, tables, stream)
        elif isinstance(tables, Fragmenter):
            program.add(cut_fragments, tables, stream)
        else:
            target = spare or new_stream(program.buffer, stream.capacity, stream.state, bool(stream.aligned))
            program.add(rewrite_stream, tables, stream, target)
            stream, spare = target, None if stream is loaded and stream.aligned else stream
    return stream, extents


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


@Kernel
def cut_fragments(item: int, fragmenter: Fragmenter, stream: Stream) -> None:
    at = before = 0
    while at < stream.length():
        word, mark, size = load_word(stream.text, at), stream.marks[at], 1
        if word & 0x80 and not mark & SKIP:
            size = utf8.char_size(word & 0xFF)
        word &= low_bits(8 * size)
        stream.marks[at] = mark | choose(mark & SKIP != 0, 0, fragmenter.start_between(before, word))
        at, before = at + size, word
