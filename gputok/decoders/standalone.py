"""A decoder with no vocabulary."""

from collections.abc import Iterable, Mapping
from typing import Any

from gputok.decoders.chains import StepChain, decode_strings
from gputok.errors import InvalidTypeError
from gputok.formats import hf_steps
from gputok.formats.checks import naming, parse_json
from gputok.spec import DecoderStep


class Decoder:
    """Turns token strings into text, as one of tokenizers' decoders does.

    `config` is the "decoder" of a `tokenizer.json`, or a tokenizers decoder. None joins with spaces.

        Decoder({"type": "WordPiece", "prefix": "##", "cleanup": True}).decode(["un", "##do", "!"])  # "undo!"
    """

    def __init__(self, config: Any) -> None:
        with naming("The decoder"):
            if type(config).__module__.partition(".")[0] == "tokenizers" and hasattr(config, "decode"):
                config = parse_json(state) if isinstance(state := config.__getstate__(), bytes) else config
            if not isinstance(config, Mapping | None):
                raise InvalidTypeError(
                    f'Expected the dict under "decoder" in a tokenizer.json, not {type(config).__name__}.'
                )
            nodes = hf_steps.components(None if config is None else dict(config), "decoders")
            steps = [DecoderStep("spaced")] if config is None else list(map(hf_steps.decoder_step, nodes))
            self._chain = StepChain(steps)

    def decode(self, tokens: Iterable[str], errors: str = "replace") -> str:
        """With `errors="strict"`, tokens that stop inside a character raise."""
        if isinstance(tokens, str):
            raise InvalidTypeError("Expected a list of token strings, not one string.")
        return decode_strings(self._chain, tokens, errors)

    def __repr__(self) -> str:
        return f"Decoder({', '.join(step.name for step in self._chain.chain)})"
