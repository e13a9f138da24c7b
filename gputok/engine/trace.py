"""Runs steps on a few strings on the CPU, and reads the pieces back with their alignment."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gputok.engine.chain import add_stages, capacity_for, grown
from gputok.engine.plan import plan_stages
from gputok.runtime.schedule import Program, Schedule
from gputok.spec import Step
from gputok.stages.stream import ROW_BYTE, SKIP, START, STATUS, Stream, stream_of


class Piece(NamedTuple):
    text: str
    sources: list[int]  # For each character, the index of the one that it came from.


def normalize_all(steps: tuple[Step, ...], texts: Sequence[str]) -> list[str]:
    if not steps or not texts:
        return list(texts)
    stream = _run(steps, [text.encode(errors="replace") for text in texts])
    joined = stream.text.numpy()[: stream.length()].tobytes()
    return [row.decode() for row in joined.split(bytes([ROW_BYTE]))[1:-1]]


def trace(steps: tuple[Step, ...], text: str) -> list[Piece]:
    source = text.encode()
    stream = _run(steps, [source])
    data, marks, origin = (
        b.numpy()[: stream.length()] for b in (stream.text, stream.marks, stream.origin)
    )
    char_at = np.cumsum(np.frombuffer(b"\x80" + source, np.uint8) & 0xC0 != 0x80) - 1
    skipped = marks & SKIP != 0
    edges = np.flatnonzero((marks & START != 0) | (skipped != np.roll(skipped, 1)))
    return [
        Piece(data[a:b].tobytes().decode(), char_at[origin[a:b][data[a:b] & 0xC0 != 0x80]].tolist())
        for a, b in pairwise(edges)
        if not skipped[a]
    ]


def _run(steps: tuple[Step, ...], rows: list[bytes]) -> Stream:
    size = sum(map(len, rows)) + len(rows) + 1
    capacity = capacity_for(2 * size)
    while True:
        program = Program(Schedule())
        stream = add_stages(program, plan_stages(steps), stream_of(program, rows, capacity, True))
        program.run()
        if not stream.state[STATUS]:
            return stream
        capacity = grown(capacity, size)
