"""What a model is, and the memory that it works in."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from gputok.limits import MAX_TOKEN_ID
from gputok.runtime.language import F64, I32, I64, U8, device
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import Allocator, table

NO_UNKNOWN_TOKEN = MAX_TOKEN_ID + 1  # Stands where a model needs an unknown token that it lacks.


class Scratch(NamedTuple):
    """Planes with a cell for each byte of a piece. Each model says what it keeps in them."""

    ids: I32
    ends: I32
    ranks: I32
    links: I32
    keys: I64
    scores: F64  # The same memory as `keys`.

    @device
    def push(self, at: int, token: int, end: int) -> int:
        self.ids[at], self.ends[at] = token, end
        return at + 1


def new_scratch(buffer: Allocator, size: int) -> Scratch:
    ids, ends, ranks, links = (buffer(size, torch.int32) for _ in range(4))
    keys = buffer(size, torch.int64)
    return Scratch(ids, ends, ranks, links, keys, keys.view(torch.float64))


class Model(Protocol):
    """A NamedTuple of tables."""

    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        """Encodes a piece, and returns the count of its tokens.

        It leaves token k in `scratch.ids[base + k]`, and the position at which that ends in
        `scratch.ends[base + k]`. A piece never has more tokens than bytes, and a model touches only
        `[base, base + stop - start)` of each plane. A negative count is a provisional result, which may
        depend on what came before the piece.
        """


class Symbolizer(Protocol):
    def to_symbols(self, text: U8, start: int, stop: int, scratch: Scratch, base: int) -> int:
        """Leaves the symbols that BPE starts from as a model leaves tokens, and returns their count."""


class Unknowns(NamedTuple):
    """What becomes of text that the vocabulary lacks."""

    byte_ids: I32  # MISSING where a byte has no token, and throughout without byte fallback.
    unk_id: int

    @device
    def has_bytes(self, text: U8, start: int, stop: int) -> bool:
        while start < stop and self.byte_ids[text[start]] != MISSING:
            start += 1
        return start == stop

    @device
    def emit(self, text: U8, start: int, stop: int, scratch: Scratch, at: int, apart: bool) -> int:
        """Its bytes, or else one unknown token. Unless `apart`, each byte spans all of it."""
        if not self.has_bytes(text, start, stop):
            return scratch.push(at, self.unk_id, stop)
        for byte in range(start, stop):
            at = scratch.push(at, self.byte_ids[text[byte]], byte + 1 if apart else stop)
        return at


def build_unknowns(unk_id: int | None, byte_ids: Sequence[int] | None) -> Unknowns:
    return Unknowns(table(byte_ids or [MISSING] * 256), NO_UNKNOWN_TOKEN if unk_id is None else unk_id)


class BuiltModel(NamedTuple):
    tables: Model
    pieces: Mapping[bytes, int]  # The text of each token that could be a whole piece.
    can_fail: bool = False  # Whether NO_UNKNOWN_TOKEN can come out.
    drops: bool = False  # Whether text that has no token is left out.
    # For BPE on the CPU: a quicker start than its alphabet's, and its merges as `RankedPairs`.
    whole_chars: Symbolizer | None = None
    ranked_pairs: tuple[object, ...] = ()
    longest: int = 0  # Bytes in the longest token, if a long piece may be merged in windows.


def encoded_keys(vocab: Mapping[str, int]) -> dict[bytes, int]:
    return {token.encode(): index for token, index in vocab.items()}
