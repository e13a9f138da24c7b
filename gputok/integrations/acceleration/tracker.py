"""Follows one backend through its changes, and has the mirror of its present state."""

import os
from typing import NamedTuple

import tokenizers

from gputok.integrations.acceleration.mirror import Mirror, mirror_of
from gputok.integrations.acceleration.report import Declined
from gputok.integrations.acceleration.snapshot import MANY_ADDED_TOKENS, Snapshot, take_snapshot
from gputok.tokenizer import Device

# Costs are counted in characters: as much text as the original encodes in the same time.
_SNAPSHOT_COST_PER_ADDED_TOKEN = 4
_COMPONENT_BYTES_PER_CHARACTER = 200
_BUILD_COST_PER_TOKEN = 20

# Building a mirror can take seconds, and a translation tokenizer changes with every language. So
# after this many builds, the next one waits until the calls have held enough text to pay for it.
FREE_BUILDS = 8
_KEPT_STATES = 4  # Translation tokenizers switch templates within each call, and then switch back.


class _State(NamedTuple):
    snapshot: Snapshot
    device: Device
    outcome: Mirror | str  # The reason, if there can be no mirror.


class Tracker:
    def __init__(self, device: Device) -> None:
        self._device, self._process = device, os.getpid()
        self._states: list[_State] = []  # The newest is first. It is replaced whole, for other threads.
        self._builds = 0
        self._characters_since_build = 0
        self.snapshot_cost = 0

    def mirror(self, backend: tokenizers.Tokenizer, characters: int | None = None) -> tuple[Snapshot, Mirror]:
        """The backend as it is now, for a call of `characters`. With None, a build is never put off."""
        snapshot, device = take_snapshot(backend), self._current_device()
        self._characters_since_build += characters or 0
        state = next((s for s in self._states if s.device == device and s.snapshot == snapshot), None)
        if state is None:
            is_paid_for = self._characters_since_build >= _BUILD_COST_PER_TOKEN * snapshot.vocab_size
            if characters is not None and self._builds >= FREE_BUILDS and not is_paid_for:
                raise Declined("it changes too often for new tables to pay")
            state = self._build(backend, snapshot, device)
        if isinstance(state.outcome, str):
            raise Declined(state.outcome)
        return snapshot, state.outcome

    def _build(self, backend: tokenizers.Tokenizer, snapshot: Snapshot, device: Device) -> _State:
        try:
            state = _State(snapshot, device, mirror_of(backend, snapshot, device))
        except Declined as declined:
            state = _State(snapshot, device, str(declined))
        self._states = [state, *self._states][:_KEPT_STATES]
        self._builds, self._characters_since_build = self._builds + 1, 0
        component_bytes = sum(len(component or b"") for component in snapshot.components.values())
        added = len(snapshot.added_tokens)
        self.snapshot_cost = (
            _SNAPSHOT_COST_PER_ADDED_TOKEN * (added // 16 if added >= MANY_ADDED_TOKENS else added)
            + component_bytes // _COMPONENT_BYTES_PER_CHARACTER
        )
        return state

    def _current_device(self) -> Device:
        """CUDA cannot be used after a fork, and results go to the host anyway."""
        return self._device if self._process == os.getpid() else "cpu"
