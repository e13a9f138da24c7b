"""Stop strings for transformers' `generate`. It needs no import of transformers."""

from collections.abc import Iterable

import torch

from gputok.decoders.id_rows import id_rows
from gputok.decoders.stopping import encoded_stops
from gputok.errors import InvalidTypeError
from gputok.tokenizer import Tokenizer


class StopStrings:
    """Ends each row whose newest token completes a stop string, wherever the token boundaries fall.

        model.generate(**batch, stopping_criteria=[StopStrings(tok, ["\\nUser:", "</answer>"])])

    It keeps no state, so any number of calls can share one. It runs on the tokenizer's device, and never
    waits for that.
    """

    def __init__(self, tokenizer: Tokenizer, stop_strings: str | Iterable[str]) -> None:
        if not isinstance(tokenizer, Tokenizer):
            raise InvalidTypeError(
                f"StopStrings takes a gputok.Tokenizer, not {type(tokenizer).__name__}. "
                "Load one with gputok.Tokenizer.from_pretrained."
            )
        self._tokenizer, self._stops = tokenizer, encoded_stops(stop_strings)
        self.stop_strings = tuple(stop.decode() for stop in self._stops)
        self._finder = tokenizer._decoder.stop_finder(tokenizer._encoder.backend)
        # Each token that is part of a stop string has at least one of its bytes.
        self._window = max(self._finder.automaton(self._stops).longest, 1)

    def __call__(self, input_ids: torch.Tensor, scores: object = None, **kwargs: object) -> torch.Tensor:
        """A bool for each row of `[rows, length]` ids, on their device."""
        if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2:
            raise InvalidTypeError(f"Expected a [rows, length] tensor of ids, not {input_ids!r:.60}.")
        rows = id_rows(input_ids[:, -self._window :], None, self._finder.driver.device)
        return self._finder.last_token_stops(rows, self._stops).to(input_ids.device)

    def __reduce__(self) -> tuple[type["StopStrings"], tuple[Tokenizer, tuple[str, ...]]]:
        return type(self), (self._tokenizer, self.stop_strings)

    def __repr__(self) -> str:
        return f"StopStrings({list(self.stop_strings)!r})"
