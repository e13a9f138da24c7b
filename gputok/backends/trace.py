"""Runs steps on a few strings on the CPU, and reads the pieces back with their origins."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gputok.backends.capacity import capacity_for, grown
from gputok.backends.cpu.load import stream_of
from gputok.backends.cpu.stages import add_stages
from gputok.backends.program import Launcher, Program
from gputok.compile.lowering import lower_steps
from gputok.compile.pipeline import matched_texts
from gputok.compile.schedule import Mode, Stage
from gputok.spec import Spec, Step
from gputok.stages.added import MATCH_SPECIAL, SPLIT_SPECIAL, Finder, build_added
from gputok.stages.stream import ADDED, ROW_BYTE, SKIP, START, STATUS, Stream


class Piece(NamedTuple):
    text: str
    sources: list[int]  # For each character, the index of the one that it came from.


def normalize_all(steps: tuple[Step, ...], texts: Sequence[str]) -> list[str]:
    if not steps or not texts:
        return list(texts)
    stream = run_stages(stages_of(steps), [text.encode(errors="replace") for text in texts])
    joined = stream.text.numpy()[: stream.length()].tobytes()
    return [row.decode() for row in joined.split(bytes([ROW_BYTE]))[1:-1]]


def trace(steps: tuple[Step, ...], text: str) -> list[Piece]:
    source = text.encode()
    stream = run_stages(stages_of(steps), [source])
    data, marks, origin = stream.text.numpy(), stream.marks.numpy(), stream.origin.numpy()
    char_at = np.cumsum(np.frombuffer(b"\x80" + source, np.uint8) & 0xC0 != 0x80) - 1
    return [
        Piece(data[a:b].tobytes().decode(), char_at[origin[a:b][data[a:b] & 0xC0 != 0x80]].tolist())
        for a, b in runs_of(stream)
        if not marks[a] & SKIP
    ]


def pieces_after_each_step(spec: Spec, text: str) -> Iterator[tuple[str, list[str]]]:
    """Each step's name, and the pieces and added tokens that there are after it."""
    _, early, late = build_added(*matched_texts(spec, normalize_all))
    stages: list[Stage] = []
    for step in filter(None, (early, *spec.normalizers, late, *spec.pre_tokenizers)):
        name = "added tokens" if isinstance(step, Finder) else type(step).__name__
        stages += [Stage(step, name)] if isinstance(step, Finder) else stages_of((step,))
        stream = run_stages(
            stages, [text.encode()], MATCH_SPECIAL if spec.matches_special_tokens else SPLIT_SPECIAL
        )
        data, marks = stream.text.numpy(), stream.marks.numpy()
        yield (
            name,
            [data[a:b].tobytes().decode() for a, b in runs_of(stream) if marks[a] & (SKIP | ADDED) != SKIP],
        )


def stages_of(steps: tuple[Step, ...]) -> tuple[Stage, ...]:
    return lower_steps(steps, "cpu", Mode("pieces", positions=True))


def runs_of(stream: Stream) -> Iterator[tuple[int, int]]:
    """The bounds of each piece, and of each skipped run."""
    marks = stream.marks.numpy()[: stream.length()]
    skipped = marks & SKIP != 0
    return pairwise(np.flatnonzero((marks & START != 0) | (skipped != np.roll(skipped, 1))).tolist())


def run_stages(stages: Sequence[Stage], rows: list[bytes], specials: int = MATCH_SPECIAL) -> Stream:
    size = sum(map(len, rows)) + len(rows) + 1
    capacity = capacity_for(2 * size)
    while True:
        program = Program(Launcher())
        loaded = stream_of(program, rows, capacity, has_origins=True)
        stream = add_stages(program, stages, loaded, program.settings(1).fill_(specials)).stream
        program.link()()
        if not stream.state[STATUS]:
            return stream
        capacity = grown(capacity, size)
