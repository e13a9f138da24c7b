"""A tokenizer as plain, frozen data: what every file format is read into.

Nothing after this point knows a file format or a model family's name. Edits make one `Spec` from
another (`formats/edits.py`), and saving writes one (`formats/source.py`).
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

WORD_MARK = "▁"

# "onig" is what tokenizers runs and "tiktoken" what tiktoken runs. "builtin" is "onig" with
# access to all of our frozen classes, and "literal" is no regex at all. tokenizers 1.0 runs
# "tiktoken", and "converted onig", which is its imitation of "onig" on that same engine.
Dialect: TypeAlias = Literal["onig", "tiktoken", "builtin", "literal", "converted onig"]
Behavior: TypeAlias = Literal["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


class Pattern(NamedTuple):
    source: str
    dialect: Dialect = "onig"


# Steps, for normalising and pre-tokenizing alike. Each acts on every piece apart.


@dataclass(frozen=True)
class MapChars:
    table: str  # A name that `unicode.tables.char_map` knows.


@dataclass(frozen=True)
class UnicodeForm:
    compatible: bool
    composed: bool
    newer: bool = False  # Unicode 17, as in tokenizers 1.0, rather than Unicode 9.


@dataclass(frozen=True)
class Replace:
    pattern: Pattern
    content: str


@dataclass(frozen=True)
class Prepend:
    text: str
    unless_present: bool = False
    first_only: bool = False  # Only to the piece that starts the original text.


@dataclass(frozen=True)
class ByteChars:
    """Spells each byte as one printable character, as GPT-2 does."""


@dataclass(frozen=True, repr=False)
class GraphemeCharsmap:
    """A SentencePiece charsmap as tokenizers applies it."""

    data: bytes

    def __repr__(self) -> str:
        return f"GraphemeCharsmap({len(self.data)} bytes)"


@dataclass(frozen=True, repr=False)
class LongestCharsmap:
    """A charsmap as sentencepiece applies it, with the space that it adds to every text."""

    data: bytes
    protected: tuple[str, ...]
    dummy_space: Literal["before", "after"] | None
    trims: bool  # A text of nothing but spaces gets no dummy space.

    def __repr__(self) -> str:
        return f"LongestCharsmap({len(self.data)} bytes, dummy_space={self.dummy_space})"


@dataclass(frozen=True)
class CollapseSpaces:
    """sentencepiece's `remove_extra_whitespaces`. It follows a LongestCharsmap."""

    space: str  # What the spaces that remain become.
    dummy_space: Literal["before", "after"] | None
    alias: str | None = None  # The character of the text that counts as `space`, if that is another one.


@dataclass(frozen=True)
class Split:
    pattern: Pattern
    behavior: Behavior = "isolated"
    invert: bool = False


@dataclass(frozen=True, eq=False)
class HostFunction:
    """A Python function that edits a `NormalizedString`. It is the first normaliser, and has no kernel."""

    function: Callable[[Any], Any]


Step: TypeAlias = (
    MapChars
    | UnicodeForm
    | Replace
    | Prepend
    | ByteChars
    | GraphemeCharsmap
    | LongestCharsmap
    | CollapseSpaces
    | Split
    | HostFunction
)
PREFIX_SPACE = Prepend(" ", unless_present=True)  # `add_prefix_space` in a byte-level tokenizer.


# Models. `vocab` holds the tokens that the model can match.


@dataclass(frozen=True, eq=False)
class BpeModel:
    vocab: Mapping[str, int]
    # A row for each merge: left, right, rank, merged. The lowest rank wins.
    merges: Sequence[tuple[int, int, int, int]] | np.ndarray
    unk_token: str | None = None
    fuse_unk: bool = False
    byte_ids: Sequence[int] | None = None  # For byte fallback; -1 where a byte has no token.
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    ignore_merges: bool = False
    dropout: float | None = None


@dataclass(frozen=True, eq=False)
class SentencePieceBpeModel(BpeModel):
    """sentencepiece's BPE, which settles unknown characters after merging rather than before."""

    unk_id: int = 0
    hidden_from: int | None = None  # Ids from here up are characters that exist only to be merged.
    unused: Sequence[tuple[int, int, int, int]] = ()  # Id, left, right, bytes in left: split back.


@dataclass(frozen=True, eq=False)
class WordPieceModel:
    vocab: Mapping[str, int]
    unk_token: str
    continuing_subword_prefix: str
    max_input_chars_per_word: int


@dataclass(frozen=True, eq=False)
class WordLevelModel:
    vocab: Mapping[str, int]
    unk_token: str
    unk_id: int | None
    byte_ids: Sequence[int] | None = None
    splits_at_word_marks: bool = False  # sentencepiece's word model, which also fuses unknowns.


@dataclass(frozen=True, eq=False)
class UnigramModel:
    vocab: Mapping[str, int]
    scores: Sequence[float]  # By id.
    min_score: float
    unk_id: int | None
    byte_ids: Sequence[int] | None = None
    running_float32: bool = False  # sentencepiece's arithmetic, rather than float64.


