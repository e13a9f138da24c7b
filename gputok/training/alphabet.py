"""Turns pieces of text into the ids that merging starts from."""

import numpy as np
import torch

from gputok.backends.batches import encode_joined
from gputok.backends.building import host_backend
from gputok.backends.program import Launcher
from gputok.backends.request import Frame, Request
from gputok.inputs.text import Text
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import I32, U8
from gputok.spec import BpeModel, ByteChars, Spec
from gputok.stages import utf8
from gputok.training.merging import Learnt
from gputok.training.piece_counts import Pieces
from gputok.unicode.byte_chars import BYTE_CHARS
from gputok.unicode.charset import CODE_POINTS

# A symbol is `code << _PLACE_BITS | place`. Its place in the word decides which affixes it gets.
_CONTINUING, _FINAL, _PLACE_BITS = 1, 2, 2


@Kernel
def read_symbols(item: int, text: Pieces, count: int, on_bytes: int, symbols: Pieces, seen: U8) -> None:
    """A symbol for each character of each piece, or with `on_bytes` for each byte."""
    out = symbols.offsets[0] = 0
    for piece in range(count):
        at, stop, place = text.offsets[piece], text.offsets[piece + 1], 0
        while at < stop:
            code, size = (text.symbols[at], 1) if on_bytes else utf8.decode(text.symbols, at)
            at += size
            symbol = (code << _PLACE_BITS) | place | (_FINAL * (at == stop))
            symbols.symbols[out], seen[symbol] = symbol, 1
            out, place = out + 1, _CONTINUING
        symbols.offsets[piece + 1] = out


@Kernel
def rename_symbols(item: int, symbols: I32, count: int, ids: I32) -> None:
    for at in range(count):
        symbols[at] = ids[symbols[at]]


def spell_out(
    text: Pieces, learnt: Learnt, required: str, suffix: str, on_bytes: bool, launcher: Launcher
) -> Pieces:
    """The pieces with an id for each character. The alphabet is added to `learnt`, `required` included.

    As in tokenizers, the characters come in order of code point, and then their forms with a prefix
    or a suffix. tokenizers numbers those in an order that changes from run to run. Here it is fixed.
    """
    count, seen = len(text.counts), np.zeros((256 if on_bytes else CODE_POINTS) << _PLACE_BITS, np.uint8)
    pieces = Pieces(
        launcher.empty(len(text.symbols), torch.int32), launcher.empty(count + 1, torch.int64), text.counts
    )
    launcher.launch(read_symbols, 1, text, count, on_bytes, pieces, torch.from_numpy(seen))
    symbols = np.flatnonzero(seen).tolist()
    chars = [BYTE_CHARS[s >> _PLACE_BITS] if on_bytes else chr(s >> _PLACE_BITS) for s in symbols]
    learnt.add_all(sorted({*chars, *required}))
    ids = np.zeros(len(seen), np.int32)
    ids[symbols] = learnt.add_all(
        learnt.prefix * bool(symbol & _CONTINUING) + char + suffix * bool(symbol & _FINAL)
        for symbol, char in zip(symbols, chars)
    )
    launcher.launch(rename_symbols, 1, pieces.symbols, int(pieces.offsets[-1]), torch.from_numpy(ids))
    return pieces


def encode_pieces(text: Pieces, learnt: Learnt) -> Pieces:
    """The pieces in the tokens of a byte-level vocabulary, as the finished tokenizer will merge them."""
    merges = [(*pair, rank, learnt.ids[learnt.joined(*pair)]) for rank, pair in enumerate(learnt.merges)]
    spec = Spec(dict(enumerate(learnt.tokens)), BpeModel(learnt.ids, merges), pre_tokenizers=(ByteChars(),))
    rows = Text(text.symbols, text.offsets)
    ids, offsets, _ = encode_joined(host_backend(spec), rows, Request(), Frame(), torch.int32)
    return Pieces(ids, offsets, text.counts)
