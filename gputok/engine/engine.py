"""Takes a batch of texts, in whatever form, to tokens."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from gputok.compile.pipeline import Pipeline
from gputok.engine import batches
from gputok.engine.batches import Source
from gputok.engine.collector import Joined
from gputok.engine.layout import Frame, join
from gputok.engine.request import NO_LIMIT, BadText, Request, Result, Tokens
from gputok.engine.runners import Runners
from gputok.errors import DeviceError, InvalidValueError
from gputok.inputs import containers
from gputok.inputs.rows import rows_of_strings
from gputok.inputs.text import Text, TrustedText
from gputok.models.work import NO_UNKNOWN_TOKEN
from gputok.runtime.schedule import Schedule
from gputok.spec import Spec


class Engine(Runners):
    """Any number of threads may call it."""

    def __init__(self, spec: Spec, schedule: Schedule, host_pipeline: Pipeline | None = None) -> None:
        super().__init__(spec, schedule, host_pipeline)
        self.process = os.getpid()

    def encode(self, texts: Any, request: Request, consume: Callable[[Tokens], Result]) -> Result:
        """Calls `consume` with tokens that are good only until it returns."""
        return self._guarded(texts, request, lambda source: self._encode(source, request, consume))

    def encode_joined(self, texts: Any, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        """The rows in their template, end to end, in new memory."""

        def run(source: Source) -> Joined:
            if request.limit == NO_LIMIT and not (
                batches.is_small(self, source) or self.pipeline.model.can_fail
            ):
                return batches.collect(self, source, request, frame, dtype)
            return self._encode(source, request, lambda t: (*join(t, frame, dtype, self.schedule), t.details))

        return self._guarded(texts, request, run)

    def check_process(self) -> None:
        if self.schedule.device.type == "cuda" and self.process != os.getpid():
            raise DeviceError(
                "A CUDA tokenizer cannot be used in a forked process. Give DataLoader workers "
                'tok.to("cpu"), or have them return gputok.Text.from_strings(texts) and tokenize '
                'in the main process, or start them with multiprocessing_context="spawn".'
            )

    def _guarded(self, texts: Any, request: Request, run: Callable[[Source], Result]) -> Result:
        """Reads the input; if it proves not to be Unicode, names the row or mends it."""
        self.check_process()
        source: Source
        if type(texts) is not list and containers.is_arrow(texts):
            texts = Text(*containers.arrow_buffers(texts))
        if not isinstance(texts, Text):
            source = rows_of_strings(texts := containers.as_list(texts))
        elif isinstance(texts, TrustedText) or (self.schedule.tile and texts.device == self.schedule.device):
            source = texts
        else:
            source = containers.host_rows(texts.data, texts.offsets)
        try:
            return run(source)
        except BadText:
            rows = containers.byte_rows(texts.data, texts.offsets) if isinstance(texts, Text) else texts
        return run(containers.repaired(rows, request.replace_errors))

    def _encode(self, source: Source, request: Request, consume: Callable[[Tokens], Result]) -> Result:
        if self.pipeline.model.can_fail:
            consume = functools.partial(_checked, consume)
        return batches.run(self, source, request, consume)


def _checked(consume: Callable[[Tokens], Result], tokens: Tokens) -> Result:
    """For a model that lacks its unknown token: raises where the reference would."""
    starts, ends = tokens.starts[: tokens.rows], tokens.ends[: tokens.rows]
    size = int(ends.max()) if tokens.rows else 0
    seen = torch.cat([starts.new_zeros(1), (tokens.ids[:size] == NO_UNKNOWN_TOKEN).cumsum(0)])
    failed = (seen[ends] > seen[starts]).nonzero()
    if len(failed):
        raise InvalidValueError(
            f"Row {int(failed[0])} has text outside the vocabulary, and the model has no unknown token."
        )
    return consume(tokens)
