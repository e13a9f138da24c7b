"""Encodes a batch of misses by BPE.

A merge waits for a lookup, which waits for memory, and the next merge waits for that. So BPE takes
all its pieces a merge at a time, and does each round's lookups in one loop, where they overlap.
Each piece has a row of cells for that. A longer one goes through it in windows: see windows.py.
"""

from typing import NamedTuple

import torch

from gputok.backends.cpu.misses import (
    BASE,
    COUNT,
    FROM,
    MISS,
    MOST_MISSES,
    SAME_AS,
    TO,
    MissEncoder,
    OneByOne,
    share_tokens,
)
from gputok.backends.cpu.windows import FAILED, WINDOW, merge_in_windows
from gputok.backends.program import Program
from gputok.models.bpe import Bpe, ByteAlphabet
from gputok.models.merging import LANE_BITS, NO_MERGE, SHORT
from gputok.models.model import BuiltModel, Scratch, Symbolizer, new_scratch
from gputok.models.ranked_pairs import RankedPairs
from gputok.runtime.language import (
    I32,
    I64,
    LOCAL_INTS,
    U8,
    device,
    highest_bit,
    least_of_64,
    load_word,
    low_bits,
    lowest_bit,
    outlined,
    prefetch,
    without_lowest_bit,
)
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING

# A lookup: its pair, its slot, and the cell of `keys` that it is for.
_KEY, _SLOT, _CELL, _LOOKUP = range(4)
# A piece's progress: its count of symbols, where its window starts among them, the tokens that it has
# so far, and where in the window the token that overlaps the last window must end.
_SYMBOLS, _AT, _DONE, _OVERLAP, _PROGRESS = range(5)
_NO_KEY, _LAST_CELL = NO_MERGE << LANE_BITS, LOCAL_INTS - 1
_MARGIN = 10  # Tokens that end so few symbols from a window's end are not kept.


