"""Tokenizes only as much of each long row as truncation will keep."""

import ctypes

import numpy as np
import torch

from gputok.backends.chunks import shorten
from gputok.backends.interface import Backend, Source
from gputok.backends.request import CHAR_END, CHAR_START, Frame, Request, Tokens
from gputok.inputs.rows import ADDRESS, COUNT, UTF8, WIDTH, HostRows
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
    """Locations are found by a token's index, so with them every token stays."""
    return Frame() if request.locates else Frame(limit=count, keep_end=request.keep_end)


def _can_cut(backend: Backend, request: Request) -> bool:
    cuts = backend.compiled.cuts
    if request.sampling is not None or not cuts.before:
        return False
    if not request.keep_end:
        return True
    # The end of a text cannot tell how many words came before it, nor by how much a charsmap's
    # alignment has slipped.
    slips = any(isinstance(step, GraphemeCharsmap) for step in backend.compiled.spec.normalizers)
    return bool(cuts.resumable) and not request.word_ids and not (request.offsets and slips)


def _encode_cut(backend: Backend, rows: HostRows, request: Request, units: int) -> Tokens:
    """Long rows are cut to about `units`, and tried again longer if that proves too short."""
    if rows.weight <= (units + 1) * rows.size and rows.entries()[:, COUNT].max() <= units:
        return encode_whole(backend, rows, request, _keeping(request, request.limit))
    parts, cut = shorten(rows, backend.compiled.cuts, units, request.keep_end)
    needed = request.limit + (max(backend.letter_sizes) if request.keep_end else 0)
    frame = _keeping(request, needed)
    tokens = encode_whole(backend, parts, request, frame)
    if tokens.locations is not None and request.keep_end:
        lengths = tokens.ends[: rows.size] - tokens.starts[: rows.size]
        skipped = torch.from_numpy(_chars_left_out(rows, parts, cut)).to(lengths.device)
        tokens.locations[:, CHAR_START : CHAR_END + 1] += skipped.repeat_interleave(lengths)[:, None]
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
    ids = torch.cat([tokens.ids, others.ids[: int(others.ends[: len(which)].max())]])
    if tokens.locations is None or others.locations is None:
        return Tokens(ids, starts, ends, tokens.rows)
    return Tokens(ids, starts, ends, tokens.rows, None, torch.cat([tokens.locations, others.locations]))


def _chars_left_out(rows: HostRows, parts: HostRows, cut: np.ndarray) -> np.ndarray:
    """For each row, the characters before the part that was kept."""
    whole = rows.entries()
    counts = whole[:, COUNT] - parts.entries()[:, COUNT]
    for row in cut[whole[cut, WIDTH] == UTF8]:
        data = np.frombuffer((ctypes.c_uint8 * counts[row]).from_address(int(whole[row, ADDRESS])), np.uint8)
        counts[row] = np.count_nonzero(data & 0xC0 != 0x80)
    return counts
