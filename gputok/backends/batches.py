"""Takes a batch of texts, in whatever form, to tokens on any back end."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gputok.backends.interface import Backend, Source
from gputok.backends.request import NO_LIMIT, BadText, Frame, Joined, OriginsLag, Request, Tokens
from gputok.backends.truncation import encode_enough, encode_whole
from gputok.errors import InvalidValueError
from gputok.inputs import containers
from gputok.inputs.text import Text
from gputok.models.model import NO_UNKNOWN_TOKEN

Result = TypeVar("Result")


def encode(backend: Backend, texts: Any, request: Request) -> Tokens:
    """The tokens of every row, or at least as many as the request needs."""
    return _with_source(backend, texts, request, functools.partial(_encode, backend))


def encode_joined(backend: Backend, texts: Any, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
    """The rows in their template, end to end."""

    def run(source: Source, request: Request) -> Joined:
        if request.limit == NO_LIMIT and not (
            backend.fits_one_run(source, request) or backend.pipeline.model.can_fail
        ):
            return backend.encode_in_parts(source, request, frame, dtype)
        with _encode(backend, source, request) as tokens:
            return backend.collator.join(tokens, frame, dtype)

    return _with_source(backend, texts, request, run)


def _with_source(
    backend: Backend, texts: Any, request: Request, run: Callable[[Source, Request], Result]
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


def _source_of(backend: Backend, texts: Any, request: Request) -> Source:
    if request.sampling is not None and not isinstance(texts, Text):
        # Random numbers follow a piece's place in bytes, which strings do not tell.
        texts = Text.from_strings(texts, errors="replace" if request.replace_errors else "strict")
    return backend.source_of(texts) if isinstance(texts, Text) else backend.source_of_strings(texts)


def _encode(backend: Backend, source: Source, request: Request) -> Tokens:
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
