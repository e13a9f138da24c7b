"""Reads the arguments of a call, and declines those whose result gputok might not match.

Nothing here raises an error of its own. A wrong call is declined, and the original then raises.
"""

from typing import Any, NamedTuple

import torch

from gputok.integrations.acceleration.report import Declined
from gputok.integrations.private_names import EncodeOptions, overridden_encoding_step


class Rows(NamedTuple):
    texts: list[str]
    pairs: list[str] | None
    is_batch: bool

    def characters(self) -> int:
        return sum(map(len, self.texts)) + sum(map(len, self.pairs or ()))

    def inputs(self) -> list[Any]:
        """As the backend's `encode_batch` takes them."""
        return self.texts if self.pairs is None else list(zip(self.texts, self.pairs))


class Call(NamedTuple):
    rows: Rows
    options: EncodeOptions
    # As the backend takes them: the keywords of `enable_truncation` and `enable_padding`.
    truncation: dict[str, Any] | None
    padding: dict[str, Any] | None
    columns: list[str]  # Those that have a value for each token, in transformers' order.


def read_rows(text: Any, text_pair: Any) -> Rows | None:
    """None unless they are strings, lists of strings or a list of pairs.

    The lists are copies, since the caller may change its own before it asks for `word_ids`.
    """
    if isinstance(text, str) and (text_pair is None or isinstance(text_pair, str)):
        return Rows([text], [text_pair] if text_pair else None, False)
    if _holds_only(text, str) and text_pair is None:
        return Rows(list(text), None, True)
    if _holds_only(text, str) and _holds_only(text_pair, str) and len(text) == len(text_pair):
        return Rows(list(text), list(text_pair), True)
    if text_pair is None and _holds_only(text, list | tuple) and set(map(len, text)) == {2}:
        texts, pairs = zip(*text)
        if _holds_only(texts, str) and _holds_only(pairs, str):
            return Rows(list(texts), list(pairs), True)
    return None


def _holds_only(values: Any, kind: Any) -> bool:
    return isinstance(values, list | tuple) and all(issubclass(t, kind) for t in set(map(type, values)))


def read_options(tokenizer: Any, keywords: dict[str, Any]) -> EncodeOptions:
    known = {name: value for name, value in keywords.items() if name in EncodeOptions._field_defaults}
    for name in keywords.keys() - known.keys():
        if keywords[name] is not None and keywords[name] is not False:
            raise Declined(f"gputok does not know the option {name}")
    if known.get("split_special_tokens") is None:
        known["split_special_tokens"] = tokenizer.split_special_tokens
    options = EncodeOptions(**known)
    switches = options.add_special_tokens, options.split_special_tokens, options.is_split_into_words
    if set(map(type, switches)) != {bool}:
        raise Declined("an option that should be True or False is neither")
    return options


def start_call(tokenizer: Any, rows: Rows, options: EncodeOptions) -> Call:
    if step := overridden_encoding_step(tokenizer):
        raise Declined(f"its class overrides {step}")
    if options.return_tensors is not None and torch.get_default_device().type != "cpu":
        raise Declined("torch's default device is not the CPU")
    configure_backend(tokenizer, options)
    # These are not read back from the backend, where another thread may have put its own by now.
    truncation, padding = _truncation(tokenizer, rows, options), _padding(tokenizer, options)
    return Call(rows, options, truncation, padding, columns_wanted(tokenizer, options))


def configure_backend(tokenizer: Any, options: EncodeOptions) -> Any:
    """Leaves a call's settings on the backend, as the original does, and returns the backend.

    gputok does not need them there, but they are saved with the tokenizer.
    """
    backend, splits = tokenizer.backend_tokenizer, options.split_special_tokens
    tokenizer.set_truncation_and_padding(
        padding_strategy=options.padding_strategy,
        truncation_strategy=options.truncation_strategy,
        max_length=options.max_length,
        stride=options.stride,
        pad_to_multiple_of=options.pad_to_multiple_of,
        padding_side=options.padding_side,
    )
    splits = tokenizer.split_special_tokens if splits is None else splits
    if backend.encode_special_tokens != splits:
        backend.encode_special_tokens = splits
    return backend


def _truncation(tokenizer: Any, rows: Rows, options: EncodeOptions) -> dict[str, Any] | None:
    if options.truncation_strategy == "do_not_truncate":
        return None
    is_pair = rows.pairs is not None
    template = tokenizer.backend_tokenizer.num_special_tokens_to_add(is_pair) * options.add_special_tokens
    if (options.max_length or 0) - template <= options.stride:
        raise Declined("max_length leaves no room for text")
    if is_pair and (options.stride or options.return_overflowing_tokens):
        raise Declined("it cuts pairs into windows")
    return {
        "max_length": options.max_length,
        "stride": options.stride,
        "strategy": options.truncation_strategy.value,
        "direction": tokenizer.truncation_side,
    }


def _padding(tokenizer: Any, options: EncodeOptions) -> dict[str, Any] | None:
    if options.padding_strategy == "do_not_pad":
        return None
    return {
        "length": options.max_length if options.padding_strategy == "max_length" else None,
        "direction": options.padding_side or tokenizer.padding_side,
        "pad_id": tokenizer.pad_token_id,
        "pad_token": tokenizer.pad_token,
        "pad_type_id": tokenizer.pad_token_type_id,
        "pad_to_multiple_of": options.pad_to_multiple_of,
    }


def columns_wanted(tokenizer: Any, options: EncodeOptions) -> list[str]:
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
