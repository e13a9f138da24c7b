"""Runs steps on a few strings on the CPU, and reads the pieces back with their alignment."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.capacity import capacity_for, grown
from gputok.backends.cpu.load import stream_of
from gputok.backends.cpu.program import Launcher, Program
from gputok.backends.cpu.stages import add_stages
from gputok.compile.plan import Stage, plan_stages
from gputok.spec import Step
from gputok.stages.stream import ROW_BYTE, SKIP, START, STATUS, Stream


class Piece(NamedTuple):
    text: str
    sources: list[int]  # For each character, the index of the one that it came from.


def normalize_all(steps: tuple[Step, ...], texts: Sequence[str]) -> list[str]:
    if not steps or not texts:
        return list(texts)
    stream = run_stages(plan_stages(steps), [text.encode(errors="replace") for text in texts])
    joined = stream.text.numpy()[: stream.length()].tobytes()
    return [row.decode() for row in joined.split(bytes([ROW_BYTE]))[1:-1]]


def trace(steps: tuple[Step, ...], text: str) -> list[Piece]:
    source = text.encode()
    stream = run_stages(plan_stages(steps), [source])
    data, marks, origin = stream.text.numpy(), stream.marks.numpy(), stream.origin.numpy()
    char_at = np.cumsum(np.frombuffer(b"\x80" + source, np.uint8) & 0xC0 != 0x80) - 1
    return [
        Piece(data[a:b].tobytes().decode(), char_at[origin[a:b][data[a:b] & 0xC0 != 0x80]].tolist())
        for a, b in runs_of(stream)
        if not marks[a] & SKIP
    ]


def runs_of(stream: Stream) -> Iterator[tuple[int, int]]:
    """The bounds of each piece, and of each skipped run."""
    marks = stream.marks.numpy()[: stream.length()]
    skipped = marks & SKIP != 0
    return pairwise(np.flatnonzero((marks & START != 0) | (skipped != np.roll(skipped, 1))).tolist())


def run_stages(stages: Sequence[Stage], rows: list[bytes], mode: torch.Tensor | None = None) -> Stream:
    size = sum(map(len, rows)) + len(rows) + 1
    capacity = capacity_for(2 * size)
    while True:
        program = Program(Launcher())
        stream, _ = add_stages(program, stages, stream_of(program, rows, capacity, True), mode)
        program.link()()
        if not stream.state[STATUS]:
            return stream
        capacity = grown(capacity, size)
