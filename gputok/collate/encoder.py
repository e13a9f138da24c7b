"""Carries a plan out."""

from collections.abc import Iterator
from typing import Any

import torch

from gputok.backends import batches
from gputok.backends.cpu.building import compile_spec
from gputok.backends.devices import backend_for
from gputok.backends.interface import Backend
from gputok.backends.request import NO_LIMIT, Frame, Padding, Request, Tokens
from gputok.batch import Batch
from gputok.collate import operator, spans
from gputok.collate.extras import MASK_EXTRAS, add_mask_extras, add_token_extras
from gputok.collate.options import Plan
from gputok.collate.words import flatten_words, rows_of_words
from gputok.errors import InvalidTypeError, InvalidValueError, renumbering
from gputok.inputs.text import Text, TrustedText
from gputok.ragged import Ragged
from gputok.spec import FIRST_TEXT, Spec
from gputok.structures.tensors import CPU


class Encoder:
    """`device` is where results go, which is not where the kernels run if they cannot run there."""

    normalizes_on_host = False  # If so, every call gets its tokens from `tokens_of`.

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self.handle = operator.register(backend)
        self._moves = device != backend.device
        self._can_fail = backend.pipeline.model.can_fail

    def tables(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.backend.pipeline.tables()

    def tokens_of(self, backend: Backend, texts: Any, request: Request) -> Tokens:
        """The rows end to end, with no template."""
        return batches.encode_joined(backend, texts, request, Frame(), torch.int32).as_tokens()

    def ragged(self, texts: Any, pairs: Any, plan: Plan, generator: Any) -> Ragged:
        if plan.pair or plan.extras or plan.has_types:
            batch = self.batch(texts, pairs, plan, generator)
            mask, samples = batch.pop("attention_mask") != 0, batch.pop("overflow_to_sample_mapping", None)
            offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
            rows = Ragged(batch.pop("input_ids")[mask], offsets, **{k: v[mask] for k, v in batch.items()})
            rows.overflow_to_sample_mapping = samples
            return rows
        runner = self.backend.runner_for(texts)
        if plan.words or self.normalizes_on_host:
            tokens, _ = spans.fit(_all_tokens(self, runner, texts, plan, generator), plan)
            ids, offsets, _ = runner.collator.join(tokens, plan.frame, plan.dtype)
        else:
            request = _seeded(plan.request, generator)
            ids, offsets, _ = batches.encode_joined(runner, texts, request, plan.frame, plan.dtype)
        if runner is not self.backend:
            ids, offsets = self.backend.receive([ids, offsets])
        return Ragged(ids, offsets).to(self.device) if self._moves else Ragged(ids, offsets)

    def row(self, text: Any, plan: Plan, generator: Any) -> list[int]:
        """One text's ids. A short string takes less time than making tensors would, so it gets none."""
        request, frame, ids = plan.request, plan.frame, None
        if type(text) is str and not (
            plan.words or self._can_fail or request.is_aligned or self.normalizes_on_host
        ):
            ids = self.backend.runner_for([text]).encode_short(text, request.specials)
        if ids is None or len(ids) > frame.limit:
            return self.ragged([text], None, plan, generator).ids.tolist()
        row = []
        for slot in frame.slots:
            row += ids if slot.id == FIRST_TEXT else [slot.id]
        return row

    def batch(self, texts: Any, pairs: Any, plan: Plan, generator: Any) -> Batch:
        runner = self.backend
        if plan.pair or plan.words or "overflow_to_sample_mapping" in plan.extras or self.normalizes_on_host:
            runner = runner.runner_for(texts, pairs) if plan.pair else runner.runner_for(texts)
            batch = _fitted_batch(self, runner, texts, pairs, plan, generator)
        elif isinstance(texts, Text) and self._can_skip_sync(texts, plan):
            batch = self._batch_without_sync(texts, plan)
        else:
            runner = runner.runner_for(texts)
            with batches.encode(runner, texts, _seeded(plan.request, generator)) as tokens:
                batch = _padded(runner, plan, tokens)
        if plan.as_numpy:
            batch.raise_for_status()
            return Batch({name: tensor.numpy() for name, tensor in batch.to(CPU).items()})
        if runner is not self.backend:
            batch = Batch(zip(batch, self.backend.receive(list(batch.values()))))
        return batch.to(self.device) if self._moves else batch

    def _can_skip_sync(self, text: Text, plan: Plan) -> bool:
        """Whether the result's shape is known beforehand, and nothing else needs the host."""
        is_fixed = plan.padding == "max_length" and plan.budget != NO_LIMIT
        is_plain = (
            plan.request.sampling is None
            and not plan.request.replace_errors
            and MASK_EXTRAS.issuperset(plan.extras)
        )
        is_here = text.device == self.backend.device and not isinstance(text, TrustedText)
        if not (is_fixed and is_plain and is_here) or self._can_fail:
            return False
        return torch.compiler.is_compiling() or self.backend.prefers_no_sync(text)

    def _batch_without_sync(self, text: Text, plan: Plan) -> Batch:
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
    known = like.backend.compiled if like else None
    compiled = known if known and known.spec is spec else compile_spec(spec, known)
    return Encoder(backend_for(compiled, device), device)


def _fitted_batch(
    encoder: Encoder, backend: Backend, texts: Any, pairs: Any, plan: Plan, generator: Any
) -> Batch:
    """For pairs, words and windows, whose rows are cut to size once all tokens are known."""
    tokens = _all_tokens(encoder, backend, texts, plan, generator)
    if plan.pair:
        tokens = spans.side_by_side(tokens, _all_tokens(encoder, backend, pairs, plan, generator))
    tokens, samples = spans.fit(tokens, plan)
    batch = _padded(backend, plan, tokens)
    if "overflow_to_sample_mapping" in plan.extras:
        batch["overflow_to_sample_mapping"] = samples.to(plan.dtype)
    return batch


def _all_tokens(encoder: Encoder, backend: Backend, texts: Any, plan: Plan, generator: Any) -> Tokens:
    if not plan.words:
        return encoder.tokens_of(backend, texts, _seeded(plan.request, generator))
    words, bounds = flatten_words(rows_of_words(texts))
    with renumbering(lambda word: int(bounds.searchsorted(word, "right")) - 1):
        tokens = encoder.tokens_of(backend, words, _seeded(plan.request, generator))
    return spans.group_words(tokens, (bounds[1:] - bounds[:-1]).tolist())


def _padded(backend: Backend, plan: Plan, tokens: Tokens) -> Batch:
    if plan.padding == "max_length" and plan.budget != NO_LIMIT:
        longest = plan.width
    elif tokens.longest is not None and plan.padding != "do_not_pad":
        longest = min(tokens.longest, plan.frame.limit) + len(plan.frame.slots) - 1 if tokens.rows else 0
    else:
        total, longest = backend.collator.measure(tokens, plan.frame)
        if plan.padding == "do_not_pad" and total != longest * tokens.rows:
            raise InvalidValueError("padding=False needs rows of equal length. For others, use encode_batch.")
    if plan.padding == "max_length" and longest > plan.width:
        raise InvalidValueError(
            f"A row has {longest} tokens, more than max_length={plan.width}. Pass truncation=True."
        )
    width = longest if plan.padding == "do_not_pad" else _width(plan, longest)
    padding = Padding(width, plan.pad_id, plan.pad_left, plan.has_types, plan.dtype)
    matrix = backend.collator.pad(tokens, plan.frame, padding)
    batch = _basics(matrix.ids, matrix.mask, matrix.kinds, plan)
    if plan.extras and not MASK_EXTRAS.issuperset(plan.extras):
        add_token_extras(batch, tokens, width, plan, backend)
    return batch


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
    """Sampling takes one number from the generator, or from torch's global one."""
    if request.sampling is None:
        return request
    if not isinstance(generator, torch.Generator | None):
        raise InvalidTypeError(f"generator must be a torch.Generator, not {type(generator).__name__}.")
    seed = torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else CPU)
    return request._replace(seed=int(seed))
