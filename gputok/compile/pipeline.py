"""A spec compiled to tables: everything that a run reads, on one device."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok import spec as specs
from gputok.compile.plan import Stage, plan_stages, useful_splitters
from gputok.compile.word_marks import keeping_spaces, with_spaces_for_marks
from gputok.models import bpe, unigram
from gputok.models.dropout import BpeDropout
from gputok.models.model import BuiltModel
from gputok.models.piece_table import PieceTable
from gputok.models.sampling import UnigramSampler
from gputok.models.spans import Spans
from gputok.models.wordlevel import build_wordlevel
from gputok.models.wordpiece import build_wordpiece
from gputok.runtime.signature import named_tensors
from gputok.spec import WORD_MARK, AddedToken, BpeModel, Spec, Step, UnigramModel
from gputok.stages import fragments
from gputok.stages.added import AddedTokens, build_added
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import Allocator

Normalizer = Callable[[tuple[Step, ...], Sequence[str]], list[str]]
Matched = list[tuple[str, AddedToken]]  # Added tokens, each with the text that it matches.


class Runner(NamedTuple):
    """Some tables are made by running others. A back end lends the means."""

    normalize: Normalizer
    fill_pieces: Callable[[BuiltModel, AddedTokens, bool], tuple[BuiltModel, PieceTable]]


@dataclass(frozen=True, eq=False)
class Pipeline:
    stages: tuple[Stage, ...]
    added: AddedTokens
    model: BuiltModel
    pieces: PieceTable
    aligned: bool
    word_mark: str  # What stands for ▁ in the text that the model reads.

    @property
    def growth(self) -> float:
        return math.prod(stage.growth for stage in self.stages)

    @property
    def has_running_sum(self) -> bool:
        """Whether a word's tokens can depend on the words before it, as in sentencepiece's Unigram."""
        tables = self.model.tables
        return isinstance(tables, unigram.Unigram) and bool(tables.running_float32)

    @functools.cached_property
    def fragmenter(self) -> fragments.Fragmenter | None:
        last = self.stages[-1].tables if self.stages else None
        return last if isinstance(last, fragments.Fragmenter) else None

    def spans(self, rows: torch.Tensor) -> Spans:
        tables = self.model.tables
        return Spans(
            rows, self.added, tables.unknowns.unk_id if isinstance(tables, unigram.Unigram) else MISSING
        )

    def sampling_model(self, settings: torch.Tensor, buffer: Allocator, cells: int) -> Any:
        """The model that draws its tokens at random, for a scratch of so many cells."""
        if isinstance(self.model.tables, unigram.Unigram):
            return UnigramSampler(self.model.tables, settings)
        return BpeDropout(self.model.tables, settings, buffer(2 * cells, torch.int64))

    def with_tables(self, change: Callable[[Any], Any]) -> "Pipeline":
        """`change` takes nested NamedTuples of tensors, as to another device."""
        return replace(
            self,
            stages=tuple(map(change, self.stages)),
            added=change(self.added),
            model=change(self.model),
            pieces=change(self.pieces),
        )

    def tables(self) -> Iterator[tuple[str, torch.Tensor]]:
        for number, stage in enumerate(self.stages):
            for name, tensor in named_tensors(stage.tables, f"{number}.{type(stage.tables).__name__}"):
                if ".Finder.tokens." not in name:
                    yield name, tensor
        yield from named_tensors(self.added, "added")
        yield from named_tensors(self.model.tables, "model")
        yield from named_tensors(self.pieces, "pieces")


def compile_pipeline(
    spec: Spec, runner: Runner, aligned: bool = False, like: Pipeline | None = None
) -> Pipeline:
    """`like` is a pipeline of the same model and pre-tokenizers, whose tables may be reused."""
    spec, word_mark = as_run(spec)
    added, early, late = build_added(*matched_texts(spec, runner.normalize))
    on_bytes = _reads_bytes(spec, aligned)
    if like and word_mark == like.word_mark and on_bytes == _reads_bytes(spec, like.aligned):
        model, pieces = like.model, like.pieces
    else:
        whole_first = isinstance(spec.model, BpeModel) and spec.model.ignore_merges
        model, pieces = runner.fill_pieces(_build_model(spec.model, on_bytes), added, whole_first)
    splitters = useful_splitters(spec)[: -1 if on_bytes else None]
    fragmenter = _build_fragmenter(spec, aligned, word_mark)
    stages = (
        *([Stage(early)] if early else []),
        *plan_stages(spec.normalizers),
        *([Stage(late)] if late else []),
        *plan_stages(splitters if aligned else keeping_spaces(splitters)),
        *([Stage(fragmenter)] if fragmenter else []),
    )
    return Pipeline(stages, added, model, pieces, aligned, word_mark)


def as_run(spec: Spec) -> tuple[Spec, str]:
    """The spec that the tables are made from, and the character that stands for ▁ in it."""
    spaced = with_spaces_for_marks(spec)
    return (spaced, " ") if spaced else (spec, WORD_MARK)


def matched_texts(spec: Spec, normalize: Normalizer) -> tuple[Matched, Matched]:
    """What each added token matches: in raw text, and in normalised text."""
    raw = [(t.content, t) for t in spec.added_tokens if not t.normalized and not t.verbatim]
    verbatim = [(token.content, token) for token in spec.added_tokens if token.verbatim]
    normalized = [token for token in spec.added_tokens if token.normalized]
    texts = normalize(spec.normalizers, [token.content for token in normalized])
    return raw, [*zip(texts, normalized), *verbatim]


def _reads_bytes(spec: Spec, aligned: bool) -> bool:
    """Whether the last step, which writes bytes as characters, can be left out.

    If some byte has no token, the reference drops it, and its later offsets slip by the size of
    the character that stood for it. To slip alike, an aligned run keeps the step.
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


def _build_fragmenter(spec: Spec, aligned: bool, word_mark: str) -> fragments.Fragmenter | None:
    """Only a model that takes whole texts needs one."""
    model = spec.model
    if word_mark not in model.vocab or any(isinstance(s, specs.Split) for s in useful_splitters(spec)):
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
    return fragments.build_fragmenter(model.vocab, known, only_before=word_mark if aligned else None)
