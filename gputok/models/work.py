"""What a model is, and the memory that it works in.

A model is a NamedTuple of tables with one method:

    encode(stream, start, stop, work, base) -> count

It leaves token k of the piece in `work.ids[base + k]` and the position at which it ends in
`work.ends[base + k]`. A piece never has more tokens than bytes, and a model touches only
`[base, base + stop - start)` of each plane. A negative count is a provisional result, which may
depend on what came before the piece.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gputok.limits import MAX_TOKEN_ID
from gputok.runtime.language import F64, I32, I64, U8, device
from gputok.runtime.schedule import Program
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import table

NO_UNKNOWN_TOKEN = MAX_TOKEN_ID + 1  # Stands where a model needs an unknown token that it lacks.


class Work(NamedTuple):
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


def new_work(program: Program, size: int) -> Work:
    ids, ends, ranks, links = (program.buffer(size, torch.int32) for _ in range(4))
    keys = program.buffer(size, torch.int64)
    return Work(ids, ends, ranks, links, keys, keys.view(torch.float64))


class Unknowns(NamedTuple):
    """What becomes of text that the vocabulary lacks."""

    byte_ids: I32  # MISSING where a byte has no token, and throughout without byte fallback.
    unk_id: int

    @device
    def can_spell(self, text: U8, start: int, stop: int) -> bool:
        while start < stop and self.byte_ids[text[start]] != MISSING:
            start += 1
        return start == stop

    @device
    def emit(self, text: U8, start: int, stop: int, work: Work, at: int, apart: bool) -> int:
        """Its bytes, or else one unknown token. Unless `apart`, each byte spans all of it."""
        if not self.can_spell(text, start, stop):
            return work.push(at, self.unk_id, stop)
        for byte in range(start, stop):
            at = work.push(at, self.byte_ids[text[byte]], byte + 1 if apart else stop)
        return at


def build_unknowns(unk_id: int | None, byte_ids: Sequence[int] | None) -> Unknowns:
    return Unknowns(table(byte_ids or [MISSING] * 256), NO_UNKNOWN_TOKEN if unk_id is None else unk_id)


class BuiltModel(NamedTuple):
    tables: Any
    pieces: Mapping[bytes, int]  # The text of each token that could be a whole piece.
    can_fail: bool = False  # Whether NO_UNKNOWN_TOKEN can come out.
    margin: int = 0  # See `staged.Windows`; 0 if long pieces cannot be cut into windows.


def encoded_keys(vocab: Mapping[str, int]) -> dict[bytes, int]:
    return {token.encode(): index for token, index in vocab.items()}
