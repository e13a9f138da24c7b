"""The model stage for a run that also wants each token's span, or that samples its tokens."""

from typing import Any

from gputok.backends.cpu.deferred import Output
from gputok.models.model import Scratch
from gputok.models.piece_table import PieceTable
from gputok.models.spans import Spans
from gputok.runtime.kernel import Kernel
from gputok.stages.stream import ADDED, EVENT, SKIP, Stream


@Kernel
def encode_aligned(
    item: int,
    model: Any,
    pieces: PieceTable,
    trusts_pieces: int,
    stream: Stream,
    scratch: Scratch,
    output: Output,
    spans: Spans,
) -> None:
    """With `trusts_pieces`, a piece that the table knows as one token is that token's whole span."""
    at = out = row = 0
    while at < stream.length():
        mark = stream.marks[at]
        if mark & SKIP:
            if mark & EVENT and mark & ADDED:
                output.ids[out] = spans.added.id_at(stream, at)
                spans.note_added(stream, out, at)
                out += 1
            elif mark & EVENT:
                output.offsets[row], row = out, row + 1
            at += 1
            continue
        end = stream.piece_end(at, stream.capacity)
        low, high = pieces.key(stream.text, at, end - at)
        count, token, _ = pieces.probe(pieces.line(low, high), low, high)
        if count == 1 and trusts_pieces:
            scratch.push(0, token, end)
        else:
            count = abs(model.encode(stream, at, end, scratch, 0))
        spans.note_piece(stream, out, at, scratch, 0, count)
        for k in range(count):
            output.ids[out + k] = scratch.ids[k]
        at, out = end, out + count
