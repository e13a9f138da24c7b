"""Runs a batch: at once if it is small, and otherwise in shares, whose results are joined."""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from gputok.engine.chunks import Chunk, divide, shorten
from gputok.engine.collector import Collector, Joined, Part
from gputok.engine.layout import Frame, join
from gputok.engine.request import NO_LIMIT, BadText, Request, Result, Tokens
from gputok.engine.runners import Runners
from gputok.engine.text_runner import Slice
from gputok.inputs import containers
from gputok.inputs.rows import COUNT, HostRows, first_unit, rows_of_entries
from gputok.inputs.text import Text, TrustedText
from gputok.inputs.transcode import pack_rows
from gputok.runtime import threads
from gputok.spec import FIRST_TEXT

Source = HostRows | Text
Keeper = Callable[[int, Frame, bool, float], Callable[[Tokens], None]]

_SMALLEST_CHUNK = 1 << 14  # Less than this takes less time than waking a thread.
_UNITS_PER_TOKEN = 6  # A first guess at the text that a truncated row needs; English has 4.3.


def is_small(runners: Runners, source: Source) -> bool:
    most = runners.chunk_weight
    if isinstance(source, Text):
        return source.data.numel() + len(source) <= most
    return source.weight <= (most if runners.schedule.tile else min(2 * _SMALLEST_CHUNK, most))


def slices_of(runners: Runners, text: Text) -> Iterator[Slice]:
    device = runners.schedule.device
    data, offsets = text.data.to(device), text.offsets.to(device)
    trusted = text.trusted.to(device) if isinstance(text, TrustedText) else None
    if is_small(runners, text):
        yield Slice(data, offsets, len(data), 0, trusted)
        return
    ends = containers.checked_offsets(text.data, text.offsets)
    places = ends - ends[0] + np.arange(len(ends))
    even = np.searchsorted(places, np.arange(0, places[-1], runners.chunk_weight))
    for first, stop in pairwise(np.unique([0, *even, len(text)]).tolist()):
        size = int(ends[stop] - ends[first])
        yield Slice(data, offsets[first : stop + 1], size, int(places[first]), trusted)


def run(runners: Runners, source: Source, request: Request, consume: Callable[[Tokens], Result]) -> Result:
    """Calls `consume` with the tokens of every row, or at least as many as the request needs."""
    if is_small(runners, source):
        return _run_once(runners, source, request, consume)
    if request.details or request.dropout or request.limit == NO_LIMIT:
        return _run_whole(runners, source, request, Frame(), consume)
    frame = Frame(limit=request.limit, keep_end=request.keep_end)
    if isinstance(source, Text):
        return _run_whole(runners, source, request, frame, consume)
    return _run_cut(runners, source, request, frame, _UNITS_PER_TOKEN * request.limit + 32, consume)


def _run_once(
    runners: Runners, source: Source, request: Request, consume: Callable[[Tokens], Result]
) -> Result:
    if isinstance(source, Text):
        (whole,) = slices_of(runners, source)
        return runners.text_runner(request).run(whole, request, consume)
    return runners.run_chunk(Chunk(source, 0, source.size, source.weight), request, consume)


def _run_whole(
    runners: Runners, source: Source, request: Request, frame: Frame, consume: Callable[[Tokens], Result]
) -> Result:
    if is_small(runners, source):
        return _run_once(runners, source, request, consume)
    return consume(_tokens(*collect(runners, source, request, frame, torch.int32)))


def _tokens(ids: torch.Tensor, offsets: torch.Tensor, details: torch.Tensor | None = None) -> Tokens:
    return Tokens(ids, offsets[:-1], offsets[1:], len(offsets) - 1, None, details)


