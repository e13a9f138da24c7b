"""A spec with the tables that all its schedules share, in host memory. Back ends on any device share one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gputok import spec as specs
from gputok.compile.cuts import Cuts, find_cuts
from gputok.compile.steps import useful_splitters
from gputok.compile.word_marks import with_spaces_for_marks
from gputok.models import bpe, unigram
from gputok.models.model import BuiltModel
from gputok.models.piece_table import PieceTable
from gputok.models.wordlevel import build_wordlevel
from gputok.models.wordpiece import build_wordpiece
from gputok.spec import WORD_MARK, BpeModel, SentencePieceBpeModel, Spec, Step, UnigramModel
from gputok.stages import fragments
from gputok.stages.added import AddedTokens, Finder, Matched, build_added
from gputok.stages.positions import Blanks
from gputok.structures import table_cache
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import table
from gputok.unicode.byte_chars import BYTE_CHARS
from gputok.unicode.tables import char_class

Table = TypeVar("Table")
Normalizer = Callable[[tuple[Step, ...], Sequence[str]], list[str]]


class TableMakers(NamedTuple):
    """Some tables are made by running others. A back end lends the means."""

    normalize: Normalizer
    fill_pieces: Callable[[BuiltModel, AddedTokens, bool], tuple[BuiltModel, PieceTable]]


class _Common(NamedTuple):
    added: AddedTokens
    early: Finder | None
    late: Finder | None
    fragmenter: fragments.Fragmenter | None
    word_mark: str
    reads_bytes: bool


class Pipeline:
    """What only some calls need is built when the first of them comes."""

    def __init__(self, spec: Spec, makers: TableMakers, like: "Pipeline | None" = None) -> None:
        """`like` has the same model and pre-tokenizers, so its model's tables are reused."""
        self.spec, self._makers, self._is_derived = spec, makers, like is not None
        self.built: dict[str, Any] = {}  # It has no lock, which a fork could inherit. Builds may race.
        common = self.cached("common", self._build_common)
        self.added, self.early, self.late = common.added, common.early, common.late
        self.fragmenter = common.fragmenter
        self.word_mark = common.word_mark  # What stands for ▁ in the text that the model reads.
        self.reads_bytes = common.reads_bytes  # Whether the step that spells bytes as characters can go.
        if like and (like.word_mark, like.reads_bytes) == (self.word_mark, self.reads_bytes):
            self.built |= {name: held for name, held in like.built.copy().items() if name.startswith("model")}
        self.model = self.model_tables(self.reads_bytes)[0]

    def cached(self, name: str, build: Callable[[], Table], *known: object) -> Table:
        """A table that follows from the spec alone, from the disk if an earlier process built it.

        `known` are parts of it that are in memory already. A tokenizer that was derived from another
        shares that one's memory, so it does not use the disk.
        """
        if name not in self.built:
            made = build() if self._is_derived else table_cache.tables_of(self.spec, name, build, known)
            self.built.setdefault(name, made)
        return self.built[name]

    @property
    def spec_as_run(self) -> Spec:
        """The spec that the tables are made from. A space may stand for ▁ in it."""
        if "spec" not in self.built:
            self.built["spec"] = with_spaces_for_marks(self.spec) or self.spec
        return self.built["spec"]

    @property
    def cuts(self) -> Cuts:
        return self.built.get("cuts") or self.cached("cuts", self._find_cuts)

    def model_tables(self, on_bytes: bool) -> tuple[BuiltModel, PieceTable]:
        def build() -> tuple[BuiltModel, PieceTable]:
            model = self.spec_as_run.model
            whole_first = isinstance(model, BpeModel) and model.ignore_merges
            return self._makers.fill_pieces(_build_model(model, on_bytes), self.added, whole_first)

        return self.cached("model-of-bytes" if on_bytes else "model", build)

    def count_blanks(self) -> Blanks:
        """What the post-processor trims from each token's offsets, if it trims."""
        if not self.spec.templates.trims:
            return Blanks(table([]), 0, MISSING)
        blanks = "".join(map(chr, char_class("White_Space").codes())) + BYTE_CHARS[ord(" ")]
        counts, model = [(0, 0)] * (self.spec.vocab_size + 1), self.model.tables
        for index, token in self.spec.tokens.items():
            counts[index] = (len(token) - len(token.lstrip(blanks)), len(token) - len(token.rstrip(blanks)))
        verbatim_id = model.unknowns.unk_id if isinstance(model, unigram.Unigram) else MISSING
        return Blanks(table(counts), len(counts), verbatim_id)

    def _build_common(self) -> _Common:
        spec = self.spec_as_run
        word_mark = WORD_MARK if spec is self.spec else " "
        added = build_added(*matched_texts(spec, self._makers.normalize))
        return _Common(*added, _build_fragmenter(spec, word_mark), word_mark, _can_read_bytes(spec))

    def _find_cuts(self) -> Cuts:
        spec = self.spec_as_run
        return find_cuts(spec, *matched_texts(spec, self._makers.normalize), self.fragmenter)


def matched_texts(spec: Spec, normalize: Normalizer) -> tuple[Matched, Matched]:
    """What each added token matches: in raw text, and in normalised text."""
    raw = [(t.content, t) for t in spec.added_tokens if not t.normalized and not t.verbatim]
    verbatim = [(token.content, token) for token in spec.added_tokens if token.verbatim]
    normalized = [token for token in spec.added_tokens if token.normalized]
    texts = normalize(spec.normalizers, [token.content for token in normalized])
    return raw, [*zip(texts, normalized), *verbatim]


def _can_read_bytes(spec: Spec) -> bool:
    model = spec.model
    if spec.pre_tokenizers[-1:] != (specs.ByteChars(),) or not isinstance(model, BpeModel):
        return False
    return (model.unk_token is None and not model.byte_ids) or bpe.has_every_byte(model)


def _build_model(model: specs.Model, on_bytes: bool) -> BuiltModel:
    match model:
        case BpeModel():
            return bpe.build_bpe(model, on_bytes)
        case specs.WordPieceModel():
            return build_wordpiece(model)
        case specs.WordLevelModel():
            return build_wordlevel(model)
    return unigram.build_unigram(model)


def _build_fragmenter(spec: Spec, word_mark: str) -> fragments.Fragmenter | None:
    """Only a model that takes whole texts needs one."""
    model, hidden = spec.model, math.inf
    if word_mark not in model.vocab or any(isinstance(s, specs.Split) for s in useful_splitters(spec)):
        return None
    if isinstance(model, UnigramModel):
        swing = unigram.greatest_magnitude(model) * (max(map(len, model.vocab)) + 1)
        if not model.running_float32 or unigram.RECENTRE_AT + swing >= unigram.MAX_SUM:
            return None
    elif isinstance(model, SentencePieceBpeModel):
        hidden = model.hidden_from or math.inf
    elif not (isinstance(model, BpeModel) and bpe.is_local(model)):
        return None
    known = np.full(fragments.KINDS, bool(model.byte_ids))
    chars = "".join(token for token, index in model.vocab.items() if len(token) == 1 and index < hidden)
    known[fragments.kinds_of(chars)] = True
    known[fragments.OTHER] = bool(model.byte_ids)
    return fragments.build_fragmenter(model.vocab, known)
