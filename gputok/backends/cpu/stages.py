"""Adds a schedule's stages to a program."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from gputok.backends.cpu.added import build_range_search, find_added
from gputok.backends.cpu.fragments import build_byte_fragmenter, cut_fragments
from gputok.backends.cpu.locate import index_words
from gputok.backends.cpu.rewrite import rewrite_stream
from gputok.backends.program import Program
from gputok.compile.schedule import IndexWords, Rewrite, Stage
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import (
    BLOCK,
    I16,
    I32,
    I64,
    U8,
    block_between,
    low_bits,
    lowest_bit,
    without_lowest_bit,
)
from gputok.stages.added import EXTENT_WORDS, Extents, Finder
from gputok.stages.borrowed_origins import BorrowOrigins
from gputok.stages.fragments import Fragmenter
from gputok.stages.match import Matcher, with_verdict
from gputok.stages.match_pairs import PairMatcher
from gputok.stages.positions import BitIndex, new_bit_index
from gputok.stages.split_masks import NOTES, MaskSplitter
from gputok.stages.stream import SLACK, Stream, new_stream


class Staged(NamedTuple):
    """Where the stages leave their results."""

    stream: Stream
    extents: Extents
    words: BitIndex | None


def add_stages(program: Program, stages: Iterable[Stage], stream: Stream, specials: torch.Tensor) -> Staged:
    """`specials` holds how special tokens are treated. Rewrites alternate between two streams."""
    capacity, spare, words = stream.capacity, None, None
    most_added = capacity + 1 if stream.has_origins else 1
    extents = Extents(program.buffer(EXTENT_WORDS * most_added, torch.int32), most_added)
    for stage in stages:
        match work := stage.work:
            case Finder():
                program.add(find_added, work, build_range_search(work), stream, specials, extents)
            case MaskSplitter():
                classes = program.shared("bytes", capacity + SLACK, torch.uint8)
                notes = program.shared("notes", NOTES * (capacity // BLOCK + 1), torch.int64)
                program.add(split_by_masks, work, stream, classes, notes)
            case PairMatcher():
                size = (capacity + SLACK) // 2
                pairs, answers = (program.shared(name, size, torch.int16) for name in ("pairs", "answers"))
                program.add(match_pairs, work, stream, pairs.view(torch.uint8), pairs, answers)
            case Matcher():
                program.add(match_bytes, work, stream, program.shared("codes", capacity, torch.int32))
            case Fragmenter():
                starts = program.shared("bytes", capacity + SLACK, torch.uint8)
                program.add(cut_fragments, build_byte_fragmenter(work), stream, starts)
            case BorrowOrigins():
                program.add(borrow_origins, work, stream)
            case IndexWords():
                words = new_bit_index(program.buffer, capacity)
                program.add(index_words, stream, words)
            case Rewrite():
                target = spare or new_stream(program.buffer, capacity, stream.state, bool(stream.has_origins))
                program.add(rewrite_stream, work.rule, work.check, stream, target, work.in_place)
                stream, spare = (stream, target) if work.in_place else (target, stream)
    return Staged(stream, extents, words)


@Kernel
def borrow_origins(item: int, rule: BorrowOrigins, stream: Stream) -> None:
    for block in range(0, stream.length(), BLOCK):
        blanks = block_between(stream.text, block, 0, 0x20) & low_bits(stream.length() - block)
        while blanks:
            rule.apply(stream, block + lowest_bit(blanks))
            blanks = without_lowest_bit(blanks)


@Kernel
def split_by_masks(item: int, splitter: MaskSplitter, stream: Stream, classes: U8, notes: I64) -> None:
    splitter.mark(stream, classes, notes)


@Kernel
def match_pairs(
    item: int, matcher: PairMatcher, stream: Stream, singles: U8, pairs: I16, answers: I16
) -> None:
    matcher.mark(stream, singles, pairs, answers)


@Kernel
def match_bytes(item: int, matcher: Matcher, stream: Stream, answers: I32) -> None:
    state = 0
    for at in range(stream.length() - 1, -1, -1):
        state, answers[at] = matcher.backward.step(state, matcher.symbol_at(stream, at))
    state = 0
    for at in range(stream.length()):
        state, verdict = matcher.forward.step(state, answers[at])
        stream.marks[at] = with_verdict(stream.marks[at], verdict)
