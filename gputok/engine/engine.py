"""Takes a batch of texts to tokens: picks a runner, divides the work, and joins the results."""

import functools
import os
import string
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from gputok.engine import inputs
from gputok.engine.chunks import Chunk, divide, shorten
from gputok.engine.collector import Collector, Part
from gputok.engine.cuts import Cuts, find_cuts
from gputok.engine.details import blank_counts
from gputok.engine.host_runner import CHUNK_WEIGHT, HostRunner
from gputok.engine.layout import Frame, join
from gputok.engine.pipeline import Pipeline, compile_pipeline
from gputok.engine.request import NO_LIMIT, BadText, Request, Tokens
from gputok.engine.rows import COUNT, HostRows, first_unit, rows_of_entries, rows_of_strings
from gputok.engine.text_runner import SLICE_WEIGHT, Slice, TextRunner
from gputok.engine.transcode import pack_rows
from gputok.errors import DeviceError, InvalidValueError
from gputok.models.work import NO_UNKNOWN_TOKEN
from gputok.runtime import threads
from gputok.runtime.schedule import Schedule
from gputok.spec import FIRST_TEXT, Spec
from gputok.text import Text

Result = TypeVar("Result")
Joined = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # Ids, offsets, details.

_SMALLEST_CHUNK = 1 << 14  # Less than this takes less time than waking a thread.
_UNITS_PER_TOKEN = 6  # A first guess at the text that a truncated row needs; English has 4.3.


class TrustedText(Text):
    """A rendered chat: `trusted` is 1 for each byte that the template itself wrote."""

    trusted: torch.Tensor


