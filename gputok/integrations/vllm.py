"""vLLM's `--tokenizer-mode gputok`. vLLM finds `register` through the package's entry point.

A mode chooses a tokenizer's class, the renderer of its chats and how both are loaded, and many models
have a mode of their own. Only vLLM knows which. So this mode becomes `auto` before vLLM reads it, and
the tokenizer that `auto` gives is then accelerated in place.
"""

import functools
from typing import Any, TypeVar

AnyTokenizer = TypeVar("AnyTokenizer")
MODE = "gputok"


def register() -> None:
    from vllm.config import ModelConfig
    from vllm.tokenizers import TokenizerRegistry
    from vllm.tokenizers.registry import cached_tokenizer_from_config

    if MODE in TokenizerRegistry.tokenizers:  # vLLM may load a plug-in more than once.
        return
    TokenizerRegistry.register(MODE, __name__, AcceleratedTokenizerLoader.__name__)
    resolve = ModelConfig.__post_init__  # This is where `auto` becomes the mode of the model's architecture.

    @functools.wraps(resolve)
    def resolve_and_accelerate(config: ModelConfig, *arguments: object, **keywords: object) -> None:
        is_ours = config.tokenizer_mode.lower() == MODE
        if is_ours:
            config.tokenizer_mode = "auto"
        resolve(config, *arguments, **keywords)
        if is_ours:  # The renderer will get the same object from vLLM's cache.
            _accelerated(cached_tokenizer_from_config(config))

    ModelConfig.__post_init__ = resolve_and_accelerate


class AcceleratedTokenizerLoader:
    """For `get_tokenizer(name, tokenizer_mode="gputok")`, which has no model's config."""

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> object:
        from vllm.tokenizers import get_tokenizer

        return _accelerated(get_tokenizer(*arguments, **options, tokenizer_mode="auto"))


def _accelerated(tokenizer: AnyTokenizer) -> AnyTokenizer:
    """On the CPU, since the GPU's memory is the model's. Every vLLM process imports this module."""
    from transformers import PreTrainedTokenizerBase

    from gputok.integrations.acceleration.api import accelerate
    from gputok.integrations.acceleration.report import log_fallback

    if isinstance(tokenizer, PreTrainedTokenizerBase):
        accelerate(tokenizer, "cpu")
    elif tokenizer is not None:  # None is for --skip-tokenizer-init.
        log_fallback(tokenizer, "it is not a transformers tokenizer")
    return tokenizer