class Lockstep(NamedTuple):
    bpe: Bpe
    symbolizer: Symbolizer
    pairs: RankedPairs
    tokens: I32  # [miss, LOCAL_INTS]: a token lies in the cell of its first symbol.
    keys: I32  # Likewise, as in `Merges.merge_short`; and so is the slot of each cell's pair.
    slots: I32
    alive: I64  # By miss: a bit for each cell that holds a token, and one for the window's end.
    progress: I32  # [miss, _PROGRESS]
    waiting: I32  # The misses that have a window to go.
    active: I32  # A cell in the row of each that may still merge within it.
    wanted: I64  # [lookup, _LOOKUP]
    window: Scratch
    # Where each byte is a symbol: [byte, the byte before] holds their `rank << 32 | slot`, or 0 until
    # it is first needed. That spares a window's first round, which has a third of its lookups.
    byte_pairs: I64
    has_byte_pairs: int

    @outlined
    def encode_all(self, stream: Stream, misses: I64, count: int, scratch: Scratch) -> None:
        text = stream.text
        waiting = self.begin(text, misses, count, scratch)
        while waiting:
            lookups = 0
            for k in range(waiting):
                self.active[k] = LOCAL_INTS * self.waiting[k]
                lookups = self.open_window(self.waiting[k], text, misses, scratch, lookups)
            active = waiting
            while active:
                self.answer(lookups)
                active, lookups = self.advance(active)
            unfinished = 0
            for k in range(waiting):
                number = self.waiting[unfinished] = self.waiting[k]
                unfinished += self.close_window(number, text, misses, scratch)
            waiting = unfinished
        for miss in range(0, MISS * count, MISS):
            share_tokens(misses, miss)

    @device
    def begin(self, text: U8, misses: I64, count: int, scratch: Scratch) -> int:
        """Turns each piece into symbols, and returns how many pieces wait to be merged."""
        waiting = 0
        for number in range(count):
            miss, state = MISS * number, _PROGRESS * number
            start, stop, base = misses[miss + FROM], misses[miss + TO], misses[miss + BASE]
            if misses[miss + COUNT] or misses[miss + SAME_AS] != MISSING:
                continue
            token = self.bpe.unreachable.exact(text, start, stop)
            if token != MISSING:
                misses[miss + COUNT] = scratch.push(base, token, stop) - base
            elif stop - start > WINDOW:
                misses[miss + COUNT] = self.encode_alone(text, start, stop, scratch, base)
            else:
                symbols = self.symbolizer.to_symbols(text, start, stop, scratch, base)
                self.progress[state + _SYMBOLS] = symbols
                self.progress[state + _AT] = self.progress[state + _DONE] = 0
                self.waiting[waiting] = number
                waiting += symbols > 0
        return waiting

    @device
    def open_window(self, number: int, text: U8, misses: I64, scratch: Scratch, lookups: int) -> int:
        """Fills a piece's row, and asks for all its pairs."""
        miss, row, at = MISS * number, LOCAL_INTS * number, self.progress[_PROGRESS * number + _AT]
        symbols, start = self.progress[_PROGRESS * number + _SYMBOLS], misses[miss + FROM]
        size, first = min(symbols - at, SHORT), misses[miss + BASE] + at
        end = scratch.ends[first - at + self.progress[_PROGRESS * number + _DONE] - 1] if at else start
        for k in range(LOCAL_INTS):
            self.keys[row + k] = _NO_KEY
        self.alive[number], self.tokens[row] = low_bits(size + 1), scratch.ids[first]
        for k in range(size - 1):
            left = scratch.ids[first + k]
            right = self.tokens[row + k + 1] = scratch.ids[first + k + 1]
            start, end = end, scratch.ends[first + k]
            if self.has_byte_pairs and scratch.ends[first + k + 1] == start + 2:
                result = self.byte_pair(load_word(text, start) & 0xFFFF, left, right)
                self.keys[row + k], self.slots[row + k] = ((result >> 32) << LANE_BITS) | k, result
            else:
                lookups = self.ask(lookups, left, right, row + k, True)
        return lookups

    @device
    def byte_pair(self, pair: int, left: int, right: int) -> int:
        if not self.byte_pairs[pair]:
            key = self.bpe.merges.key(left, right)
            slot = self.pairs.ranks.slot_for(key)
            self.byte_pairs[pair] = ((self.pairs.ranks.index_in(slot, key) & NO_MERGE) << 32) | slot
        return self.byte_pairs[pair]

    @device
    def ask(self, at: int, left: int, right: int, cell: int, is_pair: bool) -> int:
        """It is always written down, but the next writes over it unless the pair may be one that merges."""
        key = self.wanted[at + _KEY] = self.bpe.merges.key(left, right)
        self.wanted[at + _CELL] = cell
        return at + _LOOKUP * (self.pairs.may_hold(key) & is_pair)

    @device
    def answer(self, lookups: int) -> None:
        """The first pass fetches what the second will read."""
        ranks, wanted = self.pairs.ranks, self.wanted
        for at in range(0, lookups, _LOOKUP):
            wanted[at + _SLOT] = slot = ranks.slot_for(wanted[at + _KEY])
            prefetch(ranks.slots, slot)
        for at in range(0, lookups, _LOOKUP):
            cell, slot = wanted[at + _CELL], wanted[at + _SLOT]
            rank = ranks.index_in(slot, wanted[at + _KEY]) & NO_MERGE
            self.keys[cell], self.slots[cell] = (rank << LANE_BITS) | (cell & _LAST_CELL), slot

    @device
    def advance(self, active: int) -> tuple[int, int]:
        """Makes one merge in each row that has one, and asks for the pairs on either side."""
        going = lookups = 0
        for k in range(active):
            row = self.active[k] & -LOCAL_INTS
            best = least_of_64(self.keys, row)
            cell = self.active[going] = row | (best & _LAST_CELL)
            prefetch(self.pairs.merged, self.slots[cell] * (best < _NO_KEY))
            going += best < _NO_KEY
        for k in range(going):
            cell = self.active[k]
            number, row, at = cell >> LANE_BITS, cell & -LOCAL_INTS, cell & _LAST_CELL
            alive = self.alive[number]
            below, above = alive & ~(-1 << at), alive & (-2 << at)
            absorbed, beyond = lowest_bit(above), without_lowest_bit(above)
            previous, token = row + highest_bit(below | 1), self.pairs.merged[self.slots[cell]]
            left, right = self.tokens[previous], self.tokens[row + lowest_bit(beyond)]
            self.alive[number], self.tokens[cell] = alive ^ (1 << absorbed), token
            self.keys[previous] = self.keys[cell] = self.keys[row + absorbed] = _NO_KEY
            lookups = self.ask(lookups, left, token, previous, below != 0)
            lookups = self.ask(lookups, token, right, cell, without_lowest_bit(beyond) != 0)
        return going, lookups

    @device
    def close_window(self, number: int, text: U8, misses: I64, scratch: Scratch) -> bool:
        """Keeps the tokens that are certain, and returns whether the piece needs another window."""
        miss, state, row, bounds = MISS * number, _PROGRESS * number, LOCAL_INTS * number, self.alive[number]
        start, base, at = misses[miss + FROM], misses[miss + BASE], self.progress[state + _AT]
        agrees = at == 0 or lowest_bit(bounds & -2) == self.progress[state + _OVERLAP]
        goes_on = self.progress[state + _SYMBOLS] - at > SHORT
        if goes_on:
            bounds &= low_bits(SHORT - _MARGIN)
            overlap_end = highest_bit(bounds)
            bounds ^= 1 << overlap_end
            self.progress[state + _AT] = at + highest_bit(bounds)
            self.progress[state + _OVERLAP] = overlap_end - highest_bit(bounds)
        if not agrees or not bounds & -2:
            misses[miss + COUNT] = self.encode_alone(text, start, misses[miss + TO], scratch, base)
            return False
        out, cell, bounds = base + self.progress[state + _DONE], 0, bounds & -2
        while bounds:
            end, bounds = lowest_bit(bounds), without_lowest_bit(bounds)
            out, cell = scratch.push(out, self.tokens[row + cell], scratch.ends[base + at + end - 1]), end
        self.progress[state + _DONE] = out - base
        if not goes_on:
            misses[miss + COUNT] = self.bpe.alphabet.finish(text, start, scratch, base, out - base)
        return goes_on

    @outlined
    def encode_alone(self, text: U8, start: int, stop: int, scratch: Scratch, base: int) -> int:
        """For a very long piece, or one whose tokens are too long for a row's windows."""
        bpe, count, attempts = self.bpe, FAILED, 0
        while count == FAILED:
            count, attempts = self.symbolizer.to_symbols(text, start, stop, scratch, base), attempts + 1
            if count > WINDOW and attempts == 1:
                count = merge_in_windows(bpe.merges, self.window, scratch, base, count)
            elif count > 1:
                count = bpe.merges.merge_long(scratch, base, count)
        return bpe.alphabet.finish(text, start, scratch, base, count)


