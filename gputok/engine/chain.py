"""Adds a sequence of stages to a program."""

from collections.abc import Iterable

import torch

from gputok.compile.plan import Stage
from gputok.errors import UnsupportedError
from gputok.limits import MAX_GROWTH, MAX_STREAM_BYTES
from gputok.runtime.language import BLOCK
from gputok.runtime.schedule import Program
from gputok.stages.added import Finder
from gputok.stages.fragments import Fragmenter
from gputok.stages.match import Matcher
from gputok.stages.rewrite import add_rewrite
from gputok.stages.rewrite_whole import rewrite_whole
from gputok.stages.stream import Stream, new_stream


def add_stages(
    program: Program, stages: Iterable[Stage], stream: Stream, mode: torch.Tensor | None = None
) -> Stream:
    """Returns the stream that holds the result. Rewrites go back and forth between two."""
    spare = None
    for tables, _ in stages:
        if isinstance(tables, Finder):
            tables.add_to(program, stream, mode)
        elif isinstance(tables, Matcher | Fragmenter):
            tables.add_to(program, stream)
        else:
            target = spare or new_stream(program, stream.capacity, stream.state, bool(stream.aligned))
            if program.schedule.tile:
                add_rewrite(program, tables, stream, target)
            else:
                program.add(rewrite_whole, 1, tables, stream, target)
            stream, spare = target, stream
    return stream


def capacity_for(size: int) -> int:
    """A size rounded up to one of a few, so that workspaces can be reused."""
    if size > MAX_STREAM_BYTES:
        raise UnsupportedError(
            f"A stretch of over {MAX_STREAM_BYTES:,} bytes has to be tokenized at once. Split the row."
        )
    step = max(1 << max(size.bit_length() - 2, 0), 16 * BLOCK)
    return min(-(-size // step) * step, MAX_STREAM_BYTES)


def grown(capacity: int, size: int) -> int:
    """The capacity to try after a stream of `size` bytes has outgrown this one."""
    most = MAX_GROWTH * size + (1 << 16)
    if capacity >= most:
        raise UnsupportedError(f"The normalisers make this text over {MAX_GROWTH} times longer.")
    return capacity_for(max(min(3 * capacity, most, MAX_STREAM_BYTES), capacity + 1))
