"""vLLM's `--tokenizer-mode gputok`. vLLM finds `register` through the package's entry point."""

from typing import Any

from gputok.integrations.acceleration.api import accelerate

MODE = "gputok"


def register() -> None:
    """vLLM looks a mode up twice: for its tokenizer, and for the renderer of its prompts and chats."""
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers import TokenizerRegistry

    if MODE not in TokenizerRegistry.tokenizers:  # vLLM may load a plug-in more than once.
        TokenizerRegistry.register(MODE, __name__, AcceleratedTokenizerLoader.__name__)
        RENDERER_REGISTRY.register(MODE, *RENDERER_REGISTRY.renderers["hf"])


class AcceleratedTokenizerLoader:
    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        """The tokenizer of vLLM's `hf` mode, accelerated on the CPU: the GPU's memory is the model's."""
        from vllm.tokenizers import TokenizerRegistry

        options.setdefault("mistral_format", False)  # As vLLM does for its `hf` mode.
        return accelerate(TokenizerRegistry.load_tokenizer("hf", *arguments, **options), "cpu")
