"""How a CPU thread encodes the pieces that its caches lack: many at a time.

    encode_all(stream, misses, count, scratch)

A merge waits for a lookup, which waits for memory, and the next merge waits for that. So BPE takes
all its pieces a merge at a time, and does each round's lookups in one loop, where they overlap.
"""

from typing import Any, NamedTuple

import torch

from gputok.backends.cpu.program import Program
from gputok.backends.cpu.windows import FAILED, WINDOW, merge_in_windows
from gputok.models.bpe import Bpe, ByteAlphabet
from gputok.models.merging import LANE_BITS, NO_MERGE, SHORT, gather_live, join_pair
from gputok.models.model import Scratch, new_scratch
from gputok.runtime.language import (
    I32,
    I64,
    LOCAL_INTS,
    U8,
    choose,
    device,
    least_of_64,
    load_word,
    low_bits,
    outlined,
    prefetch,
)
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING

MOST_MISSES = 64
# A miss: its piece, its cells in `scratch`, and the count of its tokens: 0 until it is encoded.
# Its TWIN is an earlier miss with the same text, or MISSING.
FROM, TO, BASE, COUNT, GAP, ENTRY, TWIN, MISS = range(8)
# A lookup: its pair, how far it has got in the tables, and the cell of `keys` that it is for.
_KEY, _PLACE, _CELL, _LOOKUP = range(4)
_NO_KEY = NO_MERGE << LANE_BITS


@device
def _take_from_twin(misses: I64, miss: int) -> None:
    """Shares the tokens of a miss's twin, unless they are provisional."""
    twin = misses[miss + TWIN]
    if twin != MISSING and misses[twin + COUNT] > 0:
        misses[miss + BASE], misses[miss + COUNT] = misses[twin + BASE], misses[twin + COUNT]


class OneByOne(NamedTuple):
    model: Any

    @outlined
    def encode_all(self, stream: Stream, misses: I64, count: int, scratch: Scratch) -> None:
        for miss in range(0, MISS * count, MISS):
            _take_from_twin(misses, miss)
            if misses[miss + COUNT] == 0:
                start, stop = misses[miss + FROM], misses[miss + TO]
                misses[miss + COUNT] = self.model.encode(stream, start, stop, scratch, misses[miss + BASE])


