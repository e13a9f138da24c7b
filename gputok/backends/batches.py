"""Takes a batch of texts, in whatever form, to tokens on any back end.

Of each long row, it tokenizes only as much as truncation will keep.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gputok.backends.chunks import count_chars, shorten
from gputok.backends.interface import Backend, Input
from gputok.backends.request import NO_LIMIT, OFFSETS, BadText, Frame, Joined, OriginsLag, Request, Tokens
from gputok.errors import InvalidValueError
from gputok.inputs import containers
from gputok.inputs.rows import COUNT, HostRows
from gputok.inputs.text import Text
from gputok.models.model import NO_UNKNOWN_TOKEN
from gputok.spec import GraphemeCharsmap

Result = TypeVar("Result")


def encode(backend: Backend, texts: Any, request: Request) -> Tokens:
    """The tokens of every row, or at least as many as the request needs."""
    return _with_source(backend, texts, request, functools.partial(_encode, backend))


def encode_joined(backend: Backend, texts: Any, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
    """The rows in their template, end to end."""

    def run(source: Input, request: Request) -> Joined:
        if request.limit == NO_LIMIT and not (
            backend.fits_one_run(source, request) or backend.pipeline.model.can_fail
        ):
            return backend.encode_in_parts(source, request, frame, dtype)
        with _encode(backend, source, request) as tokens:
            return backend.collator.join(tokens, frame, dtype)

    return _with_source(backend, texts, request, run)


def _with_source(
    backend: Backend, texts: Any, request: Request, run: Callable[[Input, Request], Result]
) -> Result:
    """Reads the input. If it proves not to be Unicode, names the row, or mends it and tries again."""
    backend.check_process()
    if type(texts) is not list and containers.is_arrow(texts):
        texts = Text(*containers.arrow_buffers(texts))
    if not isinstance(texts, Text):
        texts = containers.as_list(texts)
    try:
        return run(_source_of(backend, texts, request), request)
    except OriginsLag:
        request = request._replace(may_cut=False)
    except BadText:
        rows = containers.byte_rows(texts.data, texts.offsets) if isinstance(texts, Text) else texts
        texts = containers.repaired(rows, request.replace_errors)
    return _with_source(backend, texts, request, run)


def _source_of(backend: Backend, texts: Any, request: Request) -> Input:
    if request.sampling is not None and not isinstance(texts, Text):
        # Random numbers follow a piece's place in bytes, which strings do not tell.
        texts = Text.from_strings(texts, errors="replace" if request.replace_errors else "strict")
    return backend.source_of(texts) if isinstance(texts, Text) else backend.source_of_strings(texts)


def _encode(backend: Backend, source: Input, request: Request) -> Tokens:
    if request.limit == NO_LIMIT:
        tokens = encode_whole(backend, source, request, Frame())
    else:
        tokens = encode_enough(backend, source, request)
    if backend.pipeline.model.can_fail:
        _refuse_missing_unknowns(tokens)
    return tokens


def _refuse_missing_unknowns(tokens: Tokens) -> None:
    """For a model that lacks its unknown token: raises where the reference would."""
    starts, ends = tokens.starts[: tokens.rows], tokens.ends[: tokens.rows]
    size = int(ends.max()) if tokens.rows else 0
    seen = torch.cat([starts.new_zeros(1), (tokens.ids[:size] == NO_UNKNOWN_TOKEN).cumsum(0)])
    failed = (seen[ends] > seen[starts]).nonzero()
    if len(failed):
        with tokens:
            raise InvalidValueError(
                "Row {row} has text outside the vocabulary, and the model has no unknown token.",
                row=int(failed[0]),
            )


_UNITS_PER_TOKEN = 6  # A first guess at the text that a truncated row needs; English has 4.3.


def encode_whole(backend: Backend, source: Input, request: Request, frame: Frame) -> Tokens:
    """Tokenizes everything. A large batch keeps only what `frame` asks for, as it goes."""
    if backend.fits_one_run(source, request):
        return backend.encode(source, request)
    return backend.encode_in_parts(source, request, frame, torch.int32).as_tokens()


def encode_enough(backend: Backend, source: Input, request: Request) -> Tokens:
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