def _run_cut(
    runners: Runners,
    rows: HostRows,
    request: Request,
    frame: Frame,
    units: int,
    consume: Callable[[Tokens], Result],
) -> Result:
    """Long rows are cut to about `units`, and tried again longer if that proves too short."""
    has_long_rows = rows.weight > (units + 1) * rows.size or rows.entries()[:, COUNT].max() > units
    if not (has_long_rows and runners.cuts.before and (runners.cuts.resumable or not frame.keep_end)):
        return _run_whole(runners, rows, request, frame, consume)
    parts, cut = shorten(rows, runners.cuts, units, frame.keep_end)
    needed = frame._replace(limit=frame.limit + (max(runners.letter_sizes) if frame.keep_end else 0))

    def copied(tokens: Tokens) -> Tokens:
        return _tokens(*join(tokens, needed, torch.int32, runners.schedule))

    def consume_if_enough(tokens: Tokens) -> tuple[np.ndarray, Any]:
        short = cut[tokens.ends.cpu().numpy()[cut] - tokens.starts.cpu().numpy()[cut] < needed.limit]
        return short, (copied if len(short) else consume)(tokens)

    short, first = _run_whole(runners, parts, request, needed, consume_if_enough)
    if not len(short):
        return first
    again = _run_cut(
        runners, rows_of_entries(rows.entries()[short], rows.owner), request, frame, 4 * units, copied
    )
    starts, ends, which = first.starts.clone(), first.ends.clone(), torch.from_numpy(short)
    starts[which], ends[which] = again.starts + len(first.ids), again.ends + len(first.ids)
    return consume(Tokens(torch.cat([first.ids, again.ids]), starts, ends, first.rows))


def collect(runners: Runners, source: Source, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
    """The rows in their template, end to end."""
    if isinstance(source, HostRows) and request.dropout:
        if not (packed := pack_rows(source)):
            raise BadText
        source = Text(*packed)  # Its slices know their place in the batch.
    collector = Collector(
        runners.schedule.device, dtype, len(source) if isinstance(source, Text) else source.size
    )

    def keeper(index: int, frame: Frame, opens: bool, share: float) -> Callable[[Tokens], None]:
        def keep(tokens: Tokens) -> None:
            ids, offsets = join(tokens, frame, dtype, runners.schedule)
            collector.add(index, Part(ids, offsets[: -1 if opens else 0], tokens.details, share))

        return keep

    if isinstance(source, Text):
        _run_slices(runners, source, request, frame, keeper)
    else:
        _run_chunks(runners, source, request, frame, keeper)
    return collector.finish()


def _run_slices(runners: Runners, text: Text, request: Request, frame: Frame, keeper: Keeper) -> None:
    slices, runner = list(slices_of(runners, text)), runners.text_runner(request)

    def run(k: int) -> None:
        runner.run(slices[k], request, keeper(k, frame, True, 1 / len(slices)))

    if not runners.schedule.tile:
        return threads.for_each(len(slices), run)
    for k in range(len(slices)):
        run(k)


def _run_chunks(runners: Runners, rows: HostRows, request: Request, frame: Frame, keeper: Keeper) -> None:
    weight, whole_rows = runners.chunk_weight, request.details or frame.limit < NO_LIMIT
    if not runners.schedule.tile:  # Small enough that each thread gets a few.
        weight = min(max(rows.weight // (2 * torch.get_num_threads()) + 1, _SMALLEST_CHUNK), weight)
    chunks = list(divide(rows, weight, None if whole_rows else lambda: runners.cuts))
    keeps = [
        keeper(k, _part_frame(runners, chunk, frame), chunk.opens, chunk.weight / rows.weight)
        for k, chunk in enumerate(chunks)
    ]
    if not runners.schedule.tile:
        return threads.for_each(len(chunks), lambda k: runners.run_chunk(chunks[k], request, keeps[k]))
    # Each chunk is packed into pinned memory while the device works on the one before.
    ready = [runners.upload(chunk) for chunk in chunks[:1]]
    for k, keep in enumerate(keeps):
        following = functools.partial(ready.extend, map(runners.upload, chunks[k + 1 : k + 2]))
        runners.text_runner(request).run(ready.pop(), request, keep, following)


def _part_frame(runners: Runners, chunk: Chunk, frame: Frame) -> Frame:
    """A part of a row gets only its own end of the template."""
    if chunk.opens and chunk.closes:
        return frame
    text = [slot.id for slot in frame.slots].index(FIRST_TEXT)
    slots = frame.slots[0 if chunk.opens else text : None if chunk.closes else text + 1]
    skip = 0 if chunk.opens else runners.letter_sizes[first_unit(chunk.rows, chunk.first) - ord("a")]
    return Frame(slots, skip=skip)
