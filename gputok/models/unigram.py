"""Unigram: the tokens with the greatest sum of scores, and the first found among equals.

    ▁un relat ed  (-21.5)   beats   ▁u n relate d  (-29.0)

tokenizers sums in float64 within a piece. sentencepiece carries one float32 sum along the whole
text, so near-ties depend on what came before. Its words are solved alone all the same, and the
few whose best path leads by less than rounding could make up are solved again, with the true sum.
"""

from typing import NamedTuple

import numpy as np

from gputok.models.model import BuiltModel, Scratch, Unknowns, build_unknowns, encoded_keys
from gputok.runtime.language import F64, U8, device, outlined, round_to_float32
from gputok.spec import UnigramModel
from gputok.stages import utf8
from gputok.stages.stream import Stream
from gputok.structures.char_table import CharTable, build_char_table, membership
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import table
from gputok.structures.trie import Trie, build_trie
from gputok.unicode.charset import CharSet

UNKNOWN_PENALTY = 10.0
RECENTRE_AT = 100_000.0  # sentencepiece subtracts the sum from itself beyond this.
# Below 2 ** 17, a float32 addition is off by 1/256 at most. That holds on either of two paths,
# both alone and in the running sum, so a lead is measured in steps of 1/64: one for each character.
MAX_SUM = 2.0**17
_LEAD_STEPS = 64.0
_FAR_AHEAD = 1 << 30


class Unigram(NamedTuple):
    trie: Trie
    openers: CharTable  # 1 for each character that some token starts with.
    scores: F64  # By id, then the score of an unknown character, then the greatest magnitude.
    unknowns: Unknowns
    unknown_score: int  # Its index in `scores`.
    running_float32: int

    @device
    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        return self.solve(stream.text, start, stop, scratch, base, 0.0)[0]

    @device
    def unknown_char_score(self) -> float:
        return self.scores[self.unknown_score]

    @device
    def stays_below_recentring(self, total: float, size: int) -> bool:
        """Whether no word of `size` bytes could take the running sum to where it is re-centred."""
        return abs(total) + size * self.scores[self.unknown_score + 1] < RECENTRE_AT

    @device
    def add(self, total: float, amount: float) -> float:
        return round_to_float32(total + amount) if self.running_float32 else total + amount

    @outlined
    def solve(
        self, text: U8, start: int, stop: int, scratch: Scratch, base: int, total: float
    ) -> tuple[int, float]:
        """The count of tokens, negative if another `total` could change them; and the sum after them.

        The cell of a byte describes the best path that ends with it: its sum (`scores`), its last
        token (`ids`), where that starts (`links`), and its lead over the next best (`ends`).
        """
        shift = base - start - 1
        for cell in range(base, base + stop - start):
            scratch.links[cell] = MISSING
        at, frontier, chars = start, start, 0
        while at < stop:
            if self.running_float32 and abs(total) > RECENTRE_AT:
                for cell in range(shift + at + 1, shift + frontier + 1):
                    scratch.scores[cell] = self.add(scratch.scores[cell], -total)
                total = 0.0
            code, size = utf8.decode(text, at)
            char_end, end, known = at + size, at, False
            node = self.trie.root(0) if self.openers.get(code) else MISSING
            if node == MISSING and frontier <= at:
                end, total = self.skip_unknowns(text, at, stop, total)
                offer(scratch, shift + end, at, self.unknowns.unk_id, total)
                at = end
                continue
            while end < stop and node != MISSING:
                node, token = self.trie.step(node, text[end])
                end += 1
                if token != MISSING:
                    offer(scratch, shift + end, at, token, self.add(total, self.scores[token]))
                    known, frontier = known or end == char_end, max(frontier, end)
            if not known:
                candidate = self.add(total, self.unknown_char_score())
                offer(scratch, shift + char_end, at, self.unknowns.unk_id, candidate)
            at, total, chars = char_end, scratch.scores[shift + char_end], chars + 1
        return self.best_path(text, start, stop, scratch, base, chars), total

    @device
    def best_path(self, text: U8, start: int, stop: int, scratch: Scratch, base: int, chars: int) -> int:
        """Reads the tokens from the filled cells of so many characters. The count is as `solve` gives it."""
        lead, first = _reverse_path(scratch, base - start - 1, start, stop)
        count = self.emit_path(text, start, first, scratch, base)
        return count if not self.running_float32 or lead > chars + 1 else -count

    @device
    def skip_unknowns(self, text: U8, at: int, stop: int, total: float) -> tuple[int, float]:
        """Characters that no token holds. Every path takes them alike, so they put no lead in doubt."""
        while at < stop:
            code, size = utf8.decode(text, at)
            if self.openers.get(code):
                break
            if self.running_float32 and abs(total) > RECENTRE_AT:
                total = 0.0
            at, total = at + size, self.add(total, self.unknown_char_score())
        return at, total

    @device
    def emit_path(self, text: U8, start: int, end: int, scratch: Scratch, base: int) -> int:
        """Unknown tokens in a row are one, which may itself be in the vocabulary.

        The result goes into the cells that held the path, but never gets ahead of the one being read.
        """
        shift, out = base - start - 1, base
        while end != MISSING:
            token, following = scratch.ids[shift + end], scratch.links[shift + end]
            if token != self.unknowns.unk_id:
                start, out = end, scratch.push(out, token, end)
            elif following == MISSING or scratch.ids[shift + following] != token:
                token = self.trie.exact(text, start, end)
                if token == MISSING or self.running_float32:
                    out = self.unknowns.emit(text, start, end, scratch, out, False)
                else:
                    out = scratch.push(out, token, end)
                start = end
            end = following
        return out - base


@device
def offer(scratch: Scratch, cell: int, start: int, token: int, total: float) -> None:
    """Keeps a path that ends in `token` if it is the best so far for its cell."""
    lead = _FAR_AHEAD
    if scratch.links[cell] != MISSING:
        lead = int(min(abs(total - scratch.scores[cell]) * _LEAD_STEPS, _FAR_AHEAD))
        if not total > scratch.scores[cell]:
            scratch.ends[cell] = min(scratch.ends[cell], lead)
            return
    scratch.scores[cell], scratch.ids[cell], scratch.links[cell], scratch.ends[cell] = (
        total,
        token,
        start,
        lead,
    )


@device
def _reverse_path(scratch: Scratch, shift: int, start: int, stop: int) -> tuple[int, int]:
    """Makes the best path's links point forward. Returns its least lead and its first end."""
    lead, following = _FAR_AHEAD, MISSING
    while stop > start:
        lead, previous = min(lead, scratch.ends[shift + stop]), scratch.links[shift + stop]
        scratch.links[shift + stop] = following
        following, stop = stop, previous
    return lead, following


def greatest_magnitude(model: UnigramModel) -> float:
    return max(
        abs(model.min_score - UNKNOWN_PENALTY), *(abs(model.scores[i]) for i in model.vocab.values()), 0
    )


def build_unigram(model: UnigramModel) -> BuiltModel:
    pieces = encoded_keys(model.vocab)
    unknown = model.min_score - UNKNOWN_PENALTY
    if model.running_float32:
        unknown = float(np.float32(unknown))
    tables = Unigram(
        trie=build_trie(pieces),
        openers=build_char_table(membership(CharSet.of({token[0] for token in model.vocab if token}))),
        scores=table([*model.scores, unknown, greatest_magnitude(model)], np.float64),
        unknowns=build_unknowns(model.unk_id, model.byte_ids),
        unknown_score=len(model.scores),
        running_float32=model.running_float32,
    )
    return BuiltModel(tables, pieces, can_fail=model.unk_id is None)
