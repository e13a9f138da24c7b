"""The distinct pieces of a corpus as one row of cells, in which neighbours merge without moving.

    symbols   END  l  o  w  END  l  o  w  e  r  END
    later     END  lo -2 w  END  low -3 -3 er -2 END

A token stays in the cell of its first symbol. Its other cells are negative, and the second and the
last hold minus its width, so the token on either side is one step away. Pieces lie in order of
count, and each count starts a new block, so that one weight serves a whole block.
"""

from typing import NamedTuple

import numpy as np
import torch

from gputok.backends.program import Launcher
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, I64, device, prefetch
from gputok.training.piece_counts import Pieces

END = (1 << 31) - 1  # Stands between pieces. It is no token's id.
_BLOCK_BITS = 6
_BLOCK = 1 << _BLOCK_BITS


class SymbolCells(NamedTuple):
    symbols: I32
    weights: I64  # For each block, the count of its pieces.
    size: int

    @device
    def fetch(self, at: int) -> None:
        """Starts to bring a cell and its weight into the cache."""
        prefetch(self.symbols, at)
        prefetch(self.weights, at >> _BLOCK_BITS)

    @device
    def weight(self, at: int) -> int:
        return self.weights[at >> _BLOCK_BITS]

    @device
    def after(self, at: int) -> int:
        return at + max(-self.symbols[at + 1], 1)

    @device
    def before(self, at: int) -> int:
        return at - max(-self.symbols[at - 1], 1)

    @device
    def has_pair(self, at: int, left: int, right: int) -> bool:
        return self.symbols[at] == left and self.symbols[self.after(at)] == right

    @device
    def join(self, at: int, token: int) -> None:
        """The token at `at` and the next become one."""
        right = self.after(at)
        stop = self.after(right)
        self.symbols[at] = token
        self.symbols[at + 1] = self.symbols[right] = self.symbols[stop - 1] = at - stop


@Kernel
def fill_cells(item: int, pieces: Pieces, order: I64, count: int, cells: SymbolCells) -> None:
    """Copies the pieces that `order` lists into cells that all hold END."""
    at = weight = 0
    for k in range(count):
        piece = order[k]
        if pieces.counts[piece] != weight:
            at, weight = (at + _BLOCK) & -_BLOCK, pieces.counts[piece]
        for symbol in range(pieces.offsets[piece], pieces.offsets[piece + 1]):
            cells.symbols[at], cells.weights[at >> _BLOCK_BITS] = pieces.symbols[symbol], weight
            at += 1
        at += 1


def large_buffer(count: int, dtype: type) -> torch.Tensor:
    """Zeros that take no memory until they are used. NumPy asks for huge pages, which torch does not."""
    return torch.from_numpy(np.zeros(count, dtype))


def cells_of(pieces: Pieces, launcher: Launcher) -> SymbolCells:
    """The pieces are of ids."""
    counts = pieces.counts.numpy()
    order = np.argsort(counts)
    padding = _BLOCK * (np.count_nonzero(np.diff(counts[order])) + 1)
    size = int(pieces.offsets[-1]) + len(counts) + int(padding) + 1
    cells = SymbolCells(large_buffer(size, np.int32), launcher.empty(size // _BLOCK + 1, torch.int64), size)
    cells.symbols.numpy()[:] = END
    launcher.launch(fill_cells, 1, pieces, torch.from_numpy(order), len(order), cells)
    return cells