def miss_encoder(program: Program, built: BuiltModel) -> MissEncoder:
    model = built.tables
    if not isinstance(model, Bpe):
        return OneByOne(model)
    assert isinstance(built.ranked_pairs, RankedPairs)
    cells, by_bytes = MOST_MISSES * LOCAL_INTS, _has_byte_symbols(model)
    return Lockstep(
        bpe=model,
        pairs=built.ranked_pairs,
        symbolizer=built.whole_chars or model.alphabet,
        tokens=program.buffer(cells, torch.int32),
        keys=program.buffer(cells, torch.int32),
        slots=program.buffer(cells, torch.int32),
        alive=program.buffer(MOST_MISSES, torch.int64),
        progress=program.buffer(_PROGRESS * MOST_MISSES, torch.int32),
        waiting=program.buffer(MOST_MISSES, torch.int32),
        active=program.buffer(MOST_MISSES, torch.int32),
        wanted=program.buffer(_LOOKUP * (cells + 1), torch.int64),
        window=new_scratch(program.buffer, WINDOW),
        byte_pairs=program.settings(1 << 16 if by_bytes else 1),
        has_byte_pairs=by_bytes,
    )


def _has_byte_symbols(model: Bpe) -> bool:
    """Whether a byte has the same symbol wherever it stands in a piece."""
    if not isinstance(model.alphabet, ByteAlphabet):
        return False
    by_place = model.alphabet.ids.numpy().reshape(-1, 0x100)
    return bool((by_place == by_place[0]).all())
