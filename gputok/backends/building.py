"""Compiles a spec, with the CPU to run the steps that some tables are made by."""

from collections.abc import Sequence

import numpy as np

from gputok.backends.cpu.backend import CpuBackend
from gputok.backends.cpu.encode import add_model, new_output
from gputok.backends.cpu.load import CALL_WORDS, stream_of
from gputok.backends.cpu.long_pieces import new_long_pieces
from gputok.backends.cpu.misses import Caches, Output
from gputok.backends.program import Launcher, Program
from gputok.backends.trace import normalize_all
from gputok.compile.pipeline import Pipeline, TableMakers
from gputok.models.bpe import Bpe
from gputok.models.model import BuiltModel
from gputok.models.piece_table import MAX_BYTES, PieceTable, new_piece_table
from gputok.spec import Spec
from gputok.stages.added import AddedTokens
from gputok.structures.trie import build_trie

# 8 MiB. On an EPYC with 1 MiB of L2, the model stage took 10% longer with half, and 5% less with twice.
_MOST_LINES = 1 << 17


def compile_spec(spec: Spec, like: Pipeline | None = None) -> Pipeline:
    return Pipeline(spec, TableMakers(normalize_all, _fill_pieces), like)


def host_backend(spec: Spec, launcher: Launcher | None = None) -> CpuBackend:
    """For work that is the host's whatever the device, such as training."""
    return CpuBackend(compile_spec(spec), launcher)


def _fill_pieces(model: BuiltModel, added: AddedTokens, whole_first: bool) -> tuple[BuiltModel, PieceTable]:
    """Fills the piece table by running the model on the text of each of its own tokens.

    A token that ends or starts inside a character is never a whole piece. With `whole_first`,
    a BPE model also learns which tokens merging does not reach.
    """
    whole = (text for text in model.pieces if text.isascii() or text.decode(errors="ignore").encode() == text)
    texts = sorted(whole, key=model.pieces.__getitem__, reverse=True)  # Common ones last.
    if whole_first:
        output = _encode(model, added, new_piece_table(1), texts)
        offsets, ids = output.offsets.numpy(), output.ids.numpy()
        expected = np.array([model.pieces[text] for text in texts])
        missed = np.flatnonzero((np.diff(offsets) != 1) | (ids[offsets[:-1]] != expected))
        unreachable = build_trie({texts[k]: int(expected[k]) for k in missed})
        assert isinstance(model.tables, Bpe)
        model = model._replace(tables=model.tables._replace(unreachable=unreachable))
    pieces = new_piece_table(max(min(8 * len(texts), _MOST_LINES), len(texts) // 2))
    _encode(model, added, pieces, [text for text in texts if len(text) <= MAX_BYTES])
    return model._replace(pieces={}), pieces.newest_first()


def _encode(model: BuiltModel, added: AddedTokens, pieces: PieceTable, texts: Sequence[bytes]) -> Output:
    program = Program(Launcher())
    stream = stream_of(program, texts)
    output = new_output(program, stream.capacity, len(texts))
    add_model(
        program, model, added, Caches(pieces, new_long_pieces()), stream, output, program.settings(CALL_WORDS)
    )
    program.link()()
    return output
