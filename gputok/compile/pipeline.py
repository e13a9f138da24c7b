"""A spec compiled to tables: everything that a run reads, on one device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from gputok import spec as specs
from gputok.backends.cpu.trace import normalize_all
from gputok.compile.plan import Stage, plan_stages
from gputok.engine.seeding import seeded
from gputok.models import bpe, unigram
from gputok.models.piece_table import PieceTable
from gputok.models.wordlevel import build_wordlevel
from gputok.models.wordpiece import build_wordpiece
from gputok.models.work import BuiltModel
from gputok.runtime.signature import moved, named_tensors
from gputok.spec import WORD_MARK, AddedToken, BpeModel, Spec, UnigramModel
from gputok.stages import fragments
from gputok.stages.added import AddedTokens, build_added


@dataclass(frozen=True, eq=False)
class Pipeline:
    stages: tuple[Stage, ...]
    added: AddedTokens
    model: BuiltModel
    pieces: PieceTable
    aligned: bool

    @property
    def growth(self) -> float:
        return math.prod(stage.growth for stage in self.stages)

    @property
    def has_doubts(self) -> bool:
        tables = self.model.tables
        return isinstance(tables, unigram.Unigram) and bool(tables.running_float32)

    def to(self, device: torch.device) -> "Pipeline":
        return replace(
            self,
            stages=tuple(moved(stage, device) for stage in self.stages),
            added=moved(self.added, device),
            model=moved(self.model, device),
            pieces=moved(self.pieces, device),
        )

    def tables(self) -> Iterator[tuple[str, torch.Tensor]]:
        for number, stage in enumerate(self.stages):
            for name, tensor in named_tensors(stage.tables, f"{number}.{type(stage.tables).__name__}"):
                if ".Finder.tokens." not in name:
                    yield name, tensor
        yield from named_tensors(self.added, "added")
        yield from named_tensors(self.model.tables, "model")
        yield from named_tensors(self.pieces, "pieces")


def compile_pipeline(spec: Spec, aligned: bool = False, like: Pipeline | None = None) -> Pipeline:
    """`like` is a pipeline of the same model and pre-tokenizers, whose tables may be reused."""
    added, early, late = build_added(*matched_texts(spec))
    on_bytes = _reads_bytes(spec, aligned)
    if like and on_bytes == _reads_bytes(spec, like.aligned):
        model, pieces = like.model, like.pieces
    else:
        whole_first = isinstance(spec.model, BpeModel) and spec.model.ignore_merges
        model, pieces = seeded(_build_model(spec.model, on_bytes), added, whole_first)
    splitters = spec.pre_tokenizers[:-1] if on_bytes else spec.pre_tokenizers
    free = fragment_pairs(spec, aligned)
    stages = (
        *([Stage(early)] if early else []),
        *plan_stages(spec.normalizers),
        *([Stage(late)] if late else []),
        *plan_stages(splitters),
        *([] if free is None else [Stage(fragments.build_fragmenter(free))]),
    )
    return Pipeline(stages, added, model, pieces, aligned)


def matched_texts(spec: Spec) -> tuple[list[tuple[str, AddedToken]], list[tuple[str, AddedToken]]]:
    """What each added token matches: in raw text, and in normalised text."""
    raw = [(t.content, t) for t in spec.added_tokens if not t.normalized and not t.verbatim]
    verbatim = [(token.content, token) for token in spec.added_tokens if token.verbatim]
    normalized = [token for token in spec.added_tokens if token.normalized]
    texts = normalize_all(spec.normalizers, [token.content for token in normalized])
    return raw, [*zip(texts, normalized), *verbatim]


def _reads_bytes(spec: Spec, aligned: bool) -> bool:
    """Whether the last step, spelling bytes as characters, can be left out.

    After a byte that has no token, the reference's offsets slip by sizes of spelt characters.
    """
    model = spec.model
    if spec.pre_tokenizers[-1:] != (specs.ByteChars(),) or not isinstance(model, BpeModel):
        return False
    just_drops = model.unk_token is None and not model.byte_ids and not aligned
    return just_drops or bpe.has_every_byte(model)


def _build_model(model: specs.Model, on_bytes: bool) -> BuiltModel:
    match model:
        case BpeModel():
            return bpe.build_bpe(model, on_bytes)
        case specs.WordPieceModel():
            return build_wordpiece(model)
        case specs.WordLevelModel():
            return build_wordlevel(model)
    return unigram.build_unigram(model)


def fragment_pairs(spec: Spec, aligned: bool) -> np.ndarray | None:
    """For a model that takes whole texts: the pairs of kinds of character that it can be cut between."""
    model = spec.model
    if WORD_MARK not in model.vocab or any(isinstance(s, specs.Split) for s in spec.pre_tokenizers):
        return None
    if isinstance(model, UnigramModel):
        swing = unigram.greatest_magnitude(model) * (max(map(len, model.vocab)) + 1)
        if not model.running_float32 or unigram.RECENTRE_AT + swing >= unigram.MAX_SUM:
            return None
    elif not isinstance(model, BpeModel) or (
        model.late_unk_id is None and (aligned or not bpe.is_local(model))
    ):
        return None  # With tokenizers' BPE, word ids would count the cuts.
    known = np.full(fragments.KINDS, bool(model.byte_ids))
    hidden = getattr(model, "hidden_from", None) or math.inf
    known[
        fragments.kinds_of("".join(t for t, index in model.vocab.items() if len(t) == 1 and index < hidden))
    ] = True
    known[fragments.OTHER] = bool(model.byte_ids)
    free = fragments.free_pairs(model.vocab, known)
    return free & (np.arange(fragments.KINDS) == fragments.MARK) if aligned else free
