"""Samples a Unigram segmentation, with the distribution that sentencepiece gives for `nbest_size=-1`.

A path's chance is proportional to `exp(alpha * its score)`. Going forward, each place adds up the
weights of all paths that end there, and keeps one last token, chosen in proportion to its share.
Following those choices back from the end then draws a whole path with just that chance.

exp and log are written out in the four basic operations, so every device rounds them alike.
"""

from typing import NamedTuple

import torch

from gputok.models.bpe import Bpe
from gputok.models.dropout import BpeDropout
from gputok.models.model import Model, Scratch
from gputok.models.randomness import ONE, STRENGTH, first_state, scramble
from gputok.models.unigram import Unigram
from gputok.runtime.language import I64, U8, device, outlined, shift_right
from gputok.stages import utf8
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import Allocator

_NEGLIGIBLE = 32.0  # A weight smaller than another by exp(-32) is lost beside it.
_SQUARINGS = 7
_EXP_TERMS, _LOG_TERMS = 8, 9  # Enough for an error below 1e-8.


@device
def exp_of_minus(x: float) -> float:
    """For x from 0 to _NEGLIGIBLE: Taylor's series for a small fraction of x, squared again and again."""
    small, result = -x / (1 << _SQUARINGS), 1.0
    for k in range(_EXP_TERMS, 0, -1):
        result = 1.0 + result * small * (1.0 / k)
    for _ in range(_SQUARINGS):
        result *= result
    return result


@device
def log_of_one_plus(x: float) -> float:
    """For x from 0 to 1: twice the inverse hyperbolic tangent of x / (2 + x), by its series."""
    ratio, result = x / (2.0 + x), 0.0
    for k in range(_LOG_TERMS - 1, -1, -1):
        result = 1.0 / (2 * k + 1) + result * ratio * ratio
    return 2.0 * ratio * result


class UnigramSampler(NamedTuple):
    unigram: Unigram
    settings: I64

    @device
    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        shift = base - start - 1
        self.choose_tokens(
            stream.text, start, stop, scratch, shift, first_state(self.settings, stream, start)
        )
        following = MISSING
        while stop > start:  # Turns the chosen path's links forward, as `emit_path` wants them.
            previous, scratch.links[shift + stop] = scratch.links[shift + stop], following
            following, stop = stop, previous
        return self.unigram.emit_path(stream.text, start, following, scratch, base)

    @outlined
    def choose_tokens(self, text: U8, at: int, stop: int, scratch: Scratch, shift: int, seed: int) -> None:
        """Cell `shift + end` describes the paths that end at `end`.

        It holds the log of their total weight (`scores`), the chosen token (`ids`) and its start (`links`).
        """
        unigram, alpha, total = self.unigram, self.settings[STRENGTH] / ONE, 0.0
        for cell in range(shift + at + 1, shift + stop + 1):
            scratch.links[cell] = MISSING
        while at < stop:
            char_end, end, node, known = at + utf8.char_size(text[at]), at, unigram.trie.root(0), False
            while end < stop and node != MISSING:
                node, token = unigram.trie.step(node, text[end])
                end += 1
                if token != MISSING:
                    seed = _offer(
                        scratch, shift + end, at, token, total + alpha * unigram.scores[token], seed
                    )
                    known = known or end == char_end
            if not known:
                weight = total + alpha * unigram.unknown_char_score()
                seed = _offer(scratch, shift + char_end, at, unigram.unknowns.unk_id, weight, seed)
            at, total = char_end, scratch.scores[shift + char_end]


def sampler_of(model: Model, settings: torch.Tensor, buffer: Allocator, cells: int) -> Model:
    """The model that draws its tokens at random, for a scratch of so many cells."""
    if isinstance(model, Unigram):
        return UnigramSampler(model, settings)
    assert isinstance(model, Bpe)
    return BpeDropout(model, settings, buffer(2 * cells, torch.int64))


@device
def _offer(scratch: Scratch, cell: int, start: int, token: int, weight: float, seed: int) -> int:
    """Adds the paths that end in this token, whose log weight is given. Returns the generator's new state."""
    is_chosen, total = True, weight
    if scratch.links[cell] != MISSING:
        earlier, seed = scratch.scores[cell], scramble(seed)
        is_heavier = weight > earlier
        gap = weight - earlier if is_heavier else earlier - weight
        ratio = exp_of_minus(gap) if gap < _NEGLIGIBLE else 0.0  # Of the lighter weight to the heavier.
        total = (weight if is_heavier else earlier) + log_of_one_plus(ratio)
        is_chosen = shift_right(seed, 32) / ONE * (1.0 + ratio) < (1.0 if is_heavier else ratio)
    scratch.scores[cell] = total
    if is_chosen:
        scratch.ids[cell], scratch.links[cell] = token, start
    return seed
