"""Unigram for long pieces: a warp to a piece, and a lane to a character.

Most of Unigram's time goes in waiting for the trie, and each character's walk through it needs no
other's. So the lanes first list the tokens that start at 32 characters, all at once:

    lane      0        1      2
    tokens    u, un    n      r, re, relat

The sums must then be added from left to right, as the reference rounds them. The warp goes through
the characters in turn, with a lane for each of their tokens.
"""

from typing import NamedTuple

from gputok.backends.cuda.long_pieces import NO_CELLS, Arena
from gputok.backends.cuda.queues import Queues
from gputok.backends.cuda.slots import EMPTY, Slots
from gputok.backends.cuda.state import ARENA_USED, SIZE_CLASSES
from gputok.backends.cuda.tiles import next_edge
from gputok.models.model import Scratch
from gputok.models.unigram import Unigram, offer
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import F64, I32, U8, count_bits, device, int32
from gputok.runtime.warp import WARP, ballot, shared_f64, shared_i32, shuffle, warp_barrier
from gputok.stages import utf8
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING

_ROW = 17  # The most tokens from one character. An odd number spreads the lanes over the banks.
_CELLS, _PLACES = WARP * _ROW, 2 * WARP
_GAVE_UP = -1


class Lattice(NamedTuple):
    """The tokens that start at some characters, in shared memory."""

    places: I32  # Where the characters are.
    tokens: I32  # [lane, _ROW], and so are `ends` and `scores`.
    ends: I32
    scores: F64

    @device
    def list_chars(self, text: U8, at: int, stop: int, lane: int) -> tuple[int, int]:
        """Lists up to 32 characters from `at` on. Returns their number, and where to go on from."""
        count = 0
        while count <= WARP and at < stop:
            is_char = at + lane < stop and not utf8.is_continuation(text[at + lane])
            chars = ballot(is_char)
            if is_char:
                self.places[count + count_bits(chars & ~(-1 << lane))] = at + lane
            count, at = count + count_bits(chars), at + WARP
        if lane == 0 and count <= WARP:
            self.places[WARP] = stop
        warp_barrier()
        return min(count, WARP), self.places[WARP]

    @device
    def list_tokens(self, model: Unigram, text: U8, at: int, stop: int, row: int) -> int:
        """Returns how many start at `at`, which may be more than a row holds."""
        char_end, node, count, known = int32(at + utf8.char_size(text[at])), model.trie.root(0), 0, False
        while at < stop and node != MISSING:
            node, token = model.trie.step(node, text[at])
            at = int32(at + 1)
            if token != MISSING:
                self.note(row, count, token, at)
                count, known = int32(count + 1), known or at == char_end
        for cell in range(row, row + min(count, _ROW)):
            self.scores[cell] = model.scores[self.tokens[cell]]
        if not known:
            self.scores[self.note(row, count, model.unknowns.unk_id, char_end)] = model.unknown_char_score()
        return count + (not known)

    @device
    def note(self, row: int, count: int, token: int, end: int) -> int:
        cell = int32(row + min(count, _ROW - 1))
        self.tokens[cell], self.ends[cell] = token, end
        return cell

    @device
    def find_paths(
        self, model: Unigram, text: U8, start: int, stop: int, scratch: Scratch, base: int, lane: int
    ) -> int:
        """Fills the cells as `Unigram.solve` does. Returns the number of characters, or _GAVE_UP."""
        if model.running_float32 and not model.stays_below_recentring(0.0, stop - start):
            return _GAVE_UP
        for cell in range(base + lane, base + stop - start, WARP):
            scratch.links[cell] = MISSING
        at, shift, chars = start, base - start - 1, 0
        while at < stop:
            listed, at = self.list_chars(text, at, stop, lane)
            count = (
                self.list_tokens(model, text, self.places[lane], stop, _ROW * lane) if lane < listed else 0
            )
            warp_barrier()
            if ballot(count > _ROW):
                return _GAVE_UP
            for char in range(listed):
                first, cell = self.places[char], int32(_ROW * char + lane)
                if lane < shuffle(count, char):
                    total = scratch.scores[shift + first] if first > start else 0.0
                    total = model.add(total, self.scores[cell])
                    offer(scratch, shift + self.ends[cell], first, self.tokens[cell], total)
                warp_barrier()
            chars += listed
        return chars


@Kernel
def encode_lattices(
    item: int,
    model: Unigram,
    stream: Stream,
    slots: Slots,
    queues: Queues,
    has_edge: U8,
    arena: Arena,
    warps: int,
) -> None:
    """A block is one warp. They take turns at the pieces, from the longest class down."""
    lattice = Lattice(shared_i32(_PLACES), shared_i32(_CELLS), shared_i32(_CELLS), shared_f64(_CELLS))
    task, lane, scratch = item // WARP, item & (WARP - 1), arena.scratch
    base = held = 0  # The warp's cells in the arena, which serve again for a piece that fits them.
    for size_class in range(SIZE_CLASSES - 1, queues.short_classes - 1, -1):
        tasks = queues.length(stream.state, size_class)
        while task < tasks:
            start, task = queues.piece(size_class, task), task + warps
            stop = start + slots.ids[start]
            if size_class == SIZE_CLASSES - 1:
                stop = next_edge(stream, has_edge, start + 1, stream.capacity)
            if stop - start > held:
                held = stop - start
                base = shuffle(arena.take(stream, ARENA_USED, held) if lane == 0 else 0, 0)
            warp_barrier()
            if lane == 0:
                slots.ids[start] = EMPTY
            if base == NO_CELLS:
                continue
            chars = lattice.find_paths(model, stream.text, start, stop, scratch, base, lane)
            warp_barrier()
            if lane == 0:
                if chars == _GAVE_UP:
                    count = model.encode(stream, start, stop, scratch, base)
                else:
                    count = model.best_path(stream.text, start, stop, scratch, base, chars)
                slots.place(start, scratch, base, count)
            warp_barrier()
        task -= tasks
