"""Decodes by copying: each id has ready bytes, for each place that it can have in a row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I64, U8, device, load_word, store_word
from gputok.structures.tensors import byte_table, ends_of, table

IGNORED_ID = -100
KEPT, SILENT, DROPPED, UNKNOWN = range(4)  # SILENT gives no text, but ends a run of bytes.
_FIRST, _LAST = 1, 2


class Surfaces(NamedTuple):
    spans: I64  # [_FIRST | _LAST, id]: `start << 32 | size` in `data`.
    data: U8
    vocab_size: int
    first_until_text: int  # Tokens count as first for as long as nothing has come out.


class Rows(NamedTuple):
    ids: I64
    offsets: I64
    size: int
    fates: U8  # By id, and one more for all others.


@device
def _fate(surfaces: Surfaces, rows: Rows, at: int) -> int:
    token = rows.ids[at]
    if 0 <= token < surfaces.vocab_size:
        return rows.fates[token]
    return DROPPED if token == IGNORED_ID else rows.fates[surfaces.vocab_size]


@Kernel
def gather_bytes(item: int, surfaces: Surfaces, rows: Rows, ends: I64, text: U8, room: int) -> None:
    """Writes as far as there is room, with a NUL after each row, and leaves their ends in `ends`.

    At an unknown id it stops, and leaves `-1 - its index` in `ends[0]`.
    """
    out = 0
    for row in range(rows.size):
        start, stop = rows.offsets[row], rows.offsets[row + 1]
        last = stop - 1
        while last > start and _fate(surfaces, rows, last) != KEPT:
            last -= 1
        row_start, place, after_silence = out, _FIRST, False
        for at in range(start, stop):
            fate = _fate(surfaces, rows, at)
            if fate != KEPT:
                if fate == UNKNOWN:
                    ends[0] = -1 - at
                    return
                after_silence |= fate == SILENT
                continue
            span = surfaces.spans[(place | _LAST * (at == last)) * surfaces.vocab_size + rows.ids[at]]
            source, size = span >> 32, span & 0xFFFFFFFF
            if out + size + 16 <= room:
                store_word(text, out, load_word(surfaces.data, source))
                for k in range(8, size, 8):
                    store_word(text, out + k, load_word(surfaces.data, source + k))
                if after_silence and text[out] & 0xC0 == 0x80:
                    text[out] = 0xFF  # Makes the row invalid, so that it takes the slow way.
            out, after_silence = out + size, False
            place = _FIRST * (surfaces.first_until_text != 0 and out == row_start)
        if out < room:
            text[out] = 0
        out = ends[row + 1] = out + 1


def build_surfaces(
    surface: Callable[[bool, bool], Sequence[bytes]], first_until_text: bool = False
) -> Surfaces:
    """`surface(first, last)` gives the bytes of every id in that place."""
    variants: list[Sequence[bytes]] = []
    spans: list[np.ndarray] = []
    size = 0
    for place in range(4):
        texts = surface(bool(place & _FIRST), bool(place & _LAST))
        if texts in variants:
            spans.append(spans[variants.index(texts)])
            variants.append([])
            continue
        offsets = ends_of(list(map(len, texts))) + size
        spans.append(offsets[:-1] << 32 | np.diff(offsets))
        variants.append(texts)
        size = int(offsets[-1])
    data = byte_table(b"".join(b"".join(texts) for texts in variants))
    return Surfaces(table(spans, np.int64), data, len(spans[0]), first_until_text)


def gather(surfaces: Surfaces, rows: Rows) -> tuple[memoryview, np.ndarray]:
    """All the rows' bytes, and their offsets; or a negative first offset, as in `gather_bytes`."""
    ends, room = np.zeros(rows.size + 1, np.int64), 8 * len(rows.ids) + rows.size + 64
    while True:
        text = np.empty(room, np.uint8)
        gather_bytes(surfaces, rows, torch.from_numpy(ends), torch.from_numpy(text), room)
        if ends[0] < 0 or ends[-1] + 16 <= room:
            return text.data, ends
        room = int(ends[-1]) + 16
