"""Carries a plan out: tokenizes, fits the rows to their length, and has them laid out."""

from collections.abc import Iterator
from typing import Any

import torch

from gputok.backends import batches
from gputok.backends.building import compile_spec
from gputok.backends.devices import backend_for, collator_for, usable
from gputok.backends.interface import Backend
from gputok.backends.request import NO_LIMIT, Frame, Padding, Request, Tokens
from gputok.batch import Batch
from gputok.collate import operator
from gputok.collate.fitting import fit, flatten_words, group_words, rows_of_words, side_by_side
from gputok.collate.layouts import (
    MASK_EXTRAS,
    Deliver,
    FittedRows,
    batch_of,
    needs_sequences,
    padded_width,
    ragged_of,
)
from gputok.collate.options import Plan
from gputok.compile.schedule import Mode
from gputok.errors import InvalidTypeError, renumbering
from gputok.inputs.text import Text, Texts, TrustedText
from gputok.ragged import Ragged
from gputok.spec import FIRST_TEXT, Spec
from gputok.structures.tensors import CPU

Generator = torch.Generator | None


class Encoder:
    """`device` is where results go, which is not where the kernels run if they cannot run there."""

    prepares_on_host = False  # If so, every call gets its tokens from `tokens_of`.

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self.handle = operator.register(backend)
        self._moves = device != backend.device
        self._can_fail = backend.pipeline.model.can_fail

    def tables(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.backend.schedule(Mode()).tables()

    def tokens_of(self, backend: Backend, texts: Any, request: Request) -> Tokens:
        """The rows end to end, with no template."""
        return batches.encode_joined(backend, texts, request, Frame(), torch.int32).as_tokens()

    def ragged(self, texts: Texts, pairs: Texts | None, plan: Plan, generator: Generator) -> Ragged:
        if self._needs_fitting(plan) or plan.has_types or (plan.extras and needs_sequences(plan)):
            return self.fitted(texts, pairs, plan, generator).joined()
        runner = self.backend.runner_for(texts, request=plan.request)
        joined = batches.encode_joined(
            runner, texts, _seeded(plan.request, generator), plan.frame, plan.dtype
        )
        return ragged_of(joined, plan, self._delivery_from(runner))

    def batch(self, texts: Texts, pairs: Texts | None, plan: Plan, generator: Generator) -> Batch:
        if self._needs_fitting(plan):
            return self.fitted(texts, pairs, plan, generator).padded()
        if isinstance(texts, Text) and self._can_skip_sync(texts, plan):
            return self._batch_without_sync(texts, plan)
        runner = self.backend.runner_for(texts, request=plan.request)
        with batches.encode(runner, texts, _seeded(plan.request, generator)) as tokens:
            return FittedRows(tokens, plan, runner.collator, self._delivery_from(runner)).padded()

    def row(self, text: Any, plan: Plan, generator: Generator) -> list[int]:
        """One text's ids. A short string takes less time than making tensors would, so it gets none."""
        request, frame, ids = plan.request, plan.frame, None
        if (
            type(text) is str
            and not (plan.words or self._can_fail or self.prepares_on_host)
            and request.sampling is None
        ):
            ids = self.backend.runner_for([text]).encode_short(text, request.specials)
        if ids is None or len(ids) > frame.limit:
            return self.ragged([text], None, plan, generator).ids.tolist()
        row = []
        for slot in frame.slots:
            row += ids if slot.id == FIRST_TEXT else [slot.id]
        return row

    def fitted(self, texts: Texts, pairs: Texts | None, plan: Plan, generator: Generator) -> FittedRows:
        """Rows that are cut to size once all their tokens are known. They can be laid out many times."""
        sides = (texts, pairs)[: 1 + plan.pair]
        runner = self.backend.runner_for(*sides, request=plan.request)
        tokens = [self._all_tokens(runner, side, plan, generator) for side in sides]
        fitted, samples = fit(side_by_side(*tokens) if plan.pair else tokens[0], plan)
        return FittedRows(fitted, plan, runner.collator, self._delivery_from(runner), samples)

    def fitted_from(self, rows: Ragged, plan: Plan) -> FittedRows:
        """The same, for whole rows with no template that are tokenized already. Their columns come along."""
        collator = collator_for(rows.device)
        rows = rows.to(collator.device)
        tokens = Tokens(
            rows.ids.contiguous(),
            rows.offsets[:-1].long(),
            rows.offsets[1:].long(),
            len(rows),
            None,
            rows.columns,
        )
        fitted, samples = fit(tokens, plan)
        return FittedRows(
            fitted, plan, collator, None if collator.device == self.device else self._move, samples
        )

    def _needs_fitting(self, plan: Plan) -> bool:
        return plan.pair or plan.words or plan.has_windows or self.prepares_on_host

    def _all_tokens(self, backend: Backend, texts: Texts | None, plan: Plan, generator: Generator) -> Tokens:
        request = _seeded(plan.request, generator)
        if not plan.words:
            return self.tokens_of(backend, texts, request)
        words, bounds = flatten_words(rows_of_words(texts))
        with renumbering(lambda word: int(bounds.searchsorted(word, "right")) - 1):
            tokens = self.tokens_of(backend, words, request._replace(word_ids=False))
        return group_words(tokens, bounds, request.word_ids)

    def _delivery_from(self, runner: Backend) -> Deliver | None:
        return self._move if self._moves else None if runner is self.backend else self.backend.receive

    def _move(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.to(self.device) for tensor in tensors]

    def _can_skip_sync(self, text: Text, plan: Plan) -> bool:
        """Whether the result's shape is known beforehand, and nothing else needs the host."""
        is_fixed = plan.padding == "max_length" and plan.budget != NO_LIMIT
        is_plain = (
            plan.request.sampling is None
            and not plan.request.replace_errors
            and MASK_EXTRAS.issuperset(plan.extras)
        )
        is_here = text.device == self.backend.device and not isinstance(text, TrustedText)
        if not (is_fixed and is_plain and is_here) or self._can_fail or plan.as_numpy:
            return False
        return torch.compiler.is_compiling() or self.backend.prefers_no_sync(text)

    def _batch_without_sync(self, text: Text, plan: Plan) -> Batch:
        padding = Padding(
            padded_width(plan, plan.width), plan.pad_id, plan.pad_left, plan.has_types, plan.dtype
        )
        matrix, status = operator.encode_padded(
            self.backend, self.handle, text, plan.request.specials, plan.frame, padding, plan.returns_status
        )
        batch = batch_of(matrix, plan)
        batch.status = status
        return batch.to(self.device) if self._moves else batch


def encoder_for(spec: Spec, device: torch.device, like: Encoder | None = None) -> Encoder:
    """`like` is an encoder of the same model and pre-tokenizers, whose tables may be reused."""
    known = like.backend.pipeline if like else None
    pipeline = known if known and known.spec is spec else compile_spec(spec, known)
    return Encoder(backend_for(pipeline, device), usable(device))


def _seeded(request: Request, generator: Generator) -> Request:
    """Sampling takes one number from the generator, or from torch's global one."""
    if request.sampling is None:
        return request
    if not isinstance(generator, torch.Generator | None):
        raise InvalidTypeError(f"generator must be a torch.Generator, not {type(generator).__name__}.")
    seed = torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else CPU)
    return request._replace(seed=int(seed))
