"""A call of a transformers tokenizer: its texts, and what its options and attributes ask for."""

from collections.abc import Sequence
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from transformers import PreTrainedTokenizerBase

from gputok.collate.options import RaggedOptions, Side
from gputok.integrations.private_names import EncodeOptions

Row: TypeAlias = str | list[str]  # A text, or its words.


class Rows(NamedTuple):
    texts: list[Row]
    pairs: list[Row] | None
    is_batch: bool

    def characters(self) -> int:
        rows = self.texts + self.pairs if self.pairs else self.texts
        are_words = rows and not isinstance(rows[0], str)
        return sum(map(len, map("".join, rows) if are_words else rows))

    def inputs(self) -> Sequence[Row | tuple[Row, Row]]:
        """As `tokenizers.Tokenizer.encode_batch` takes them."""
        return self.texts if self.pairs is None else list(zip(self.texts, self.pairs))


def read_rows(text: Any, text_pair: Any, are_words: bool) -> Rows | None:
    """None unless they are one row, a list of rows or a list of pairs.

    The lists are copies, since the caller may change its own before it asks for `word_ids`.
    """

    def copied(rows: Any) -> list[Row] | None:
        if not are_words:
            return list(rows) if _holds_only(rows, str) else None
        is_right = _holds_only(rows, list | tuple) and all(_holds_only(row, str) for row in rows)
        return list(map(list, rows)) if is_right else None

    if (texts := copied([text])) and (text_pair is None or copied([text_pair])):
        return Rows(texts, copied([text_pair]) if text_pair else None, False)
    if text_pair is None and (texts := copied(text)) is not None:
        return Rows(texts, None, True)
    if text_pair is None and _holds_only(text, list | tuple) and set(map(len, text)) == {2}:
        text, text_pair = zip(*text)
    texts, pairs = copied(text), copied(text_pair)
    if texts is not None and pairs is not None and len(texts) == len(pairs):
        return Rows(texts, pairs, True)
    return None


def _holds_only(values: object, kind: type | UnionType) -> bool:
    return isinstance(values, list | tuple) and all(issubclass(t, kind) for t in set(map(type, values)))


class Truncating(NamedTuple):
    """The keywords of `tokenizers.Tokenizer.enable_truncation`."""

    max_length: int
    stride: int
    strategy: Literal["longest_first", "only_first", "only_second"]
    direction: Side


class Filling(NamedTuple):
    """The keywords of `tokenizers.Encoding.pad`."""

    direction: Side
    pad_id: int
    pad_type_id: int
    pad_token: str


class TokenizerCall(NamedTuple):
    rows: Rows
    options: EncodeOptions
    truncating: Truncating | None
    filling: Filling | None
    columns: list[str]  # Those that have a value for each token, in transformers' order.
    seed: int | None = None  # For a model that samples, so that the call can be repeated.

    def keywords(self) -> RaggedOptions:
        """For `encode_batch`, to give this call's rows."""
        options, cut = self.options, self.truncating
        keywords: RaggedOptions = {
            "add_special_tokens": options.add_special_tokens,
            "split_special_tokens": options.split_special_tokens,
            "is_split_into_words": options.is_split_into_words,
            "truncation": False,
        }
        if cut:
            keywords |= {"truncation": cut.strategy, "truncation_side": cut.direction}
            keywords |= {"max_length": cut.max_length}
        if cut and options.return_overflowing_tokens:
            keywords |= {"return_overflowing_tokens": True, "stride": cut.stride}
        if self.seed is not None:
            keywords["generator"] = torch.Generator().manual_seed(self.seed)
        return keywords

    def padded_length(self, lengths: list[int]) -> int:
        """Shorter rows are padded to this. Longer ones stay as they are."""
        if not self.filling:
            return 0
        is_fixed = self.options.padding_strategy == "max_length"
        length = (self.options.max_length or 0) if is_fixed else max(lengths, default=0)
        multiple = self.options.pad_to_multiple_of or 1
        return int(-(-length // multiple) * multiple)


def read_call(tokenizer: PreTrainedTokenizerBase, rows: Rows, options: EncodeOptions) -> TokenizerCall:
    truncating = filling = None
    if options.split_special_tokens is None:
        options = options._replace(split_special_tokens=tokenizer.split_special_tokens)
    if options.truncation_strategy != "do_not_truncate":
        strategy = options.truncation_strategy.value
        truncating = Truncating(options.max_length or 0, options.stride, strategy, tokenizer.truncation_side)
    if options.padding_strategy != "do_not_pad":
        side = options.padding_side or tokenizer.padding_side
        filling = Filling(side, tokenizer.pad_token_id, tokenizer.pad_token_type_id, tokenizer.pad_token)
    return TokenizerCall(rows, options, truncating, filling, columns_wanted(tokenizer, options))


def columns_wanted(tokenizer: PreTrainedTokenizerBase, options: EncodeOptions) -> list[str]:
    names, types, mask = ["input_ids"], options.return_token_type_ids, options.return_attention_mask
    if types or (types is None and "token_type_ids" in tokenizer.model_input_names):
        names.append("token_type_ids")
    if mask or (mask is None and "attention_mask" in tokenizer.model_input_names):
        names.append("attention_mask")
    if options.return_special_tokens_mask:
        names.append("special_tokens_mask")
    if options.return_offsets_mapping:
        names.append("offset_mapping")
    return names
