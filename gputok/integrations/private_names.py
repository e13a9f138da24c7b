"""Everything private in transformers and tokenizers that the integrations lean on.

Other modules reach these names through the functions here. The exception is a method that they
override, which has to be spelled where it is defined; those are listed here. Each `check_` function
raises if the installed version differs, since carrying on could give wrong results silently.

`GputokTokenizer` also defines `_tokenizer`, which the token classification pipeline reads;
`_convert_id_to_token`, for `generate(stop_strings=)`; and `_encode_without_added_tokens`, for
`sanitize_control_tokens`. Tests run all three.
"""

import ctypes
import functools
import inspect
from collections.abc import Iterable, Sized
from types import ModuleType
from typing import NamedTuple

import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase, TokenizersBackend
from transformers.tokenization_utils_base import TruncationStrategy
from transformers.utils import PaddingStrategy

from gputok.collate.options import Side
from gputok.errors import UnsupportedError

# The base class calls these, and `GputokTokenizer` defines them.
_ADAPTER_METHODS = "_encode_plus", "_decode", "_add_tokens"
_ADAPTER_LOOK_UP = "_convert_token_to_id_with_added_voc"  # The base class calls it, but does not declare it.
# `_encode_plus` calls these. gputok's results are those of the methods as transformers defines them.
_ENCODING_STEPS = "set_truncation_and_padding", "_convert_encoding"
_DECODING_STEPS = ("_decode",)  # Likewise for `decode`.
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class EncodeOptions(NamedTuple):
    """The parameters of `TokenizersBackend._encode_plus` after the texts, with their defaults.

    Every way to encode ends in that method, so an accelerated tokenizer overrides it.
    """

    add_special_tokens: bool = True
    padding_strategy: PaddingStrategy = PaddingStrategy.DO_NOT_PAD
    truncation_strategy: TruncationStrategy = TruncationStrategy.DO_NOT_TRUNCATE
    max_length: int | None = None
    stride: int = 0
    is_split_into_words: bool = False
    pad_to_multiple_of: int | None = None
    padding_side: Side | None = None
    return_tensors: str | None = None
    return_token_type_ids: bool | None = None
    return_attention_mask: bool | None = None
    return_overflowing_tokens: bool = False
    return_special_tokens_mask: bool = False
    return_offsets_mapping: bool = False
    return_length: bool = False
    verbose: bool = True
    split_special_tokens: bool | None = None


def overridden_encoding_step(tokenizer: TokenizersBackend) -> str | None:
    return _first_overridden(tokenizer, _ENCODING_STEPS)


def overridden_decoding_step(tokenizer: TokenizersBackend) -> str | None:
    return _first_overridden(tokenizer, _DECODING_STEPS)


def _first_overridden(tokenizer: TokenizersBackend, steps: Iterable[str]) -> str | None:
    """The name of a step that this tokenizer, or its class, does in its own way."""
    for name in steps:
        if getattr(getattr(tokenizer, name), "__func__", None) is not getattr(TokenizersBackend, name):
            return name
    return None


def warn_if_too_long(tokenizer: TokenizersBackend, rows: Iterable[Sized], options: EncodeOptions) -> None:
    """Gives transformers' own warning about a row that is longer than `model_max_length`."""
    for row in rows:
        tokenizer._eventual_warn_about_too_long_sequence(row, options.max_length, options.verbose)


def cleans_up_spaces(tokenizer: TokenizersBackend, asked: bool | None) -> bool:
    """Whether `_decode` would pass its text through `clean_up_tokenization`."""
    if not (tokenizer.clean_up_tokenization_spaces if asked is None else asked):
        return False
    tokenizer._decode([], clean_up_tokenization_spaces=True)  # For its warning, if it will not.
    is_bpe = isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.BPE)
    return not is_bpe or getattr(tokenizer, _CLEANS_BPE, True)  # Before it had that flag, it always did.


def encode_marked_chat(tokenizer: PreTrainedTokenizerBase, chat: object) -> list[int]:
    """Only a transformers that marks chats has this function."""
    return transformers.utils.chat_template_utils.encode_marked_chat(tokenizer, chat)


def model_address(model: tokenizers.models.Model) -> int:
    """Where a tokenizers model lies in memory, which tells it from every other living model.

    `backend.model` makes a new Python object each time, so `is` cannot tell whether the model was
    replaced, and serialising a large one takes half a second. That object's first field points at
    the Rust model, which all such objects share. The pointer is only compared, never followed.
    """
    return ctypes.c_size_t.from_address(id(model) + object.__basicsize__).value


def _require(holds: bool, library: ModuleType, what: str) -> None:
    if not holds:
        raise UnsupportedError(
            f"gputok does not know {library.__name__} {library.__version__}: {what} has changed. "
            f"Upgrade gputok, or install an earlier {library.__name__}."
        )


def check_adapter_names() -> None:
    for name in _ADAPTER_METHODS:
        _require(hasattr(PreTrainedTokenizerBase, name), transformers, f"the method {name}")
    _require(hasattr(TokenizersBackend, _ADAPTER_LOOK_UP), transformers, f"the method {_ADAPTER_LOOK_UP}")


@functools.cache
def check_acceleration_names() -> None:
    others = "_encode_plus", "_eventual_warn_about_too_long_sequence"
    for name in (*others, *_ENCODING_STEPS, *_DECODING_STEPS):
        _require(hasattr(TokenizersBackend, name), transformers, f"the method {name}")
    parameters = inspect.signature(TokenizersBackend._encode_plus).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    expected = {"text_pair": None, **EncodeOptions._field_defaults}
    _require(defaults == expected, transformers, "the signature of _encode_plus")

    one, other = (tokenizers.Tokenizer(tokenizers.models.BPE()) for _ in range(2))
    _require(
        type(one.model).__basicsize__ > object.__basicsize__
        and model_address(one.model) == model_address(one.model) != model_address(other.model),
        tokenizers,
        "the layout of a model",
    )
