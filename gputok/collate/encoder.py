"""Carries a plan out."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from gputok.backends.devices import engine_for
from gputok.batch import Batch
from gputok.collate import operator, spans
from gputok.collate.extras import MASK_EXTRAS, add_mask_extras, add_token_extras
from gputok.collate.options import Plan
from gputok.compile.pipeline import compile_pipeline
from gputok.engine.engine import Engine
from gputok.engine.layout import Frame, join, layout_of, pad, row_offsets
from gputok.engine.request import NO_LIMIT, Request, Tokens
from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.inputs.text import Text, TrustedText
from gputok.ragged import Ragged
from gputok.runtime.schedule import CPU
from gputok.spec import Spec

_BLIND_WEIGHT = 1 << 22


class Encoder:
    """`device` is where results go, which is not where the kernels run if they cannot run there."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.engine, self.schedule, self.device = engine, engine.schedule, device
        self.handle = operator.register(engine)
        self.moves = device != engine.schedule.device
        self.can_fail = engine.pipeline.model.can_fail

    def tables(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.engine.pipeline.tables()

    def ragged(self, texts: Any, plan: Plan, generator: Any) -> Ragged:
        if plan.words:
            tokens, _ = spans.fit(self._tokens(texts, plan, generator), plan)
            ids, offsets = join(tokens, plan.frame, plan.dtype, self.schedule)
        else:
            ids, offsets, _ = self.engine.encode_joined(
                texts, _seeded(plan.request, generator), plan.frame, plan.dtype
            )
        return Ragged(ids, offsets).to(self.device) if self.moves else Ragged(ids, offsets)

    def batch(self, texts: Any, pairs: Any, plan: Plan, generator: Any) -> Batch:
        if plan.pair or plan.words or "overflow_to_sample_mapping" in plan.extras:
            tokens = self._tokens(texts, plan, generator)
            if plan.pair:
                tokens = spans.side_by_side(tokens, self._tokens(pairs, plan, generator))
            tokens, samples = spans.fit(tokens, plan)
            batch = self._padded(plan, tokens)
            if "overflow_to_sample_mapping" in plan.extras:
                batch["overflow_to_sample_mapping"] = samples.to(plan.dtype)
        elif isinstance(texts, Text) and self._can_run_blind(texts, plan):
            batch = self._blind(texts, plan)
        else:
            batch = self.engine.encode(texts, _seeded(plan.request, generator), partial(self._padded, plan))
        if plan.as_numpy:
            batch.raise_for_status()
            return Batch({name: tensor.numpy() for name, tensor in batch.to(CPU).items()})
        return batch.to(self.device) if self.moves else batch

    def _tokens(self, texts: Any, plan: Plan, generator: Any) -> Tokens:
        counts = None
        if plan.words:
            texts, counts = spans.flatten_words(texts)
        ids, offsets, details = self.engine.encode_joined(
            texts, _seeded(plan.request, generator), Frame(), torch.int32
        )
        tokens = Tokens(ids, offsets[:-1], offsets[1:], len(offsets) - 1, None, details)
        return tokens if counts is None else spans.group_words(tokens, counts)

    def _padded(self, plan: Plan, tokens: Tokens) -> Batch:
        layout = layout_of(tokens, plan.frame, tokens.rows, self.schedule)
        if plan.padding == "max_length" and plan.budget != NO_LIMIT:
            longest = plan.width
        elif tokens.longest is not None and plan.padding != "do_not_pad":
            longest = min(tokens.longest, plan.frame.limit) + len(plan.frame.slots) - 1 if tokens.rows else 0
        else:
            _, total, longest = row_offsets(layout, plan.frame, self.schedule)
            if plan.padding == "do_not_pad" and total != longest * tokens.rows:
                raise InvalidValueError(
                    "padding=False needs rows of equal length. For others, use encode_batch."
                )
        if plan.padding == "max_length" and longest > plan.width:
            raise InvalidValueError(
                f"A row has {longest} tokens, more than max_length={plan.width}. Pass truncation=True."
            )
        width = longest if plan.padding == "do_not_pad" else _width(plan, longest)
        matrix = pad(layout, width, plan.pad_id, plan.pad_left, plan.dtype, plan.has_types, self.schedule)
        batch = _basics(matrix.ids, matrix.mask, matrix.kinds, plan)
        if plan.extras and not MASK_EXTRAS.issuperset(plan.extras):
            add_token_extras(batch, tokens, matrix, plan, self.engine.spec.templates.trims, self.schedule)
        return batch

    def _can_run_blind(self, text: Text, plan: Plan) -> bool:
        """Unless it is being recorded, a call gains only on a GPU, and a large one has to go in slices."""
        is_fixed = plan.padding == "max_length" and plan.budget != NO_LIMIT
        is_plain = (
            not plan.request.dropout
            and not plan.request.replace_errors
            and MASK_EXTRAS.issuperset(plan.extras)
        )
        is_here = text.device == self.schedule.device and not isinstance(text, TrustedText)
        if not (is_fixed and is_plain and is_here) or self.can_fail:
            return False
        if torch.compiler.is_compiling() or (text.data.is_cuda and torch.cuda.is_current_stream_capturing()):
            return True
        return self.schedule.tile > 0 and len(text.data) + len(text) <= _BLIND_WEIGHT

    def _blind(self, text: Text, plan: Plan) -> Batch:
        slots = [value for slot in plan.frame.slots for value in slot]
        ids, mask, types, status = torch.ops.gputok.encode_padded(
            text.data,
            text.offsets,
            self.handle,
            plan.request.specials,
            slots,
            _width(plan, plan.width),
            plan.frame.limit,
            plan.frame.keep_end,
            plan.pad_id,
            plan.pad_left,
            plan.has_types,
            plan.dtype,
        )
        batch = _basics(ids, mask, types, plan)
        batch.status = status
        return batch


def encoder_for(spec: Spec, device: torch.device, like: Encoder | None = None) -> Encoder:
    """`like` is an encoder of the same model and pre-tokenizers, whose tables may be reused."""
    tables = like.engine.host_pipeline if like else None
    pipeline = tables if like and tables and like.engine.spec is spec else compile_pipeline(spec, like=tables)
    return Encoder(engine_for(spec, device, pipeline), device)


def _width(plan: Plan, longest: int) -> int:
    width = plan.width if plan.padding == "max_length" else longest
    return -(-width // plan.multiple) * plan.multiple


def _basics(ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor, plan: Plan) -> Batch:
    batch = Batch()
    batch["input_ids"] = ids
    if plan.has_types:
        batch["token_type_ids"] = types
    if plan.has_mask:
        batch["attention_mask"] = mask
    if plan.extras:
        add_mask_extras(batch, ids, mask, plan)
    return batch


def _seeded(request: Request, generator: Any) -> Request:
    """Dropout takes one number from the generator, or from torch's global one."""
    if not request.dropout:
        return request
    if not isinstance(generator, torch.Generator | None):
        raise InvalidTypeError(f"generator must be a torch.Generator, not {type(generator).__name__}.")
    seed = torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else CPU)
    return request._replace(seed=int(seed))
