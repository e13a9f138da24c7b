"""What a call asks of a back end, and what it gets back."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch

from gputok.compile.schedule import Mode
from gputok.limits import IGNORED_ID
from gputok.spec import FIRST_TEXT, Slot
from gputok.stages.added import MATCH_SPECIAL
from gputok.stages.positions import Positions

NO_LIMIT = 1 << 62
OFFSETS, WORD_IDS = "offset_mapping", "word_ids"
# The columns that can stand beside ids, and what each holds for padding and for a template's tokens.
FILLERS = {
    OFFSETS: 0,
    WORD_IDS: -1,
    "labels": IGNORED_ID,
    "part_ids": -1,
    "group_ids": -1,
    "token_type_ids": 0,
    "sequence_ids": -1,
    "special_tokens_mask": 1,
}
BLANKS = "blanks"  # One more, which is used up when offsets are trimmed: see `Positions`.
Columns: TypeAlias = Mapping[str, torch.Tensor]  # Each is [token], or [token, 2] for offsets and blanks.
NO_COLUMNS: Columns = {}
_MODES = (Mode(), Mode(positions=True)), (Mode("samples"), Mode("samples", positions=True))


class Request(NamedTuple):
    specials: int = MATCH_SPECIAL
    limit: int = NO_LIMIT  # Tokens of each row that matter. A row may come back with more.
    keep_end: bool = False
    offsets: bool = False
    word_ids: bool = False
    sampling: float | None = None  # How random the tokens are: BPE's dropout, or Unigram's alpha.
    seed: int = 0
    replace_errors: bool = False
    may_cut: bool = True  # Whether a long row may be divided among runs.

    @property
    def mode(self) -> Mode:
        return _MODES[self.sampling is not None][self.offsets or self.word_ids]

    def columns_of(self, positions: Positions, trims: bool) -> Columns:
        """Those that it asks for."""
        wanted = zip(
            (OFFSETS, WORD_IDS, BLANKS), positions, (self.offsets, self.word_ids, self.offsets and trims)
        )
        return {name: values for name, values, is_wanted in wanted if is_wanted}


class Frame(NamedTuple):
    """A template, and how much of each text goes into it."""

    slots: tuple[Slot, ...] = (Slot(FIRST_TEXT),)
    limit: int = NO_LIMIT
    keep_end: bool = False
    skip: int = 0  # Tokens to leave out at the start.


class Padding(NamedTuple):
    width: int
    pad_id: int
    pad_left: bool
    has_kinds: bool
    dtype: torch.dtype


class Tokens(NamedTuple):
    """Row k is `ids[starts[k] : ends[k]]`. No template has been applied.

    They may lie in a back end's own buffers, which it gets back at the end of `with tokens:`.
    """

    ids: torch.Tensor  # int32
    starts: torch.Tensor  # int64, at least `rows` long.
    ends: torch.Tensor
    rows: int
    longest: int | None = None  # Of any row. Known only where the rows lie end to end, as a run leaves them.
    columns: Columns = NO_COLUMNS  # Indexed as `ids` is.
    release: Callable[[], None] | None = None

    def __enter__(self) -> "Tokens":
        return self

    def __exit__(self, *_: object) -> None:
        if self.release:
            self.release()


class Joined(NamedTuple):
    """Rows in their template, end to end, in memory of their own."""

    ids: torch.Tensor
    offsets: torch.Tensor
    columns: Columns = NO_COLUMNS

    def as_tokens(self) -> Tokens:
        offsets = self.offsets
        return Tokens(self.ids, offsets[:-1], offsets[1:], len(offsets) - 1, None, self.columns)


class OriginsLag(Exception):
    """A charsmap has made a row's offsets lag behind (see `ByGrapheme`), so the row cannot be divided."""


class BadText(Exception):
    """Some row is not valid Unicode. `batches` finds out which."""