Model: TypeAlias = BpeModel | WordPieceModel | WordLevelModel | UnigramModel


@dataclass(frozen=True)
class AddedToken:
    id: int
    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    verbatim: bool = False  # Matched in normalised text, but not itself normalised.


FIRST_TEXT, SECOND_TEXT = -1, -2


class Slot(NamedTuple):
    """One place in a template."""

    id: int  # A token's id, FIRST_TEXT or SECOND_TEXT.
    type_id: int = 0


@dataclass(frozen=True)
class Templates:
    single: tuple[Slot, ...] = (Slot(FIRST_TEXT),)
    pair: tuple[Slot, ...] = (Slot(FIRST_TEXT), Slot(SECOND_TEXT, 1))
    # One entry for each time that offsets lose their spaces: does the first token keep one?
    trims: tuple[bool, ...] = ()


class DecoderStep(NamedTuple):
    name: str  # A function in `decoders.steps`.
    arguments: tuple[object, ...] = ()


@dataclass(frozen=True)
class PieceDecoder:
    """sentencepiece's decoding."""

    control: frozenset[int]
    byte_ids: Sequence[int]
    unk_id: int
    unk_surface: str
    strips: Literal["nothing", "one space", "all spaces"]
    denormalizer: tuple[Step, ...] = ()


class RowCuts(NamedTuple):
    """Where a long text is cut before anything else reads it, in characters. No token crosses a cut."""

    every: int
    longest_run: int  # Of white space, or of anything else.


@dataclass(frozen=True)
class Source:
    """A tokenizer's file, with what its format has no place for. Only `formats/` looks inside."""

    kind: str  # A key of `formats.source.FORMATS`.
    data: bytes = field(repr=False)
    name: str = "The tokenizer"  # For errors only.
    exact_floats: bool = False  # The JSON is a live object's, whose scores were parsed long ago.
    implied_specials: Sequence[str] = ()  # Added tokens that only the folder's class makes special.
    # For the formats that hold only a model: the ids before and after each text, and `Spec.parts`.
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    parts: Mapping[str, Any] = field(default_factory=dict)
    # What a rank file does not hold. A tekken file has its pattern and its own special tokens.
    pattern: str = ""
    special_tokens: Mapping[str, int] = field(default_factory=dict)
    plain_tokens: Sequence[str] = ()  # Those of `special_tokens` that are always matched.
    add_prefix_space: bool = False


@dataclass(frozen=True, eq=False)
class Spec:
    tokens: Mapping[int, str]  # Every id that can be decoded, added tokens aside.
    model: Model
    normalizers: tuple[Step, ...] = ()
    pre_tokenizers: tuple[Step, ...] = ()
    added_tokens: tuple[AddedToken, ...] = ()
    templates: Templates = Templates()
    decoder: tuple[DecoderStep, ...] | PieceDecoder = ()
    matches_special_tokens: bool = True  # What the reference does unless told otherwise.
    row_cuts: RowCuts | None = None
    roles: tuple[tuple[str, str], ...] = ()  # Such as ("bos_token", "<s>"), where a file says.
    # What the file's own padding and truncation imply for a folder, such as ("padding_side", "left").
    config_defaults: tuple[tuple[str, str], ...] = ()

    # The rest changes no id. It lets a spec be written back as the file's own library reads it.
    source: Source = field(default=Source("", b""), repr=False)  # The file that it was read from.
    is_edited: bool = False  # Since it was read.
    # The steps above as a tokenizer.json spells them. Other formats have only those that were replaced.
    parts: Mapping[str, Any] = field(default_factory=dict)
    add_prefix_space: bool | None = None  # None: as the file has it.
    config: Mapping[str, Any] = field(default_factory=dict)  # Of the folder that it came from.

    def changed(self, **fields: object) -> Self:
        """Like `dataclasses.replace`, but a vocabulary that is still packed in the cache stays so."""
        spec = copy.copy(self)
        if fields.keys() & {"tokens", "added_tokens"}:
            vars(spec).pop("vocab_size", None)
        vars(spec).update(fields)
        return spec

    @property
    def host_function(self) -> HostFunction | None:
        return next((step for step in self.normalizers if isinstance(step, HostFunction)), None)

    def ids_by_token(self) -> dict[str, int]:
        # Several tokens may share an id. In sentencepiece's BPE none do, and `vocab` has more than tokens.
        shared = {} if isinstance(self.model, SentencePieceBpeModel) else self.model.vocab
        listed = {token: index for index, token in self.tokens.items()}
        return {**shared, **listed, **{token.content: token.id for token in self.added_tokens}}

    @functools.cached_property
    def vocab_size(self) -> int:
        added = (token.id for token in self.added_tokens)
        return max(max(self.tokens, default=-1), max(added, default=-1)) + 1