class Engine:
    """A spec's tables on one device. Any number of threads may call it."""

    def __init__(self, spec: Spec, schedule: Schedule, host_pipeline: Pipeline | None = None) -> None:
        self.spec, self.schedule, self.process = spec, schedule, os.getpid()
        self.host_pipeline = host_pipeline or compile_pipeline(spec)
        self.pipeline = self.host_pipeline.to(schedule.device)
        self.host = None if schedule.tile else HostRunner(self.pipeline, schedule)
        self.plain = TextRunner(self.pipeline, schedule)
        self.chunk_weight = SLICE_WEIGHT if schedule.tile else CHUNK_WEIGHT

    @functools.cached_property
    def aligned(self) -> TextRunner:
        device = self.schedule.device
        pipeline = compile_pipeline(self.spec, aligned=True, like=self.host_pipeline).to(device)
        blanks = blank_counts(self.spec).to(device) if self.spec.templates.trims else None
        return TextRunner(pipeline, self.schedule, blanks)

    @functools.cached_property
    def cuts(self) -> Cuts:
        return find_cuts(self.spec)

    @functools.cached_property
    def letter_sizes(self) -> list[int]:
        """How many tokens each letter makes alone: what a part of a row must drop."""
        rows = rows_of_strings(string.ascii_lowercase)
        return self._run(Chunk(rows, 0, rows.size, rows.weight), Request(), _lengths).tolist()

    def encode(self, texts: Any, request: Request, consume: Callable[[Tokens], Result]) -> Result:
        """Calls `consume` with tokens that are good only until it returns."""
        return self._guarded(texts, request, lambda source: self._encode(source, request, consume))

    def encode_joined(self, texts: Any, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        """The rows in their template, end to end, in new memory."""

        def run(source: HostRows | Text) -> Joined:
            if request.limit == NO_LIMIT and not self._is_small(source) and not self.pipeline.model.can_fail:
                return self._collect(source, request, frame, dtype)
            return self._encode(source, request, lambda t: (*join(t, frame, dtype, self.schedule), t.details))

        return self._guarded(texts, request, run)

    def check_process(self) -> None:
        if self.schedule.device.type == "cuda" and self.process != os.getpid():
            raise DeviceError(
                "A CUDA tokenizer cannot be used in a forked process. Give DataLoader workers "
                'tok.to("cpu"), or have them return gputok.Text.from_strings(texts) and tokenize '
                'in the main process, or start them with multiprocessing_context="spawn".'
            )

    def _guarded(self, texts: Any, request: Request, run: Callable[[HostRows | Text], Result]) -> Result:
        """Reads the input; if it proves not to be Unicode, names the row or mends it."""
        self.check_process()
        source: HostRows | Text
        if type(texts) is not list and inputs.is_arrow(texts):
            texts = Text(*inputs.arrow_buffers(texts))
        if not isinstance(texts, Text):
            source = rows_of_strings(texts := inputs.as_list(texts))
        elif isinstance(texts, TrustedText) or (self.schedule.tile and texts.device == self.schedule.device):
            source = texts
        else:
            source = inputs.host_rows(texts.data, texts.offsets)
        try:
            return run(source)
        except BadText:
            rows = inputs.byte_rows(texts.data, texts.offsets) if isinstance(texts, Text) else texts
        return run(inputs.repaired(rows, request.replace_errors))

    def _is_small(self, source: HostRows | Text) -> bool:
        if isinstance(source, Text):
            return source.data.numel() + len(source) <= self.chunk_weight
        return source.weight <= (
            self.chunk_weight if self.schedule.tile else min(2 * _SMALLEST_CHUNK, self.chunk_weight)
        )

    def _encode(
        self, source: HostRows | Text, request: Request, consume: Callable[[Tokens], Result]
    ) -> Result:
        if self.pipeline.model.can_fail:
            consume = functools.partial(_checked, consume)
        if not self._is_small(source):
            return consume(self._gather(source, request))
        if isinstance(source, Text):
            (whole,) = self._slices(source)
            return self._runner(request).run(whole, request, consume)
        return self._run(Chunk(source, 0, source.size, source.weight), request, consume)

    def _runner(self, request: Request) -> TextRunner:
        return self.aligned if request.details or request.dropout else self.plain

    def _run(self, chunk: Chunk, request: Request, consume: Callable[[Tokens], Result]) -> Result:
        if self.host and not request.details and not request.dropout:
            return self.host.run(chunk, request, consume)
        return self._runner(request).run(self._upload(chunk), request, consume)

    def _upload(self, chunk: Chunk) -> Slice:
        device = self.schedule.device
        packed = pack_rows(chunk.own_rows(), pinned=device.type == "cuda")
        if packed is None:
            raise BadText
        data, offsets = (tensor.to(device, non_blocking=True) for tensor in packed)
        return Slice(data, offsets, len(data))

    def _slices(self, text: Text) -> Iterator[Slice]:
        device = self.schedule.device
        data, offsets = text.data.to(device), text.offsets.to(device)
        trusted = text.trusted.to(device) if isinstance(text, TrustedText) else None
        if self._is_small(text):
            yield Slice(data, offsets, len(data), 0, trusted)
            return
        ends = inputs.checked_offsets(text.data, text.offsets)
        places = ends - ends[0] + np.arange(len(ends))
        even = np.searchsorted(places, np.arange(0, places[-1], self.chunk_weight))
        for first, stop in pairwise(np.unique([0, *even, len(text)]).tolist()):
            size = int(ends[stop] - ends[first])
            yield Slice(data, offsets[first : stop + 1], size, int(places[first]), trusted)

    def _gather(self, source: HostRows | Text, request: Request, units: int = 0) -> Tokens:
        """A large batch. Long rows are cut short, and tried again longer if that proves too short."""
        frame, shortened = Frame(), np.zeros(0, np.int64)
        rows, cuttable = (source, not (request.details or request.dropout) and request.limit < NO_LIMIT)
        if cuttable:
            frame = Frame(limit=request.limit, keep_end=request.keep_end)
            units = units or _UNITS_PER_TOKEN * request.limit + 32
        if cuttable and isinstance(source, HostRows) and source.entries()[:, COUNT].max(initial=0) > units:
            if self.cuts.before and (self.cuts.resumable or not request.keep_end):
                rows, shortened = shorten(source, self.cuts, units, request.keep_end)
                frame = frame._replace(
                    limit=request.limit + (max(self.letter_sizes) if request.keep_end else 0)
                )
        ids, offsets, details = self._collect(rows, request, frame, torch.int32)
        tokens = Tokens(ids, offsets[:-1], offsets[1:], len(offsets) - 1, None, details)
        short = (
            shortened[np.diff(offsets.cpu().numpy())[shortened] < frame.limit]
            if len(shortened)
            else shortened
        )
        if not len(short) or isinstance(source, Text):
            return tokens
        again = self._gather(rows_of_entries(source.entries()[short], source.owner), request, 4 * units)
        starts, ends, which = tokens.starts.clone(), tokens.ends.clone(), torch.from_numpy(short)
        starts[which], ends[which] = again.starts + len(ids), again.ends + len(ids)
        return Tokens(torch.cat([ids, again.ids]), starts, ends, tokens.rows)

    def _collect(self, source: HostRows | Text, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        if isinstance(source, HostRows) and request.dropout:
            if not (packed := pack_rows(source)):
                raise BadText
            source = Text(*packed)  # Its slices know their place in the batch.
        collector = Collector(
            self.schedule.device, dtype, len(source) if isinstance(source, Text) else source.size
        )

        def keeper(index: int, frame: Frame, opens: bool, share: float) -> Callable[[Tokens], None]:
            def keep(tokens: Tokens) -> None:
                ids, offsets = join(tokens, frame, dtype, self.schedule)
                collector.add(index, Part(ids, offsets[: -1 if opens else 0], tokens.details, share))

            return keep

        if isinstance(source, Text):
            slices, runner = list(self._slices(source)), self._runner(request)
            self._each(
                len(slices), lambda k: runner.run(slices[k], request, keeper(k, frame, True, 1 / len(slices)))
            )
            return collector.finish()
        whole_rows = request.details or frame.limit < NO_LIMIT
        chunks = list(divide(source, self._share(source.weight), None if whole_rows else lambda: self.cuts))
        keepers = [
            keeper(k, self._part_frame(c, frame), c.opens, c.weight / source.weight)
            for k, c in enumerate(chunks)
        ]
        if self.schedule.tile:
            self._overlapped(chunks, request, keepers)
        else:
            threads.for_each(len(chunks), lambda k: self._run(chunks[k], request, keepers[k]))
        return collector.finish()

    def _each(self, count: int, work: Callable[[int], None]) -> None:
        if not self.schedule.tile:
            return threads.for_each(count, work)
        for item in range(count):
            work(item)

    def _overlapped(
        self, chunks: Sequence[Chunk], request: Request, keepers: Sequence[Callable[[Tokens], None]]
    ) -> None:
        """Packs each chunk into pinned memory while the device works on the one before."""
        ready = [self._upload(chunk) for chunk in chunks[:1]]
        for k, keep in enumerate(keepers):
            following = functools.partial(ready.extend, map(self._upload, chunks[k + 1 : k + 2]))
            self._runner(request).run(ready.pop(), request, keep, following)

    def _share(self, weight: int) -> int:
        """The weight of a chunk: on the CPU, small enough that each thread gets a few."""
        if self.schedule.tile:
            return self.chunk_weight
        return min(max(weight // (2 * torch.get_num_threads()) + 1, _SMALLEST_CHUNK), self.chunk_weight)

    def _part_frame(self, chunk: Chunk, frame: Frame) -> Frame:
        """A part of a row gets only its own end of the template."""
        if chunk.opens and chunk.closes:
            return frame
        text = [slot.id for slot in frame.slots].index(FIRST_TEXT)
        slots = frame.slots[0 if chunk.opens else text : None if chunk.closes else text + 1]
        skip = 0 if chunk.opens else self.letter_sizes[first_unit(chunk.rows, chunk.first) - ord("a")]
        return Frame(slots, skip=skip)


def _lengths(tokens: Tokens) -> torch.Tensor:
    return tokens.ends[: tokens.rows] - tokens.starts[: tokens.rows]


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
