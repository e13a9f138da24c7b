"""A call's keywords, checked and turned into a plan."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

import torch

from gputok.backends.request import NO_LIMIT, Frame, Request
from gputok.errors import InvalidTypeError, InvalidValueError, UnsupportedError, check_choice, check_count
from gputok.formats.settings import Settings
from gputok.limits import MAX_ALPHA
from gputok.spec import FIRST_TEXT, SECOND_TEXT, BpeModel, Slot, Spec, UnigramModel
from gputok.stages.added import MATCH_SPECIAL, SPLIT_SPECIAL

Side: TypeAlias = Literal["right", "left"]


class TextOptions(TypedDict, total=False):
    """The keywords that say how a text is read, and which template it gets. See docs/interface.md."""

    add_special_tokens: bool
    add_bos: bool | None
    add_eos: bool | None
    split_special_tokens: bool | None
    errors: Literal["strict", "replace"]


class EncodingOptions(TextOptions, total=False):
    """The keywords of `encode`, `tokenize` and `count`."""

    max_length: int | None
    truncation: bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None
    truncation_side: Side | None
    is_split_into_words: bool
    dtype: torch.dtype
    dropout: float | None
    alpha: float | None
    generator: torch.Generator | None


class RaggedOptions(EncodingOptions, total=False):
    """The keywords of `encode_batch`."""

    return_offsets_mapping: bool
    return_word_ids: bool
    return_sequence_ids: bool
    return_special_tokens_mask: bool
    return_token_type_ids: bool | None
    return_overflowing_tokens: bool
    stride: int


class CallOptions(RaggedOptions, total=False):
    """The keywords of a call that pads."""

    padding: bool | Literal["longest", "max_length", "do_not_pad"]
    padding_side: Side | None
    pad_to_multiple_of: int | None
    return_tensors: Literal["pt", "np"]
    return_attention_mask: bool | None
    return_position_ids: bool
    return_length: bool
    return_labels: bool
    return_status: bool


# Their defaults.
ENCODING_OPTIONS: dict[str, Any] = {
    "add_special_tokens": True,
    "add_bos": None,
    "add_eos": None,
    "split_special_tokens": None,
    "max_length": None,
    "truncation": None,
    "truncation_side": None,
    "is_split_into_words": False,
    "dtype": torch.int64,
    "dropout": None,
    "alpha": None,
    "generator": None,
    "errors": "strict",
}
_EXTRAS = {
    "return_offsets_mapping": "offset_mapping",
    "return_word_ids": "word_ids",
    "return_sequence_ids": "sequence_ids",
    "return_special_tokens_mask": "special_tokens_mask",
    "return_position_ids": "position_ids",
    "return_length": "length",
    "return_labels": "labels",
    "return_overflowing_tokens": "overflow_to_sample_mapping",
}
CALL_OPTIONS: dict[str, Any] = ENCODING_OPTIONS | {
    "padding": True,
    "padding_side": None,
    "pad_to_multiple_of": None,
    "stride": 0,
    "return_tensors": "pt",
    "return_token_type_ids": None,
    "return_attention_mask": True,
    "return_status": False,
    **dict.fromkeys(_EXTRAS, False),
}
RAGGED_OPTIONS = {name: CALL_OPTIONS[name] for name in RaggedOptions.__annotations__}


class Plan(NamedTuple):
    request: Request
    frame: Frame
    dtype: torch.dtype
    pair: bool
    words: bool
    strategy: str
    budget: int  # Tokens of text that fit beside the template.
    stride: int
    padding: str  # "longest", "max_length" or "do_not_pad".
    width: int  # With "max_length".
    multiple: int
    pad_id: int
    pad_left: bool
    has_types: bool
    has_mask: bool
    extras: tuple[str, ...]
    has_windows: bool
    trims: tuple[bool, ...]  # As in `Templates`.
    as_numpy: bool
    returns_status: bool


class Context(NamedTuple):
    """What a plan depends on, other than the keywords."""

    spec: Spec
    settings: Settings
    bos_id: int | None
    eos_id: int | None
    pad_id: int


def check_keywords(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."
            raise InvalidTypeError(f"There is no option {name!r} here. {hint}")


def make_plan(context: Context, given: Mapping[str, Any], known: Mapping[str, Any], pair: bool) -> Plan:
    check_keywords(given, known)
    options, settings = {**CALL_OPTIONS, **given}, context.settings
    padding = options["padding"]
    check_choice("padding", padding, True, False, "longest", "max_length", "do_not_pad")
    padding = padding if isinstance(padding, str) else "longest" if padding else "do_not_pad"
    check_choice("dtype", options["dtype"], torch.int64, torch.int32)
    check_choice("return_tensors", options["return_tensors"], "pt", "np")
    check_choice("errors", options["errors"], "strict", "replace")
    if (labels := options["return_labels"]) in ("assistant", "last"):
        raise InvalidValueError(f'return_labels="{labels}" is for apply_chat_template. Here, pass True.')
    check_choice("return_labels", options["return_labels"], True, False, None)
    sides = [options[name] or getattr(settings, name) for name in ("padding_side", "truncation_side")]
    for name, side in zip(("padding_side", "truncation_side"), sides):
        check_choice(name, side, "right", "left")

    slots = _template(context, options, pair)
    strategy, budget, width = _lengths(options, settings, padding, slots, pair)
    extras = tuple(key for name, key in _EXTRAS.items() if options[name])
    is_simple = not pair and not options["is_split_into_words"] and not options["return_overflowing_tokens"]
    limit, keep_end = budget if is_simple else NO_LIMIT, sides[1] == "left"
    splits = _first_given(
        options["split_special_tokens"],
        settings.split_special_tokens,
        not context.spec.matches_special_tokens,
    )
    alpha = _alpha(context.spec, options["alpha"])
    request = Request(
        specials=SPLIT_SPECIAL if splits else MATCH_SPECIAL,
        limit=limit,
        keep_end=keep_end,
        offsets="offset_mapping" in extras,
        word_ids="word_ids" in extras,
        sampling=_dropout(context.spec, options["dropout"]) or alpha,
        replace_errors=options["errors"] == "replace",
    )
    return Plan(
        request=request,
        frame=Frame(slots, limit, keep_end),
        dtype=options["dtype"],
        pair=pair,
        words=bool(options["is_split_into_words"]),
        strategy=strategy,
        budget=budget,
        stride=_stride(options, budget),
        padding=padding,
        width=width,
        multiple=check_count("pad_to_multiple_of", _first_given(options["pad_to_multiple_of"], 1), least=1),
        pad_id=context.pad_id,
        pad_left=sides[0] == "left",
        has_types=bool(
            _first_given(options["return_token_type_ids"], known is CALL_OPTIONS and settings.uses_type_ids)
        ),
        has_mask=options["return_attention_mask"] is not False,
        extras=extras,
        has_windows=bool(options["return_overflowing_tokens"]),
        trims=context.spec.templates.trims,
        as_numpy=options["return_tensors"] == "np",
        returns_status=bool(options["return_status"]),
    )


def _first_given(*values: Any) -> Any:
    for value in values:
        if value is not None:
            return value
    return None


def _template(context: Context, options: dict[str, Any], pair: bool) -> tuple[Slot, ...]:
    templates = context.spec.templates
    slots = list(templates.pair if pair else templates.single)
    if pair and sorted(slot.id for slot in slots if slot.id < 0) != [SECOND_TEXT, FIRST_TEXT]:
        raise UnsupportedError("This tokenizer's template for pairs does not hold each text once.")
    if not options["add_special_tokens"]:
        slots = [slot for slot in slots if slot.id < 0]
    slots = _with_edge(slots, context.bos_id, options["add_bos"], "bos")
    return tuple(_with_edge(slots[::-1], context.eos_id, options["add_eos"], "eos")[::-1])


def _with_edge(slots: list[Slot], token: int | None, wanted: bool | None, role: str) -> list[Slot]:
    """Ensures or drops a token among those before the first text."""
    if wanted is None:
        return slots
    text = [slot.id < 0 for slot in slots].index(True)
    others = [slot for slot in slots[:text] if slot.id != token]
    if not wanted:
        return others + slots[text:]
    if token is None:
        raise InvalidValueError(f"add_{role}=True, but this tokenizer has no {role}_token. Assign one.")
    return slots if len(others) < text else [Slot(token, slots[0].type_id), *slots]


def _lengths(
    options: dict[str, Any], settings: Settings, padding: str, slots: tuple[Slot, ...], pair: bool
) -> tuple[str, int, int]:
    """The truncation strategy, the budget for text, and `max_length`."""
    truncation, longest = options["truncation"], options["max_length"]
    check_choice(
        "truncation",
        truncation,
        None,
        True,
        False,
        "longest_first",
        "only_first",
        "only_second",
        "do_not_truncate",
    )
    truncates = longest is not None if truncation is None else truncation not in (False, "do_not_truncate")
    if not truncates and padding != "max_length":
        return "longest_first", NO_LIMIT, 0
    longest = _first_given(longest, settings.model_max_length)
    if longest is None:
        needy = "truncation" if truncates else 'padding="max_length"'
        raise InvalidValueError(f"{needy} needs max_length, since this tokenizer has no model_max_length.")
    longest, added = check_count("max_length", longest), len(slots) - 1 - pair
    if longest < added:
        raise InvalidValueError(
            f"max_length={longest} is shorter than the template's {added} tokens. "
            "Raise it, or pass add_special_tokens=False."
        )
    if truncation == "only_second" and not pair:
        raise InvalidValueError('truncation="only_second" needs text_pair.')
    strategy = truncation if truncation in ("only_first", "only_second") else "longest_first"
    return strategy, longest - added if truncates else NO_LIMIT, longest


def _stride(options: dict[str, Any], budget: int) -> int:
    stride = check_count("stride", options["stride"])
    if (stride or options["return_overflowing_tokens"]) and stride >= budget:
        raise InvalidValueError(
            f"stride={stride} must be less than the {budget} tokens of text in a window. "
            "Lower stride or raise max_length."
        )
    return stride


def _dropout(spec: Spec, dropout: Any) -> float:
    if dropout is None:
        return float(getattr(spec.model, "dropout", None) or 0)
    if not isinstance(dropout, int | float) or not 0 <= dropout <= 1:
        raise InvalidValueError(f"dropout must be between 0 and 1, not {dropout!r}.")
    if dropout and not isinstance(spec.model, BpeModel):
        raise InvalidValueError("dropout skips merges, so it needs a BPE model. Unigram takes alpha.")
    return float(dropout)


def _alpha(spec: Spec, alpha: Any) -> float | None:
    if alpha is None:
        return None
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not 0 <= alpha <= MAX_ALPHA:
        raise InvalidValueError(f"alpha must be between 0 and {MAX_ALPHA:,}, not {alpha!r}.")
    if not isinstance(spec.model, UnigramModel):
        raise InvalidValueError(
            "alpha samples segmentations, so it needs a Unigram model. BPE takes dropout."
        )
    return float(alpha)
