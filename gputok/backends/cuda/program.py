"""A schedule with its tables on a device, and the worker that encodes its short pieces there."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from gputok.backends.cuda.merging import WarpMerger, build_warp_merger
from gputok.backends.cuda.pairs import build_pair_table
from gputok.backends.cuda.short_pieces import ONE_LANE_CLASSES, OneLane
from gputok.backends.cuda.state import SIZE_CLASSES
from gputok.compile.lowering import lower
from gputok.compile.pipeline import Pipeline
from gputok.compile.schedule import Mode, Schedule
from gputok.models.bpe import Bpe

Tables = TypeVar("Tables")


class DeviceProgram(NamedTuple):
    schedule: Schedule
    worker: WarpMerger | OneLane | None  # For `encode_short`.
    short_classes: int  # How many size classes it takes. Misses of the others are encoded in the arena.


class Programs:
    """A pipeline's program for each mode. A table that several have goes to the device once."""

    def __init__(self, pipeline: Pipeline, place: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._pipeline, self._place = pipeline, place
        self._built: dict[Mode, DeviceProgram] = {}
        self._placed: dict[torch.Tensor, torch.Tensor] = {}

    def __getitem__(self, mode: Mode) -> DeviceProgram:
        if mode not in self._built:
            self._built.setdefault(mode, self._on_device(self._build(mode)))
        return self._built[mode]

    def _build(self, mode: Mode) -> DeviceProgram:
        schedule = lower(self._pipeline, "cuda", mode)
        model = schedule.model.tables
        if mode.output == "samples":
            return DeviceProgram(schedule, None, 0)
        if not isinstance(model, Bpe):
            return DeviceProgram(schedule, OneLane(model), ONE_LANE_CLASSES)
        pairs = self._pipeline.cached("cuda-pairs", lambda: build_pair_table(model.merges))
        merger = build_warp_merger(model, pairs, mode.positions)
        return DeviceProgram(schedule, merger, SIZE_CLASSES - 1 if merger else 0)

    def _on_device(self, value: Tables) -> Tables:
        if isinstance(value, tuple):
            parts = map(self._on_device, value)
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)  # type: ignore[return-value]
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._placed:
            self._placed.setdefault(value, self._place(value))
        return self._placed[value]  # type: ignore[return-value]