class Lockstep(NamedTuple):
    bpe: Bpe
    keys: I32  # [miss, LOCAL_INTS], as in `Merges.merge_short`; and so is `merged`.
    merged: I32
    alive: I64  # By miss.
    active: I32  # The misses that may still merge.
    wanted: I64  # [lookup, _LOOKUP]
    window: Scratch
    # Where each byte is a symbol: [byte, the byte before] holds their `rank << 32 | merged`, or 0 until
    # it is first needed. That spares a piece's first round, which has a third of its lookups.
    byte_pairs: I64
    has_byte_pairs: int

    @outlined
    def encode_all(self, stream: Stream, misses: I64, count: int, scratch: Scratch) -> None:
        active, lookups = self.begin(stream, misses, count, scratch)
        while active:
            self.answer(lookups)
            active, lookups = self.advance(misses, active, scratch)
        for number in range(count):
            miss = MISS * number
            if self.alive[number]:
                start, base = misses[miss + FROM], misses[miss + BASE]
                tokens = gather_live(scratch, base, self.alive[number])
                misses[miss + COUNT] = self.bpe.alphabet.finish(stream.text, start, scratch, base, tokens)
            _take_from_twin(misses, miss)

    @device
    def begin(self, stream: Stream, misses: I64, count: int, scratch: Scratch) -> tuple[int, int]:
        """Turns each piece into symbols, and asks for all its pairs. A long one is merged here and now."""
        bpe, text, active, lookups = self.bpe, stream.text, 0, 0
        for number in range(count):
            miss, self.alive[number] = MISS * number, 0
            start, stop, base = misses[miss + FROM], misses[miss + TO], misses[miss + BASE]
            if misses[miss + COUNT] or misses[miss + TWIN] != MISSING:
                continue
            token = bpe.unreachable.exact(text, start, stop)
            if token != MISSING:
                misses[miss + COUNT] = scratch.push(base, token, stop) - base
                continue
            symbols = bpe.alphabet.to_symbols(text, start, stop, scratch, base)
            if symbols > SHORT:
                misses[miss + COUNT] = self.encode_long(text, start, stop, scratch, base, symbols)
                continue
            row = LOCAL_INTS * number
            for k in range(LOCAL_INTS):
                self.keys[row + k] = _NO_KEY
            if self.has_byte_pairs and symbols == stop - start:
                self.recall_byte_pairs(text, start, symbols, scratch, base, row)
            else:
                for k in range(symbols - 1):
                    lookups = self.ask(lookups, scratch.ids[base + k], scratch.ids[base + k + 1], row + k)
            self.alive[number], self.active[active], active = low_bits(symbols), number, active + 1
        return active, lookups

    @device
    def recall_byte_pairs(
        self, text: U8, start: int, count: int, scratch: Scratch, base: int, row: int
    ) -> None:
        for k in range(count - 1):
            pair = load_word(text, start + k) & 0xFFFF
            if not self.byte_pairs[pair]:
                rank, token = self.bpe.merges.lookup_pair(scratch.ids[base + k], scratch.ids[base + k + 1])
                self.byte_pairs[pair] = rank << 32 | token
            result = self.byte_pairs[pair]
            self.keys[row + k], self.merged[row + k] = result >> 32 << LANE_BITS | k, result

    @outlined
    def encode_long(self, text: U8, start: int, stop: int, scratch: Scratch, base: int, symbols: int) -> int:
        bpe = self.bpe
        count = merge_in_windows(bpe.merges, self.window, scratch, base, symbols)
        if count == FAILED:
            bpe.alphabet.to_symbols(text, start, stop, scratch, base)
            count = bpe.merges.merge_long(scratch, base, symbols)
        return bpe.alphabet.finish(text, start, scratch, base, count)

    @device
    def ask(self, at: int, left: int, right: int, cell: int) -> int:
        self.wanted[at + _KEY], self.wanted[at + _CELL] = self.bpe.merges.key(left, right), cell
        return at + _LOOKUP

    @device
    def answer(self, lookups: int) -> None:
        """Each pass fetches what the next will read."""
        merges, wanted = self.bpe.merges, self.wanted
        for at in range(0, lookups, _LOOKUP):
            wanted[at + _PLACE] = slot = merges.pairs.slot_for(wanted[at + _KEY])
            prefetch(merges.pairs.slots, slot)
        for at in range(0, lookups, _LOOKUP):
            wanted[at + _PLACE] = pair = merges.pairs.index_in(wanted[at + _PLACE], wanted[at + _KEY])
            prefetch(merges.results, pair + 1)
        for at in range(0, lookups, _LOOKUP):
            cell = wanted[at + _CELL]
            rank, self.merged[cell] = merges.result(wanted[at + _PLACE])
            self.keys[cell] = rank << LANE_BITS | cell & LOCAL_INTS - 1

    @device
    def advance(self, misses: I64, active: int, scratch: Scratch) -> tuple[int, int]:
        """Makes one merge in each piece that has one, and asks for the pairs on either side."""
        going = lookups = 0
        for k in range(active):
            number = self.active[k]
            best = least_of_64(self.keys, LOCAL_INTS * number)
            self.active[going] = number << LANE_BITS | best & LOCAL_INTS - 1
            going += best < _NO_KEY
        for k in range(going):
            cell = self.active[k]
            number, at = cell >> LANE_BITS, cell & LOCAL_INTS - 1
            base, row, token = misses[MISS * number + BASE], cell - at, self.merged[cell]
            self.alive[number], previous, right, following = join_pair(
                scratch, base, self.alive[number], at, token
            )
            self.keys[cell] = self.keys[row + right] = _NO_KEY
            self.active[k], has_previous, has_following = number, previous >= 0, following <= SHORT
            asked = self.ask(lookups, scratch.ids[base + max(previous, 0)], token, row + previous)
            lookups = choose(has_previous, asked, lookups)
            asked = self.ask(lookups, token, scratch.ids[base + choose(has_following, following, 0)], cell)
            lookups = choose(has_following, asked, lookups)
        return going, lookups


def miss_encoder(program: Program, model: Any) -> OneByOne | Lockstep:
    if not isinstance(model, Bpe):
        return OneByOne(model)
    cells = MOST_MISSES * LOCAL_INTS
    keys, merged, active = (program.buffer(size, torch.int32) for size in (cells, cells, MOST_MISSES))
    alive, wanted = (program.buffer(size, torch.int64) for size in (MOST_MISSES, _LOOKUP * cells))
    window, by_bytes = new_scratch(program.buffer, WINDOW), _has_byte_symbols(model)
    byte_pairs = program.settings(1 << 16 if by_bytes else 1)
    return Lockstep(model, keys, merged, alive, active, wanted, window, byte_pairs, by_bytes)


def _has_byte_symbols(model: Bpe) -> bool:
    """Whether a byte has the same symbol wherever it stands in a piece."""
    if not isinstance(model.alphabet, ByteAlphabet):
        return False
    by_place = model.alphabet.ids.numpy().reshape(-1, 0x100)
    return bool((by_place == by_place[0]).all())
