"""Tokenizes only as much of each long row as truncation will keep."""

import torch

from gputok.backends.chunks import count_chars, shorten
from gputok.backends.interface import Backend, Source
from gputok.backends.request import OFFSETS, Frame, Request, Tokens
from gputok.inputs.rows import COUNT, HostRows
from gputok.spec import GraphemeCharsmap

_UNITS_PER_TOKEN = 6  # A first guess at the text that a truncated row needs; English has 4.3.


def encode_whole(backend: Backend, source: Source, request: Request, frame: Frame) -> Tokens:
    """Tokenizes everything. A large batch keeps only what `frame` asks for, as it goes."""
    if backend.fits_one_run(source, request):
        return backend.encode(source, request)
    return backend.encode_in_parts(source, request, frame, torch.int32).as_tokens()


def encode_enough(backend: Backend, source: Source, request: Request) -> Tokens:
    """At least `request.limit` tokens of each row that has so many."""
    if backend.fits_one_run(source, request):
        return backend.encode(source, request)
    if isinstance(source, HostRows) and _can_cut(backend, request):
        return _encode_cut(backend, source, request, _UNITS_PER_TOKEN * request.limit + 32)
    return encode_whole(backend, source, request, _keeping(request, request.limit))


def _keeping(request: Request, count: int) -> Frame:
    return Frame(limit=count, keep_end=request.keep_end)


def _can_cut(backend: Backend, request: Request) -> bool:
    cuts = backend.pipeline.cuts
    if request.sampling is not None or not cuts.before:
        return False
    if not request.keep_end:
        return True
    # The end of a text cannot tell how many words came before it, nor by how much a charsmap's
    # origins lag behind.
    lags = any(isinstance(step, GraphemeCharsmap) for step in backend.pipeline.spec.normalizers)
    return bool(cuts.resumable) and not request.word_ids and not (request.offsets and lags)


def _encode_cut(backend: Backend, rows: HostRows, request: Request, units: int) -> Tokens:
    """Long rows are cut to about `units`, and tried again longer if that proves too short."""
    if rows.weight <= (units + 1) * rows.size and rows.entries()[:, COUNT].max() <= units:
        return encode_whole(backend, rows, request, _keeping(request, request.limit))
    parts, cut = shorten(rows, backend.pipeline.cuts, units, request.keep_end)
    needed = request.limit + (max(backend.letter_sizes) if request.keep_end else 0)
    frame = _keeping(request, needed)
    tokens = encode_whole(backend, parts, request, frame)
    if request.offsets and request.keep_end:
        lengths = tokens.ends[: rows.size] - tokens.starts[: rows.size]
        left_out = rows.entries().copy()
        left_out[:, COUNT] -= parts.entries()[:, COUNT]
        shifts = torch.from_numpy(count_chars(left_out)).to(lengths.device).repeat_interleave(lengths)
        tokens.columns[OFFSETS][: len(shifts)] += shifts[:, None]
    short = cut[tokens.ends.cpu().numpy()[cut] - tokens.starts.cpu().numpy()[cut] < needed]
    if not len(short):
        return tokens
    with tokens:
        first = backend.collator.join(tokens, frame, torch.int32).as_tokens()
    with _encode_cut(backend, rows.with_entries(rows.entries()[short]), request, 4 * units) as again:
        return _with_rows(first, torch.from_numpy(short), again)


def _with_rows(tokens: Tokens, which: torch.Tensor, others: Tokens) -> Tokens:
    """A copy of `tokens` in which some rows are those of `others`."""
    starts, ends, shift = tokens.starts.clone(), tokens.ends.clone(), len(tokens.ids)
    starts[which], ends[which] = others.starts[: len(which)] + shift, others.ends[: len(which)] + shift
    size = int(others.ends[: len(which)].max())
    columns = {
        name: torch.cat([values, others.columns[name][:size]]) for name, values in tokens.columns.items()
    }
    return Tokens(torch.cat([tokens.ids, others.ids[:size]]), starts, ends, tokens.rows, None, columns)
