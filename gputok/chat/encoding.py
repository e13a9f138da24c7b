"""`apply_chat_template`, from rendering to labels."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gputok.batch import Batch
from gputok.chat.conversations import Rendered, Renderer, as_conversations, choose_template
from gputok.chat.guard import Guard
from gputok.chat.plain import plain
from gputok.collate.extras import labels_of
from gputok.collate.options import CALL_OPTIONS, Context, check_keywords
from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.formats.settings import ROLES
from gputok.inputs.text import Text, TrustedText

_OWN_KEYWORDS = "add_generation_prompt", "continue_final_message", "tools", "documents", "tokenize"


def apply_chat_template(
    call: Callable[..., Batch],
    context: Context,
    given: Any,
    template: str | None,
    tokenize: bool,
    continues: bool | str,
    sanitizes: bool,
    keywords: dict[str, Any],
) -> Batch | str | list[str]:
    conversations, is_single = as_conversations(plain(given))
    options = {name: value for name, value in keywords.items() if name in CALL_OPTIONS}
    variables = {name: plain(value) for name, value in keywords.items() if name not in CALL_OPTIONS}
    if continues and keywords["add_generation_prompt"]:
        raise InvalidValueError("Pass add_generation_prompt or continue_final_message, not both.")
    if keywords.get("return_assistant_tokens_mask"):
        raise InvalidTypeError('For return_assistant_tokens_mask, pass return_labels="assistant".')
    if not isinstance(template, str | None):
        raise InvalidTypeError(f"chat_template must be a string, not {type(template).__name__}.")
    tools = variables["tools"] or ()
    if not isinstance(tools, Sequence) or not all(isinstance(tool, dict) for tool in tools):
        raise InvalidTypeError(
            "Each tool must be a JSON schema. transformers.utils.get_json_schema makes one of a function."
        )
    template = choose_template(template, context.settings.chat_template, bool(tools))
    _check_spelling([name for name in variables if name not in template])

    spec, wants_spans = context.spec, tokenize and options.get("return_labels") == "assistant"
    guard = Guard([t.content for t in spec.added_tokens if t.special], (conversations, variables, template))
    roles = {role: token for role in ROLES if (token := getattr(context.settings, role))}
    roles |= context.settings.named_tokens or {}
    roles |= {role: variables.pop(role) for role in (*ROLES, *roles) if role in variables}
    if sanitizes and tokenize:
        conversations = plain(conversations, guard.hide)
        variables = {name: plain(value, guard.hide) for name, value in variables.items()}
    renderer = Renderer(template, roles | variables, guard, continues, wants_spans)
    rendered = [renderer(row, messages) for row, messages in enumerate(conversations)]
    texts = [guard.reveal(chat.text) for chat in rendered]
    if not tokenize:
        return texts[0] if is_single else texts

    # A normaliser could turn harmless text into a special token, so then only the template's count.
    normalizes_specials = spec.normalizers and any(t.special and t.normalized for t in spec.added_tokens)
    source: Any = texts
    if guard.was_needed or (sanitizes and normalizes_specials):
        packed = Text.from_strings(texts, errors=options.get("errors", "strict"))
        source = TrustedText(packed.data, packed.offsets)
        flags = [np.zeros(0, np.uint8), *(guard.trusted_bytes(chat.text) for chat in rendered)]
        source.trusted = torch.from_numpy(np.concatenate(flags))
    options = {
        "add_special_tokens": False,
        **options,
        "split_special_tokens": bool(options.get("split_special_tokens")),
    }
    return _with_assistant_labels(call, source, rendered, options) if wants_spans else call(source, **options)


def _check_spelling(unused: list[str]) -> None:
    """A keyword that the template never mentions, and that is nearly an option, is a slip."""
    for name in unused:
        if (
            difflib.get_close_matches(name, [*CALL_OPTIONS, *_OWN_KEYWORDS], 1, cutoff=0.85)
            and name not in _OWN_KEYWORDS
        ):
            check_keywords([name], [*CALL_OPTIONS, *_OWN_KEYWORDS])


def _with_assistant_labels(
    call: Callable[..., Batch], source: Any, rendered: Sequence[Rendered], options: dict[str, Any]
) -> Batch:
    """A token is learnt if any of it lies in one of the assistant's spans."""
    batch = call(
        source,
        **options
        | {
            "return_labels": False,
            "return_offsets_mapping": True,
            "return_sequence_ids": True,
            "return_tensors": "pt",
        },
    )
    offsets, texts = batch["offset_mapping"].long(), batch["sequence_ids"]
    width = max((len(chat.text) for chat in rendered), default=0) + 1  # Rows lie this far apart.
    spans = [
        (row * width + a, row * width + b)
        for row, chat in enumerate(rendered)
        for a, b in chat.assistant
        if a < b
    ]
    starts, ends = torch.tensor([*spans, (1 << 62, 1 << 62)], device=offsets.device).T.contiguous()
    rows = batch.get("overflow_to_sample_mapping", torch.arange(len(offsets), device=offsets.device))
    first, last = (offsets + width * rows.long()[:, None, None]).unbind(-1)
    first = torch.minimum(first, last - 1)  # A token of spaces may have been trimmed to nothing.
    said = starts[torch.searchsorted(ends, first.contiguous(), right=True)] < last
    batch["labels"] = labels_of(batch["input_ids"], said & (texts == 0))
    for option, key in (
        ("return_offsets_mapping", "offset_mapping"),
        ("return_sequence_ids", "sequence_ids"),
    ):
        if not options.get(option):
            del batch[key]
    if options.get("return_tensors") == "np":
        return Batch({name: tensor.cpu().numpy() for name, tensor in batch.items()})
    return batch
